"""What follows a node's success: as data, and as the effects that commit it together with a step's ending."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.effects import Effects
from bullwork.model.transitions import Finish
from bullwork.workflow import ending, store
from bullwork.workflow.nodes import Node
from bullwork.workflow.pages import Link
from bullwork.workflow.store import End, Header, StoredWorkflow

# The copies of a result that one step may add to an exchange, and the joins whose expiry it may set.
_MOST_BYTES = 16 * 1024
_MOST_JOINS = 16
_IS_INTACT = {store.INTACT: b"1", store.REVOKED: None}


class Sequel(msgspec.Struct, gc=False):
    #: A step's result, then its arrival at a join. A join holds its members' keys, so one that comes twice counts once.
    writes: list[Write]
    #: The group of that join, and the size at which it is complete. The join's own sequel then follows.
    join: tuple[str, int] | None
    #: The nodes that start with this result.
    starts: Sequence[str]
    ends_workflow: bool


def sequel_of(stored: StoredWorkflow, key: str, node: Node, result: tuple[str, bytes] | None = None) -> Sequel:
    """`result` is a step's task name and value."""
    writes = [Write(stored.done, {key: store.pack_result(*result)}, keep_existing=True)] if result else []
    join = None
    if node.into:
        join = stored.join(node.into[0]), node.into[1]
        writes.append(Write(join[0], {key: b"1"}))
    return Sequel(writes, join, node.next or (), key == stored.header.result)


def effects_of(
    app: Runtime, success: Finish, step: tuple[str, str], header: Header, link: Link, now: float
) -> Effects | None:
    """None if the sequel must be owed. The conditions stand for the checks that `release` makes by reading."""
    stored, key, value = StoredWorkflow(app, step[0]), step[1], success.value
    stored.header = header
    sequel = sequel_of(stored, key, link.node, (success.message.task, value))
    writes, starts, jobs = sequel.writes, sequel.starts, []
    # A wrapper must be around the enqueue itself, and must not see a job that is then not stored.
    if len(value) * (1 + len(starts)) > _MOST_BYTES or (starts and app.enqueue_wrappers):
        return None
    # After an earlier success, the next steps may have run and their jobs may have expired.
    writes[0].expect = {key: None}
    if not sequel.ends_workflow:
        writes.append(Write(stored.group, expect=_IS_INTACT))
    elif header.joins > _MOST_JOINS or ending.is_large(header) or header.waiter is not None:
        return None
    else:
        writes += ending.end_writes(stored, End(now, True, app.result_ttl), _IS_INTACT)
    if starts:
        # A release that does not know the mark `intact` may have revoked one of them.
        writes.append(Write(stored.failures, expect=dict.fromkeys(starts)))
    for following, node in zip(starts, link.started):  # noqa: B905
        call = node.call
        assert call is not None
        options = call.options_at(now, stored.id, header.headers)
        jobs.append(call.message(stored.job_id(following), node.data_with(value), now, options))
    return Effects(writes, jobs, sequel.join)
