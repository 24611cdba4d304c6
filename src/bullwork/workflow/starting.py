"""Starts a workflow: all of it or none, wherever the producer dies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from bullwork.brokers.contracts import Write
from bullwork.errors import BrokerUnavailable
from bullwork.message import new_ids
from bullwork.workflow import store
from bullwork.workflow.handle import EmptyWorkflow, Workflow
from bullwork.workflow.parts import Flow
from bullwork.workflow.plan import Plan
from bullwork.workflow.progress import Progress
from bullwork.workflow.store import Header, Stored

# How long the nodes of a workflow that never got its header are kept.
_ABANDONED_AFTER = 3600.0
_TASKS_NAMED = 10


async def start(flow: Flow[Any], id: str | None = None, headers: Mapping[str, str] | None = None) -> Workflow[Any]:
    """With an `id`, starting again changes nothing."""
    if flow.app is None:
        return EmptyWorkflow(flow)
    stored = Stored(flow.app, id or store.PREFIX + new_ids(1)[0])
    plan = Plan(flow)
    workflow: Workflow[Any] = Workflow(flow.app, stored.id)
    if not await stored.load():
        await _write(stored, plan, dict(headers or {}))
    try:
        await Progress(stored).begin()
    except BrokerUnavailable as error:
        error.enqueued = [workflow]
        error.add_note(f"Workflow {stored.id} is stored, and workers will start it.")
        raise
    return workflow


async def _write(stored: Stored, plan: Plan, headers: dict[str, str]) -> None:
    """The workflow exists from the last write on, which also tells workers to see its start through."""
    id, absent = stored.id, {store.HEADER: None}
    stored.header = Header(
        steps=plan.steps,
        joins=plan.joins,
        result=plan.result,
        unstored=plan.unstored,
        tasks=plan.tasks[:_TASKS_NAMED],
        started_at=stored.now,
        ttl=stored.app.result_ttl,
        headers=headers,
    )
    encoded = ((key, store.encode(node)) for key, node in plan.nodes.items())
    last: dict[str, bytes] = {}
    for entries in store.sliced((entry, len(entry[1])) for entry in encoded):
        if last:
            await stored.ledger.write([Write(id, last, expect=absent, ttl=_ABANDONED_AFTER)])
        last = dict(entries)
    await stored.ledger.write(
        [
            Write(id, {**last, store.HEADER: store.encode(stored.header)}, expect=absent, ttl=math.inf),
            Write(store.OPEN, {id: b"1"}),
            Write(store.PATROL, {"used": b"1"}),
            Write(store.STARTING, {id: repr(stored.now).encode()}),
            Write(store.QUEUES, dict.fromkeys(plan.queues, b"1"), keep_existing=True),
        ]
    )
