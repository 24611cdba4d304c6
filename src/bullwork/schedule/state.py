"""What the store holds about each schedule: one entry, changed only by compare-and-set."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from datetime import datetime

import msgspec

from bullwork.brokers.contracts import Ledger, Write
from bullwork.client.runtime import Runtime
from bullwork.model.plain import as_datetime
from bullwork.schedule.definition import Definition, Schedule
from bullwork.schedule.timing import Timing
from bullwork.support.stored import readable

GROUP = "schedules1"

# A schedule that no worker declares may have been removed, or its workers may be down and owe it a run.
_KEEP_UNDECLARED = 30 * 86_400.0


class LastRun(msgspec.Struct, frozen=True):
    tick: int
    id: str
    #: None for a workflow.
    queue: str | None


class Entry(msgspec.Struct, frozen=True):
    """Moments are milliseconds by the store's clock."""

    definition: Definition
    #: Every tick up to here has been claimed or passed over.
    through: int
    #: Workers with this definition keep moving it ahead.
    declared_until: int
    #: Claimed, and not yet known to be enqueued.
    owed: tuple[int, ...] = ()
    claimed_at: int = 0
    last: LastRun | None = None
    #: The definitions that this one has taken over from.
    replaced: tuple[Definition, ...] = ()


_decode = msgspec.json.Decoder(Entry).decode


def read(stored: bytes | None) -> Entry | None:
    """None if it is absent or cannot be read."""
    return readable(_decode, stored)


class ScheduleInfo(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    #: Of a workflow, its first.
    task: str
    #: None for a workflow.
    queue: str | None
    cron: str | None
    tz: str | None
    #: Seconds.
    every: float | None
    missed: str
    max_lateness: float | None
    overlap: bool
    #: A worker that declares it was running a moment ago.
    active: bool
    last_run: datetime | None
    #: For `app.job`, or for `app.workflow` if `queue` is None.
    last_id: str | None
    #: None if neither a running worker nor this app declares it.
    next_run: datetime | None


async def list_schedules(app: Runtime, schedules: Mapping[str, Schedule]) -> list[ScheduleInfo]:
    ledger = app.backend.need_ledger("A schedule")
    app.import_tasks()
    entries = {name: entry for name, value in (await ledger.items(GROUP)).items() if (entry := read(value))}
    now, found = int(await ledger.now() * 1000), []
    for name in sorted(entries.keys() | schedules.keys()):
        entry, declared = entries.get(name), schedules.get(name)
        active, last = entry is not None and entry.declared_until > now, entry.last if entry else None
        definition = declared.definition if declared and not active else entries[name].definition
        timing = definition.timing
        upcoming = _next_tick(timing, now) if active or declared else None
        found.append(
            ScheduleInfo(
                name=name,
                task=definition.task,
                queue=definition.queue,
                cron=timing.cron,
                tz=timing.tz,
                every=timing.every / 1000 if timing.every else None,
                missed=definition.missed,
                max_lateness=definition.max_lateness,
                overlap=definition.overlap,
                active=active,
                last_run=as_datetime(last.tick / 1000) if last else None,
                last_id=last.id if last else None,
                next_run=as_datetime(upcoming / 1000) if upcoming else None,
            )
        )
    return found


def _next_tick(timing: Timing, now: int) -> int | None:
    # Another machine may know a zone, or another release an expression, that this one does not.
    with suppress(ValueError, KeyError):
        return next(timing.after(now), None)
    return None


async def forget_removed(ledger: Ledger, declared: Container[str] = ()) -> None:
    """`declared` are this worker's own, which it owes their missed ticks however long the workers were down."""
    for name, value in (await ledger.items(GROUP)).items():
        if name in declared or (entry := read(value)) is None:
            continue
        keep = max(_KEEP_UNDECLARED, entry.definition.max_lateness or 0)
        if entry.declared_until / 1000 + keep < await ledger.now():
            await ledger.write([Write(GROUP, {name: None}, expect={name: value})])
