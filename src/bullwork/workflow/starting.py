"""Starts a workflow, so that either all of it is stored or none, at whatever point the process dies."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, nullcontext
from itertools import chain, takewhile
from typing import Any

from bullwork.brokers.contracts import Feature, Write
from bullwork.client import enqueue_middleware
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message
from bullwork.support.wrapping import entered
from bullwork.workflow import names, pages, progress, store, timers
from bullwork.workflow.handle import Workflow
from bullwork.workflow.nodes import START
from bullwork.workflow.plan import Plan
from bullwork.workflow.store import Header, StoredWorkflow

# How long the nodes of a workflow that never got its header are kept.
_ABANDONED_AFTER = 3600.0
_TASKS_NAMED = 10


async def start(
    app: Runtime,
    plan: Plan,
    id: str | None = None,
    headers: Mapping[str, str] | None = None,
    *,
    name: str | None = None,
    waiter: str | None = None,
    is_users_call: bool = False,
) -> Workflow[Any]:
    """Stores the workflow and enqueues its first steps.

    A second start with the same `name` or `id` changes nothing. An `id` must never be used for another workflow.
    """
    stored, is_stored = await (_unnamed(app, id) if name is None else _named(app, name))
    watchdog = timers.Watchdog(app, [timers.OVERDUE])
    workflow: Workflow[Any] = Workflow(app, name or stored.id)
    first = {} if is_stored else await first_batch(stored, plan, headers or {})
    try:
        if not is_stored:
            async with in_middleware(app, plan, first, headers or {}, is_users_call=is_users_call or not id) as carried:
                stored.header = header_of(stored, plan, carried, name=name, waiter=waiter)
                last = await write_nodes(stored, plan, stored.ledger.write)
                if is_stored := await _start_at_once(stored, plan, first, last):
                    return workflow
                is_first = await _write_header(stored, last, watchdog)
                is_stored = True
                if not is_first:
                    # Another process started it and it may be far along, so check each first step before enqueuing it.
                    first = {}
                    await stored.load()
                elif first:
                    await app.backend.broker.enqueue(list(first.values()))
        await progress.begin(stored, first.keys(), watchdog.keep)
        if watchdog.names:
            await watchdog.renew(())
    except BrokerUnavailable as error:
        if is_stored:
            error.enqueued = [workflow]
            error.add_note(f"Workflow {workflow.id} is stored, and workers will start it.")
        raise
    return workflow


async def _unnamed(app: Runtime, id: str | None) -> tuple[StoredWorkflow, bool]:
    """The workflow with this id or a new one, and whether it is stored."""
    stored = StoredWorkflow(app, id or store.new_id(app))
    if id is None and Feature.EFFECTS in app.backend.features:
        # A new id needs no read, except to learn the ledger's time. Here the ledger has the broker's clock.
        stored.now = await app.backend.broker.clock.now()
        return stored, False
    return stored, await stored.load()


async def _named(app: Runtime, name: str) -> tuple[StoredWorkflow, bool]:
    """The workflow that has the name or is to have it, and whether it is stored."""
    while True:
        stored = StoredWorkflow(app, await names.claim(app, name, _ABANDONED_AFTER))
        is_stored = await stored.load()
        # The name may have been that of a workflow which has expired since, and whose id must not be used again.
        if is_stored or await names.find(app, name) == stored.id:
            return stored, is_stored


@asynccontextmanager
async def in_middleware(
    app: Runtime, plan: Plan, first: Mapping[str, Message], headers: Mapping[str, str], *, is_users_call: bool
) -> AsyncIterator[dict[str, str]]:
    """Enters the enqueue middleware and wrappers, and yields the headers that every step must carry.

    The workflow is stored inside this block, so that headers which middleware adds to the first jobs also reach the
    steps that another process releases.
    """
    batch = list(first.values())
    middlewares = app.enqueue_middlewares if batch and is_users_call else ()
    async with enqueue_middleware.around(middlewares, batch) if middlewares else nullcontext():
        with entered(wrapper(batch) for wrapper in app.enqueue_wrappers if batch):
            yield dict(next((plan.nodes[key].passed_on(each) for key, each in first.items()), headers))


async def first_batch(stored: StoredWorkflow, plan: Plan, headers: Mapping[str, str]) -> dict[str, Message]:
    """The jobs of the first steps, by key. It stops at the first one whose task or options differ."""
    heads = [key for key in (plan.nodes[START].next or ())[: store.SLICE] if key.isdigit()]
    if not heads or (call := plan.nodes[heads[0]].call) is None:
        return {}
    now = await stored.app.backend.broker.clock.now()
    options = call.options_at(now, stored.id, headers)
    alike = takewhile(lambda key: plan.nodes[key].call == call, heads)
    keys = next(store.sliced((key, len(plan.nodes[key].data)) for key in alike))
    return {key: call.message(stored.job_id(key), plan.nodes[key].data, now, options) for key in keys}


def first_jobs(stored: StoredWorkflow, plan: Plan, first: Mapping[str, Message]) -> list[Message]:
    """The `first_batch` and then the other first jobs, as many as one call carries. `stored.header` must be set."""
    steps = [key for key in plan.nodes[START].next or () if key.isdigit()]
    jobs = list(first.values())
    for key in next(store.sliced((key, len(plan.nodes[key].data)) for key in steps), [])[len(first) :]:
        call = plan.nodes[key].call
        assert call is not None
        options = call.options_at(stored.now, stored.id, stored.header.headers)
        jobs.append(call.message(stored.job_id(key), plan.nodes[key].data, stored.now, options))
    return jobs


def header_of(
    stored: StoredWorkflow, plan: Plan, headers: dict[str, str], *, name: str | None = None, waiter: str | None = None
) -> Header:
    return Header(
        steps=plan.steps,
        joins=plan.joins,
        result=plan.result,
        unstored=plan.unstored,
        tasks=plan.tasks[:_TASKS_NAMED],
        started_at=stored.now,
        ttl=stored.app.result_ttl,
        headers=headers,
        name=name,
        waiter=waiter,
        handlers=plan.handlers,
        allows_failures=plan.allows_failures,
    )


async def _start_at_once(stored: StoredWorkflow, plan: Plan, first: Mapping[str, Message], last: Write) -> bool:
    """Stores the header and all the first jobs in one step, which leaves nothing for a timer to watch.

    Returns False if that cannot be done, or if the workflow existed already.
    """
    app, count = stored.app, len(plan.nodes[START].next or ())
    if Feature.EFFECTS not in app.backend.features or not 0 < count <= store.SLICE:
        return False
    # The wrappers that have been entered know only of the first batch.
    jobs = list(first.values()) if app.enqueue_wrappers else first_jobs(stored, plan, first)
    # The header comes first, because a full Redis refuses a script only at its first write.
    writes = [last, Write(store.OPEN, {stored.id: b"1"}, keep_existing=True), *stored.name_writes(ttl=math.inf)]
    return len(jobs) == count and await app.backend.broker.enqueue_with(writes, jobs)


async def _write_header(stored: StoredWorkflow, last: Write, watchdog: timers.Watchdog) -> bool:
    """Stores the header, which makes the workflow exist, and a timer that lets workers finish the start.

    Returns False if it existed already.
    """
    writes = [Write(store.OPEN, {stored.id: b"1"}), *stored.name_writes(ttl=math.inf), last]
    return (await watchdog.renew([timers.Work.START.of(stored.id)], writes))[-1] is not None


async def write_nodes(stored: StoredWorkflow, plan: Plan, write: Callable[[list[Write]], Awaitable[object]]) -> Write:
    """Writes all but the last slice of the nodes. Returns the write that adds that slice and the header."""
    group, absent = stored.group, {store.HEADER: None}
    encoded: Iterable[tuple[str, bytes]] = ((key, store.encode(node)) for key, node in plan.nodes.items())
    if Feature.EFFECTS in stored.app.backend.features:
        encoded = chain(encoded, pages.encoded_pages(stored.header, plan.nodes))
    last: dict[str, bytes] = {}
    for entries in store.sliced((entry, len(entry[1])) for entry in encoded):
        if last:
            await write([Write(group, last, expect=absent, ttl=_ABANDONED_AFTER)])
        last = dict(entries)
    last |= {store.HEADER: store.encode(stored.header), store.INTACT: b"1"}
    return Write(group, last, expect=absent, ttl=math.inf)
