"""What must happen when a node succeeds, and the effects that commit this together with a step's ending."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.effects import Effects
from bullwork.model.transitions import Finish
from bullwork.workflow import ending, store
from bullwork.workflow.nodes import Node
from bullwork.workflow.pages import StepEdges
from bullwork.workflow.store import End, Header, StoredWorkflow

# Limits on what one step may add to an exchange: the bytes of all the copies of its result, and the joins whose expiry
# it sets.
_MOST_BYTES = 16 * 1024
_MOST_JOINS = 16
_IS_INTACT = {store.INTACT: b"1", store.REVOKED: None}


class AfterSuccess(msgspec.Struct, gc=False):
    #: These store a step's result, and add the node to its join. A join holds its members' keys, so a member that
    #: arrives twice counts once.
    writes: list[Write]
    #: The ledger group of that join, and the size at which it is complete. A complete join succeeds in its turn.
    join: tuple[str, int] | None
    #: The nodes that start with this result.
    starts: Sequence[str]
    ends_workflow: bool


def after_success(
    stored: StoredWorkflow, key: str, node: Node, result: tuple[str, bytes] | None = None
) -> AfterSuccess:
    """`result` is a step's task name and value."""
    writes = [Write(stored.done, {key: store.pack_result(*result)}, keep_existing=True)] if result else []
    join = None
    if node.into:
        join = stored.join(node.into[0]), node.into[1]
        writes.append(Write(join[0], {key: b"1"}))
    return AfterSuccess(writes, join, node.next or (), key == stored.header.result)


def effects_of(
    app: Runtime, success: Finish, step: tuple[str, str], header: Header, edges: StepEdges, now: float
) -> Effects | None:
    """Returns None if the follow-up must be deferred.

    The conditions of the writes replace the checks that `release` makes by reading the ledger.
    """
    stored, key, value = StoredWorkflow(app, step[0]), step[1], success.value
    stored.header = header
    after = after_success(stored, key, edges.node, (success.message.task, value))
    writes, starts, jobs = after.writes, after.starts, []
    # An enqueue wrapper must surround a real enqueue, and must not see a job that is then not stored.
    if len(value) * (1 + len(starts)) > _MOST_BYTES or (starts and app.enqueue_wrappers):
        return None
    # If this step has succeeded before, the next steps may have run and their jobs may have expired.
    writes[0].expect = {key: None}
    if not after.ends_workflow:
        writes.append(Write(stored.group, expect=_IS_INTACT))
    elif header.joins > _MOST_JOINS or ending.is_large(header) or header.waiter is not None:
        return None
    else:
        writes += ending.end_writes(stored, End(now, True, app.result_ttl), _IS_INTACT)
    if starts:
        # An older version of bullwork may have revoked one of them without clearing the `intact` mark.
        writes.append(Write(stored.failures, expect=dict.fromkeys(starts)))
    for following, node in zip(starts, edges.started):  # noqa: B905
        call = node.call
        assert call is not None
        options = call.options_at(now, stored.id, header.headers)
        jobs.append(call.message(stored.job_id(following), node.data_with(value), now, options))
    return Effects(writes, jobs, after.join)
