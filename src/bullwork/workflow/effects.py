"""Turns a step's sequel into effects, which commit with the step's own ending."""

from __future__ import annotations

from collections.abc import Mapping

from bullwork.brokers.contracts import Write
from bullwork.model.effects import Effects
from bullwork.model.transitions import Finish
from bullwork.serialization.codec import CodecError
from bullwork.workflow import ending, store
from bullwork.workflow.nodes import Node
from bullwork.workflow.sequel import sequel_of
from bullwork.workflow.store import End, StoredWorkflow

# The copies of a result that one step may add to an exchange, and the joins whose expiry it may set.
_MOST_BYTES = 16 * 1024
_MOST_JOINS = 16
_IS_INTACT = {store.INTACT: b"1", store.REVOKED: None}


def effects_of(
    success: Finish, stored: StoredWorkflow, key: str, nodes: Mapping[str, Node], now: float
) -> Effects | None:
    """None if the sequel must be owed. The conditions stand for the checks that `release` makes by reading."""
    if (node := nodes.get(key)) is None:
        return None
    value, header = success.value, stored.header
    sequel = sequel_of(stored, key, node, (success.message.task, value))
    writes, starts, jobs = sequel.writes, sequel.starts, []
    # A wrapper must be around the enqueue itself, and must not see a job that is then not stored.
    if len(value) * (1 + len(starts)) > _MOST_BYTES or (starts and stored.app.enqueue_wrappers):
        return None
    for following in starts:
        if (step := nodes.get(following)) is None or (call := step.call) is None:
            return None
        try:
            data = step.data_with(value)
        except CodecError:
            return None
        jobs.append(call.message(stored.job_id(following), data, now, call.options_at(now, stored.id, header.headers)))
    # After an earlier success, the next steps may have run and their jobs may have expired.
    writes[0].expect = {key: None}
    if sequel.ends_workflow:
        if header.joins > _MOST_JOINS or ending.is_large(header):
            return None
        writes += ending.ending(stored, End(now, True, stored.app.result_ttl), _IS_INTACT)
    else:
        writes.append(Write(stored.group, expect=_IS_INTACT))
    if starts:
        # A release that does not know the mark `intact` may have revoked one of them.
        writes.append(Write(stored.failures, expect=dict.fromkeys(starts)))
    return Effects(writes, jobs, sequel.join)
