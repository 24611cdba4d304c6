"""Starts a workflow in a user's transaction.

An ordinary start may read back what it wrote, and may set timers that other processes share. Neither works in a
transaction, which only the user's connection can see and which may stay open for long. So this always stores the
workflow together with its first jobs.
"""

from __future__ import annotations

import math
from typing import Any

from bullwork.brokers.contracts import Transaction, Write
from bullwork.client.runtime import Runtime
from bullwork.workflow import names, starting, store, timers
from bullwork.workflow.handle import Workflow
from bullwork.workflow.nodes import START
from bullwork.workflow.plan import Plan
from bullwork.workflow.store import StoredWorkflow


async def start_in(transaction: Transaction, app: Runtime, plan: Plan, name: str | None) -> Workflow[Any]:
    if name is None:
        stored = StoredWorkflow(app, store.new_id(app))
        await _store(transaction, stored, plan, None, [])
        return Workflow(app, stored.id)
    if (id := await names.find(app, name)) is None:
        id = names.new_id(app, name)
        if await _store(transaction, StoredWorkflow(app, id), plan, name, [names.claim_write(app, name, id, math.inf)]):
            return Workflow(app, name)
        # This finds nothing if it was this same transaction that took the name.
        id = await names.find(app, name)
    # An ordinary start takes the name first, and may die before it has stored the workflow.
    if id and not await (stored := StoredWorkflow(app, id)).load():
        if await names.find(app, name) != id:
            return await start_in(transaction, app, plan, name)  # That workflow has expired just now.
        keeping = Write(store.name_group(app, name), {store.NAMED: id.encode()}, ttl=math.inf)
        await _store(transaction, stored, plan, name, [keeping])
    return Workflow(app, name)


async def _store(
    transaction: Transaction, stored: StoredWorkflow, plan: Plan, name: str | None, naming: list[Write]
) -> bool:
    """False if the workflow or its name was there already."""
    stored.now = await stored.app.backend.broker.clock.now()
    first = await starting.first_batch(stored, plan, {})
    async with starting.in_middleware(stored.app, plan, first, {}, is_users_call=True) as headers:
        stored.header = starting.header_of(stored, plan, headers, name=name)
        last = await starting.write_nodes(stored, plan, transaction.write)
        jobs = starting.first_jobs(stored, plan, first)
        writes = [*naming, last, Write(store.OPEN, {stored.id: b"1"}, keep_existing=True)]
        if len(jobs) < len(plan.nodes[START].next or ()):
            writes += timers.setting_apart(timers.Work.START.of(stored.id), stored.now)
        return await transaction.write(writes, jobs)
