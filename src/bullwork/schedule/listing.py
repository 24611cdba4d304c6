"""Snapshots of schedules, as users see them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, Ledger
from bullwork.brokers.slicing import slices
from bullwork.client.page import ListPage
from bullwork.client.runtime import Runtime
from bullwork.model.message import ErrorInfo, State
from bullwork.model.plain import as_datetime, plain
from bullwork.schedule import calls, endings, state
from bullwork.schedule.definition import Schedule
from bullwork.schedule.state import Declarers, Ending, Entry, Row
from bullwork.schedule.timing import Timing
from bullwork.support.stored import readable


class ScheduleInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A schedule, with its options and its last and next run."""

    name: str
    #: For a workflow, this is its first task.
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
    #: It is saved, or a worker that declares it was running a moment ago.
    active: bool
    last_run: datetime | None
    #: For `app.job`, or for `app.workflow` if `queue` is None.
    last_id: str | None
    #: None if it is paused, or if it is not saved and neither a running worker nor this app declares it.
    next_run: datetime | None
    saved: bool
    paused: bool
    #: The arguments of a saved job, as plain JSON values.
    data: Any
    #: The state of the last run, which is kept after its job has expired.
    last_state: State | None
    #: The error of the last run, without its traceback.
    last_error: ErrorInfo | None


#: The fields of a `ScheduleInfo` that only an edit, a pause or a resume changes.
SETTINGS = ("task", "data", "cron", "tz", "every", "missed", "max_lateness", "overlap", "saved", "paused")


class SchedulePage(ListPage[ScheduleInfo]):
    """Schedules in order of name. Pass `cursor` back for the next page; it is None after the last."""


class View:
    """The schedules at one moment. It decides whether a name means the declared schedule or the saved one."""

    def __init__(self, app: Runtime, own: Mapping[str, Schedule], declarers: Declarers, now: int) -> None:
        self._app = app
        self._own = own
        self._declarers = declarers
        self.now = now

    def is_active(self, row: Row) -> bool:
        return row.entry is not None and (row.is_saved or row.entry.held_until(self._declarers) > self.now)

    def chosen(self, declared: Row, saved: Row) -> Row | None:
        if saved.entry and not self.is_active(declared):
            return saved
        return declared if declared.entry or declared.name in self._own else None

    def entry_of(self, row: Row) -> Entry:
        """The stored entry, or a new one for a declared schedule that no worker has seen yet."""
        return row.entry or Entry(self._own[row.name].definition, self.now, declared_until=self.now)

    async def infos(self, rows: Sequence[Row]) -> list[ScheduleInfo]:
        unfinished = [entry.last for row in rows if (entry := row.entry) and entry.last and not entry.last_ending()]
        states: dict[str, Ending] = {}
        for some in slices(unfinished):
            states |= await endings.look_up(self._app, some)
        return [self._info(row, states) for row in rows]

    def has_changed(self, row: Row, seen: ScheduleInfo) -> bool:
        """Whether the schedule has been edited, paused, resumed or deleted since the snapshot."""
        if row.entry is None and (row.is_saved or row.name not in self._own):
            return True
        info = self._info(row, {})
        return any(getattr(info, name) != getattr(seen, name) for name in SETTINGS)

    def _info(self, row: Row, states: Mapping[str, Ending]) -> ScheduleInfo:
        entry, active, own = self.entry_of(row), self.is_active(row), self._own.get(row.name)
        definition = own.definition if own and not active else entry.definition
        timing, last = definition.timing, entry.last
        upcoming = _next_tick(timing, self.now) if (active or own) and not entry.paused else None
        ending = entry.last_ending() or (states.get(last.id) if last else None)
        call = readable(calls.decode, entry.call) if row.is_saved else None
        return ScheduleInfo(
            name=row.name,
            task=definition.task,
            # The task may have moved to another queue since the schedule was saved.
            queue=last.queue if row.is_saved and last and last.queue and definition.queue else definition.queue,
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
            saved=row.is_saved,
            paused=entry.paused,
            data=plain(call.data) if isinstance(call, calls.JobCall) else None,
            last_state=ending.state if ending else None,
            last_error=ErrorInfo(*ending.error) if ending and ending.error else None,
        )


async def page(
    app: Runtime, own: Mapping[str, Schedule], prefix: str, cursor: str | None, limit: int | None
) -> SchedulePage:
    """A cursor is the first name of its page."""
    ledger, start = app.backend.need_ledger("A schedule"), max(prefix, cursor or "")
    declared = await ledger.items(state.GROUP)
    saved, following = await _saved(ledger, prefix, start, limit)
    view = View(app, own, await state.declarers(ledger), int(await ledger.now() * 1000))
    names = sorted(
        name
        for name in declared.keys() | own.keys() | saved.keys()
        if name.startswith(prefix) and name >= start and (following is None or name < following)
    )
    if limit is not None and len(names) > limit:
        names, following = names[:limit], names[limit]
    pairs = ((Row(name, False).holding(declared.get(name)), Row(name, True).holding(saved.get(name))) for name in names)
    return SchedulePage(await view.infos([row for pair in pairs if (row := view.chosen(*pair))]), following)


async def _saved(ledger: Ledger, prefix: str, start: str, limit: int | None) -> tuple[dict[str, bytes], str | None]:
    """Returns the stored entries of saved schedules by name, and the first name of the next page."""
    found: dict[str, bytes] = {}
    wanted = state.NAMES + prefix
    cursor: str | None = state.NAMES + start
    while cursor is not None and cursor.startswith(wanted):
        if limit is not None and len(found) >= limit:
            return found, cursor.removeprefix(state.NAMES)
        # Small at first, since most prefixes have few.
        some = await ledger.scan(state.SAVED, cursor, min(limit or MAX_BATCH, max(4 * len(found), 50), MAX_BATCH))
        found.update({key.removeprefix(state.NAMES): value for key, value in some.items if key.startswith(wanted)})
        cursor = some.cursor
    return found, None


def _next_tick(timing: Timing, now: int) -> int | None:
    # Another machine may know a zone, or another release an expression, that this one does not.
    with suppress(ValueError, KeyError):
        return timing.next_after(now)
    return None
