"""Enqueues the runs of schedules, and records how they end. A run's id follows from its tick, so it is made once."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from bullwork.brokers.slicing import grouped, slices, slices_by_size
from bullwork.client import producer
from bullwork.client.producer import Route
from bullwork.client.runtime import Runtime
from bullwork.errors import JobNotFound
from bullwork.model.message import WAITER, ErrorInfo, Message, Record, State
from bullwork.schedule import calls, state
from bullwork.schedule.calls import Call, FlowCall, JobCall
from bullwork.schedule.state import Ending, Entry, LastRun, Slot
from bullwork.workflow import store
from bullwork.workflow.handle import Workflow
from bullwork.workflow.starting import start
from bullwork.workflow.step_owner import StepOwner

#: A run's `follow_up`, or its workflow's waiter, is this, then "saved" or "declared", a colon and the name.
_WAITER = WAITER + "schedule:"
_LONGEST_ERROR = 300


class Due(NamedTuple):
    slot: Slot
    call: Call
    ticks: Sequence[int]
    #: Tells a run that was asked for from the one of a tick.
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
    for ticks in slices([(due.slot.name, tick) for due in dues for tick in due.ticks]):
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
    """By name: the latest of its runs, or why they are not all enqueued. One's error holds up no other queue."""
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
                by_queue[message.queue].append((due.slot.name, tick, message))
        except Exception as error:
            results[due.slot.name] = error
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
                id = run_id(app, due.slot.name + due.salt, tick, is_workflow=True)
                await start(app, call.plan(), id, _headers(due, tick), waiter=_waiter_for(due.slot))
                results[due.slot.name] = LastRun(tick, id, None)
        except Exception as error:
            results[due.slot.name] = error
    return results


def _job_of(app: Runtime, due: Due, call: JobCall, tick: int, now: float, routes: dict[bytes, Route]) -> Message:
    id, stored = run_id(app, due.slot.name + due.salt, tick, is_workflow=False), call.as_stored
    message = None
    if (task := app.tasks.get(stored.task)) is not None:
        # If the call no longer fits its task, it still gets a job. That fails in plain view, and can be replayed.
        with suppress(Exception):
            if (key := calls.encode((task.name, call.given))) not in routes:
                routes[key] = Route(app, task.name, task, call.given)
            [message] = routes[key].messages([call.data], [id])
    message = message or stored.message(id, call.data, now, stored.options_at(now, None, {}))
    headers = {**_headers(due, tick), **(message.options.headers or {})}
    # Not discarded: its id is what stops a second enqueue.
    message.options = replace(message.options, discard=False, headers=headers, follow_up=_waiter_for(due.slot))
    return message


def _headers(due: Due, tick: int) -> dict[str, str]:
    return {"schedule": due.slot.name, "scheduled_for": datetime.fromtimestamp(tick / 1000, UTC).isoformat()}


def _waiter_for(slot: Slot) -> str:
    return f"{_WAITER}{'saved' if slot.is_saved else 'declared'}:{slot.name}"


def _slot_of(waiter: str) -> Slot:
    kind, _, name = waiter.removeprefix(_WAITER).partition(":")
    return Slot(name, kind == "saved")


def with_run(entry: Entry, run: LastRun) -> Entry:
    return entry if entry.last and entry.last.tick > run.tick else replace(entry, last=run)


def _ending(id: str, state: State, error: ErrorInfo | None) -> Ending:
    return Ending(id, state, (error.type[:_LONGEST_ERROR], error.message[:_LONGEST_ERROR]) if error else None)


async def look_up(app: Runtime, runs: Sequence[LastRun]) -> dict[str, Ending]:
    """By id: the present state of those that are still stored, which may not be final."""
    found: dict[str, Ending] = {}
    for queue, ids in grouped((run.queue, run.id) for run in runs).items():
        if queue is not None:
            records = filter(None, await app.backend.need_jobs("A schedule").get(queue, ids))
            found.update({each.message.id: _ending(each.message.id, each.state, each.error) for each in records})
            continue
        for id in ids:
            with suppress(JobNotFound):
                info = await Workflow(app, id).ainfo()
                found[id] = _ending(id, info.state, info.error)
    return found


async def record_endings(app: Runtime, endings: Mapping[Slot, Sequence[Ending]]) -> None:
    """Stores with each schedule how its latest run ended. Endings of earlier runs are ignored."""

    def change(slot: Slot) -> Entry | None:
        if (entry := slot.entry) is None:
            return None
        known = {each.id: each for each in (entry.ended, *endings[Slot(slot.name, slot.is_saved)]) if each}
        # A run can end before its worker has marked it as enqueued.
        is_workflow = entry.definition.queue is None
        latest = [run_id(app, slot.name, tick, is_workflow=is_workflow) for tick in entry.owed[-1:]]
        latest += [entry.last.id] if entry.last else []
        ending = next((known[id] for id in latest if id in known), None)
        return replace(entry, ended=ending) if ending and ending.state.is_final else entry

    ledger = app.backend.need_ledger("A schedule")
    await state.update(ledger, (await state.load(ledger, list(endings)))[0], change)


class ScheduleOwner(StepOwner):
    """Records how the runs of schedules end. It passes all other endings on through `super()`."""

    async def jobs_ended(self, records: Sequence[Record]) -> None:
        endings: dict[Slot, list[Ending]] = defaultdict(list)
        others = []
        for record in records:
            if (waiter := record.message.options.follow_up or "").startswith(_WAITER):
                endings[_slot_of(waiter)].append(_ending(record.message.id, record.state, record.error))
            else:
                others.append(record)
        if endings:
            await record_endings(self._app, endings)
        if others:
            await super().jobs_ended(others)

    async def workflow_changed(self, waiter: str, id: str) -> None:
        if not waiter.startswith(_WAITER):
            await super().workflow_changed(waiter, id)
        elif found := await look_up(self._app, [LastRun(0, id, None)]):
            await record_endings(self._app, {_slot_of(waiter): [found[id]]})
