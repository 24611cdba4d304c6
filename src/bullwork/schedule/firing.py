"""Fires schedules, from any number of workers at once.

A worker claims ticks by compare-and-set, enqueues them under ids made from the tick, and then marks them
paid. If it dies between, another pays them, and the ids keep that from making a second job. Only the store's
clock is read.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, islice

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Write
from bullwork.client import producer
from bullwork.client.info import JobInfo
from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.errors import JobNotFound
from bullwork.model.message import State
from bullwork.schedule import state
from bullwork.schedule.definition import Definition, Schedule
from bullwork.schedule.state import Entry, LastRun
from bullwork.support.stored import json_over
from bullwork.workflow.handle import Workflow
from bullwork.workflow.parts import Signature
from bullwork.workflow.plan import Plan
from bullwork.workflow.snapshots import StepInfo
from bullwork.workflow.starting import start
from bullwork.workflow.store import new_id

log = logging.getLogger("bullwork.worker")

# All in milliseconds.
#: How long a definition holds after the last worker that declares it has gone.
DECLARED_FOR = 15_000
LOOK_EVERY = DECLARED_FOR // 3
#: A running worker that is later than this, through an outage or a suspend, has missed the tick.
_ON_TIME = 60_000
#: A new worker leaves the ticks before its time to the others for this long, before it calls them missed.
_SETTLING_IN = 1000
_CLAIM_OVERDUE = 3000
_WAIT_FOR_RUN = 250
#: A run that holds up later ticks, and is waiting for a worker this long after its own, gets a warning.
_WARN_AFTER = 60_000

_TICKS_AT_ONCE = 100
_DEFINITIONS_REMEMBERED = 5


class Firing:
    """One worker's part."""

    def __init__(self, app: Runtime, schedules: Mapping[str, Schedule]) -> None:
        self._schedules = schedules
        self._app = app
        self._ledger = app.backend.need_ledger("A schedule")
        #: When this worker first looked at each schedule.
        self._since: dict[str, int] = {}
        #: Those whose definition has had its one chance to take over.
        self._offered: set[str] = set()
        #: By schedule: the run that this worker last warned of.
        self._warned: dict[str, str] = {}

    async def look(self) -> float:
        """Fires what is due. Returns the seconds until the next look."""
        schedules = list(self._schedules.values())
        reading = await self._ledger.read([(state.GROUP, [schedule.name for schedule in schedules])])
        now = int(reading.now * 1000)
        wake, errors = now + LOOK_EVERY, []
        for schedule, value in zip(schedules, reading.values[0], strict=True):
            try:
                wake = min(wake, await self._attend(schedule, value, now))
            except Exception as error:  # It must not hold up the other schedules.
                error.add_note(f"In schedule {schedule.name!r}.")
                errors.append(error)
        if errors:
            raise errors[0]
        return max(wake - now, 0) / 1000

    async def _attend(self, schedule: Schedule, value: bytes | None, now: int) -> int:
        """Returns when to look again."""
        name, definition = schedule.name, schedule.definition
        before = state.read(value)
        since = self._since.setdefault(name, now)
        entry = _adopted(before, definition, now, is_new=name not in self._offered)
        if entry is None or (before and before.definition == definition):
            self._offered.add(name)
        if entry is None:
            return now + LOOK_EVERY
        if entry.declared_until - now <= DECLARED_FOR - LOOK_EVERY:
            entry = replace(entry, declared_until=now + DECLARED_FOR)
        upcoming = next(definition.timing.after(max(now, entry.through)), now + LOOK_EVERY)
        wake, pay = upcoming, False
        if entry.owed:
            pay = not 0 <= now - entry.claimed_at < _CLAIM_OVERDUE
            wake = min(upcoming, now + _WAIT_FOR_RUN)
        elif now < (settled := min(since + _SETTLING_IN, next(definition.timing.after(since), since))):
            wake = settled
        else:
            entry = await self._with_claims(name, entry, since, now)
            pay = bool(entry.owed)
            if next(definition.timing.between(entry.through, now), None):
                wake = now if pay else now + _WAIT_FOR_RUN
        if pay:
            entry = replace(entry, claimed_at=now)
        if entry != before and (value := await self._swap(name, value, entry)) is None:
            # Another worker got there first. Look again soon, in case it dies with its claim unpaid.
            return min(upcoming, now + _WAIT_FOR_RUN)
        self._offered.add(name)
        if pay:
            await self._pay(schedule, value, entry, now)
        return wake

    async def _with_claims(self, name: str, entry: Entry, since: int, now: int) -> Entry:
        definition = entry.definition
        if next(definition.timing.between(entry.through, now), None) is None:
            return entry
        ticks = due_ticks(definition, entry.through, max(since, now - _ON_TIME), now)
        through = ticks[-1] if len(ticks) == _TICKS_AT_ONCE else now
        if ticks and not definition.overlap:
            is_going = entry.last is not None and await self._is_going(name, entry.last, now)
            if definition.missed != "all":
                ticks, through = [] if is_going else ticks[-1:], now
            elif is_going:
                return entry
            else:
                ticks, through = ticks[:1], ticks[0]
        return replace(entry, through=through, owed=tuple(ticks))

    async def _is_going(self, name: str, run: LastRun, now: int) -> bool:
        steps: Sequence[JobInfo | StepInfo]
        workflow: Workflow[object] = Workflow(self._app, run.id)
        may_warn = now - run.tick >= _WARN_AFTER and self._warned.get(name) != run.id
        try:
            if run.queue is not None:
                steps = [await Job(self._app, run.id, run.queue).ainfo()]
                is_going = not steps[0].state.is_final
            else:
                info = await workflow.ainfo()
                is_going = info.done + info.failed + info.skipped < info.total
                steps = await workflow.asteps(offset=max(info.done - 50, 0)) if is_going and may_warn else []
        except JobNotFound:
            return False
        pending = next((each for each in steps if each.state is State.PENDING), None)
        if may_warn and pending and all(each.state is not State.STARTED for each in steps):
            self._warned[name] = run.id
            log.warning(
                "Schedule %r has overlap=False and cannot fire, because its job %r is still waiting in the queue %r. "
                "Start a worker for that queue, or revoke the job.",
                *(name, pending.id, pending.queue),
            )
        return is_going

    async def _pay(self, schedule: Schedule, value: bytes | None, entry: Entry, now: int) -> None:
        lateness = schedule.definition.max_lateness
        ticks = [tick for tick in entry.owed if lateness is None or now - tick <= lateness * 1000]
        last = await self._enqueue(schedule, ticks) if ticks else entry.last
        while (current := state.read(value)) and current.owed == entry.owed:
            if await self._swap(schedule.name, value, replace(current, owed=(), last=last)):
                return
            [value] = await self._ledger.get(state.GROUP, schedule.name)

    async def _enqueue(self, schedule: Schedule, ticks: Sequence[int]) -> LastRun:
        call, digest = schedule.call, hashlib.sha256(schedule.name.encode()).hexdigest()[:18]
        headers = [
            {"schedule": schedule.name, "scheduled_for": datetime.fromtimestamp(tick / 1000, UTC).isoformat()}
            for tick in ticks
        ]
        if not isinstance(call, Signature):
            for tick, own in zip(ticks, headers, strict=True):
                workflow = await start(self._app, Plan(call), new_id(self._app, f"{tick:011x}{digest}"), own)
            return LastRun(ticks[-1], workflow.id, None)
        await self._app.backend.broker.clock.now()
        messages = call.task.route.messages([call.data()] * len(ticks), [f"tick-{digest}-{tick}" for tick in ticks])
        for message, own in zip(messages, headers, strict=True):
            # Not discarded: its id is what stops a second enqueue.
            message.options = replace(
                message.options, discard=False, headers={**own, **(message.options.headers or {})}
            )
        existing, last = await producer.submit(self._app, messages), messages[-1]
        return LastRun(ticks[-1], existing.get(last.id, last.id), last.queue)

    async def _swap(self, name: str, stored: bytes | None, new: Entry) -> bytes | None:
        """Returns what it wrote, or None if the store no longer holds `stored`."""
        old = state.read(stored)
        value = json_over(stored, old, new) if stored and old else msgspec.json.encode(new)
        if (await self._ledger.write([Write(state.GROUP, {name: value}, expect={name: stored})]))[0] is None:
            return None
        if stored is not None and old is None:
            log.warning("The stored state of schedule %r could not be read, so it starts afresh from now.", name)
        return value


