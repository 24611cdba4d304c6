"""Enqueues the runs of schedules. A run's id follows from its tick, so it is made once."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from bullwork.brokers.slicing import slices, slices_by_size
from bullwork.client import producer
from bullwork.client.producer import Route
from bullwork.client.runtime import Runtime
from bullwork.model.message import WAITER, Message
from bullwork.schedule import calls
from bullwork.schedule.calls import Call, FlowCall, JobCall
from bullwork.schedule.state import Entry, LastRun, Row
from bullwork.workflow import store
from bullwork.workflow.starting import start

#: A run's `follow_up`, or its workflow's waiter, is this, then "saved" or "declared", a colon and the name.
WAITER_PREFIX = WAITER + "schedule:"


class Due(NamedTuple):
    """A schedule's call, and the ticks to enqueue it for."""

    row: Row
    call: Call
    ticks: Sequence[int]
    #: Makes the id of a run that a user asked for differ from that of a tick at the same time.
    salt: str = ""

    def without(self, runs: Sequence[LastRun]) -> Due:
        enqueued = {run.tick for run in runs}
        return self._replace(ticks=[tick for tick in self.ticks if tick not in enqueued]) if runs else self


def run_id(app: Runtime, name: str, tick: int, *, is_workflow: bool) -> str:
    digest = hashlib.sha256(name.encode()).hexdigest()[:18]
    return store.new_id(app, f"{tick:011x}{digest}") if is_workflow else f"tick-{digest}-{tick}"


async def find_enqueued(app: Runtime, dues: Sequence[Due]) -> dict[str, list[LastRun]]:
    """Returns the runs that already exist for these ticks, by the schedule's name.

    An id prevents a second job only within one queue. Since the first attempt, a deploy may have moved the schedule to
    another queue, or have changed its call between a job and a workflow.
    """
    backend, found = app.backend, defaultdict[str, list[LastRun]](list)
    for ticks in slices([(due.row.name, tick) for due in dues for tick in due.ticks]):
        by_id = {run_id(app, name, tick, is_workflow=False): (name, tick) for name, tick in ticks}
        for queue in await backend.broker.queues_holding(await backend.broker.queues(), list(by_id)):
            for record in filter(None, await backend.need_jobs("A schedule").get(queue, list(by_id))):
                name, tick = by_id[record.message.id]
                found[name].append(LastRun(tick, record.message.id, queue))
        by_id = {run_id(app, name, tick, is_workflow=True): (name, tick) for name, tick in ticks}
        workflows = [store.StoredWorkflow(app, id) for id in by_id]
        for workflow in await store.load(backend.need_ledger("A schedule"), workflows):
            name, tick = by_id[workflow.id]
            found[name].append(LastRun(tick, workflow.id, None))
    return found


async def enqueue(app: Runtime, dues: Sequence[Due]) -> dict[str, LastRun | Exception]:
    """Enqueues the runs. Returns each schedule's latest run by its name, or the error that stopped its runs.

    An error on one queue does not hold up the others.
    """
    now = await app.backend.broker.clock.now()
    results: dict[str, LastRun | Exception] = {}
    by_queue: dict[str, list[tuple[str, int, Message]]] = defaultdict(list)
    routes: dict[bytes, Route] = {}
    workflows: list[tuple[Due, FlowCall]] = []
    for due in dues:
        if isinstance(due.call, FlowCall):
            workflows.append((due, due.call))
            continue
        try:
            for tick in due.ticks:
                message = _job_of(app, due, due.call, tick, now, routes)
                by_queue[message.queue].append((due.row.name, tick, message))
        except Exception as error:
            results[due.row.name] = error
    for queue, jobs in by_queue.items():
        try:
            for some in slices_by_size(jobs, lambda job: len(job[2].data)):
                existing = await producer.submit(app, [message for _, _, message in some])
                results.update({name: LastRun(tick, existing.get(job.id, job.id), queue) for name, tick, job in some})
        except Exception as error:
            results.update({name: error for name, _, _ in jobs})
    for due, call in workflows:
        try:
            for tick in due.ticks:
                id = run_id(app, due.row.name + due.salt, tick, is_workflow=True)
                await start(app, call.plan(), id, _headers(due, tick), waiter=_waiter_for(due.row))
                results[due.row.name] = LastRun(tick, id, None)
        except Exception as error:
            results[due.row.name] = error
    return results


def _job_of(app: Runtime, due: Due, call: JobCall, tick: int, now: float, routes: dict[bytes, Route]) -> Message:
    id, stored = run_id(app, due.row.name + due.salt, tick, is_workflow=False), call.as_stored
    message = None
    if (task := app.tasks.get(stored.task)) is not None:
        # A call that no longer fits its task still gets a job, which then fails visibly and can be replayed.
        with suppress(Exception):
            if (key := calls.encode((task.name, call.given))) not in routes:
                routes[key] = Route(app, task.name, task, call.given)
            [message] = routes[key].messages([call.data], [id])
    message = message or stored.message(id, call.data, now, stored.options_at(now, None, {}))
    headers = {**_headers(due, tick), **(message.options.headers or {})}
    # The job must be kept after it has run, since its id is what stops a second enqueue.
    message.options = replace(message.options, discard=False, headers=headers, follow_up=_waiter_for(due.row))
    return message


def _headers(due: Due, tick: int) -> dict[str, str]:
    return {"schedule": due.row.name, "scheduled_for": datetime.fromtimestamp(tick / 1000, UTC).isoformat()}


def _waiter_for(row: Row) -> str:
    return f"{WAITER_PREFIX}{'saved' if row.is_saved else 'declared'}:{row.name}"


def with_run(entry: Entry, run: LastRun) -> Entry:
    return entry if entry.last and entry.last.tick > run.tick else replace(entry, last=run)
