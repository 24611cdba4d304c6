"""Turns a step's sequel into effects, which commit with the step's own ending."""

from __future__ import annotations

from bullwork.brokers.contracts import Write
from bullwork.client.runtime import Runtime
from bullwork.model.effects import Effects
from bullwork.model.transitions import Finish
from bullwork.serialization.codec import CodecError
from bullwork.workflow import ending, store
from bullwork.workflow.pages import Link
from bullwork.workflow.sequel import sequel_of
from bullwork.workflow.store import End, Header, StoredWorkflow

# The copies of a result that one step may add to an exchange, and the joins whose expiry it may set.
_MOST_BYTES = 16 * 1024
_MOST_JOINS = 16
_IS_INTACT = {store.INTACT: b"1", store.REVOKED: None}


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
    for following, node in zip(starts, link.started):  # noqa: B905
        call = node.call
        assert call is not None
        try:
            data = node.data_with(value)
        except CodecError:
            return None
        jobs.append(call.message(stored.job_id(following), data, now, call.options_at(now, stored.id, header.headers)))
    # After an earlier success, the next steps may have run and their jobs may have expired.
    writes[0].expect = {key: None}
    if sequel.ends_workflow:
        if header.joins > _MOST_JOINS or ending.is_large(header):
            return None
        writes += ending.ending(stored, End(now, True, app.result_ttl), _IS_INTACT)
    else:
        writes.append(Write(stored.group, expect=_IS_INTACT))
    if starts:
        # A release that does not know the mark `intact` may have revoked one of them.
        writes.append(Write(stored.failures, expect=dict.fromkeys(starts)))
    return Effects(writes, jobs, sequel.join)