def due_ticks(definition: Definition, through: int, missed_until: int, now: int) -> list[int]:
    """The first ticks after `through` that should run now. Those up to `missed_until` were missed."""
    timing, start = definition.timing, through
    if definition.max_lateness is not None:
        start = max(start, now - int(definition.max_lateness * 1000) - 1)
    missed: list[int] = []
    if definition.missed != "all" and start < missed_until:
        if definition.missed == "once" and (latest := timing.latest(start, missed_until)):
            missed = [latest]
        start = missed_until
    return list(islice(chain(missed, timing.between(start, now)), _TICKS_AT_ONCE))


def _adopted(entry: Entry | None, definition: Definition, now: int, *, is_new: bool) -> Entry | None:
    """The entry under this worker's definition, or None if another's holds.

    A starting worker takes over with a definition that the schedule has not had before. Any other must wait
    until no worker declares the present one. So old code never takes it back in mid-deploy, but a rollback does.
    """
    if entry is None:
        return Entry(definition, through=now, declared_until=0)
    if entry.definition == definition:
        return entry
    if entry.declared_until > now and not (is_new and definition not in entry.replaced):
        return None
    # New times apply from now on: they were not missed before they were declared.
    through = entry.through if entry.definition.timing == definition.timing else max(entry.through, now)
    replaced = (entry.definition, *(each for each in entry.replaced if each != definition))
    return replace(
        entry, definition=definition, through=through, declared_until=0, replaced=replaced[:_DEFINITIONS_REMEMBERED]
    )
