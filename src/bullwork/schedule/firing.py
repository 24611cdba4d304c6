"""Fires schedules, from any number of workers at once.

A worker claims ticks by compare-and-set, enqueues them under ids made from the tick, and then clears its claim. If it
dies in between, another worker takes the claim over, and the ids keep that from making a second job. Each of the three
steps is one call for a whole batch of schedules. Only the store's clock is read.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import chain, islice

from msgspec.structs import replace

from bullwork.brokers.contracts import Write
from bullwork.brokers.slicing import slices
from bullwork.client.runtime import Runtime
from bullwork.schedule import calls, runs, state
from bullwork.schedule.declaring import DECLARED_FOR, RENEW_EVERY, Declaring
from bullwork.schedule.definition import Definition, Schedule
from bullwork.schedule.overlap import Overlaps
from bullwork.schedule.state import CLAIM_OVERDUE, Entry, LastRun, Row

log = logging.getLogger("bullwork.worker")

# All in milliseconds.
#: How soon a worker sees a schedule that was saved or resumed.
_LOOK_EVERY = 900
_LOOK_AT_DECLARED_EVERY = 3_600_000
#: A running worker that is later than this, through an outage or a suspend, has missed the tick.
_ON_TIME = 60_000
#: A new worker gives the other workers this long to fire the ticks from before its start. It then counts them as
#: missed.
_STARTUP_GRACE = 1000
_WAIT_FOR_RUN = 250

_SCHEDULES_AT_ONCE = 250
_TICKS_AT_ONCE = 100


def _raise(error: Exception) -> None:
    raise error


class Firing:
    """Fires the declared schedules of one worker, and all the saved ones."""

    def __init__(
        self,
        app: Runtime,
        schedules: Mapping[str, Schedule],
        clock: Callable[[], Awaitable[float]] | None = None,
        on_error: Callable[[Exception], None] = _raise,
    ) -> None:
        """`clock` decides only when to look, so it may be an estimate. `on_error` is for one schedule's errors."""
        self._on_error = on_error
        self._app = app
        self._ledger = app.backend.need_ledger("A schedule")
        self._clock = clock or self._ledger.now
        self._declaring = Declaring(self._ledger, schedules)
        self._overlaps = Overlaps(app)
        self._since = 0
        self._errors: list[Exception] = []
        #: This worker has claimed ticks that it has not enqueued yet. If it stopped now, they would be late.
        self.has_claims = False

    async def look(self) -> float:
        """Fires what is due. Returns the seconds until the next look."""
        now = int(await self._clock() * 1000)
        self._since, self._errors = self._since or now, []
        for names in slices(await self._declaring.due(now), _SCHEDULES_AT_ONCE):
            await self._fire_declared(names)
        wake = min(now + _LOOK_EVERY, await self._fire_saved(now), *self._declaring.look_at.values())
        if self._errors:
            self._on_error(self._errors[0])
        return max(wake - now, 0) / 1000

    def _failed(self, name: str, error: Exception) -> None:
        """Keeps the error to report at the end of the look, so that it does not hold up the other schedules."""
        if error not in self._errors:
            error.add_note(f"In schedule {name!r}.")
            self._errors.append(error)

    async def _fire_declared(self, names: Sequence[str]) -> None:
        declaring, changes, wakes = self._declaring, [], {}
        rows, now = await state.load(self._ledger, [Row(name, False) for name in names])
        if any(declaring.is_contested(row.name, row.entry) for row in rows):
            await declaring.read_declarers()
        if joining := [Row(row.name, True) for row in rows if row.name not in declaring.offered]:
            _warn_of_hidden((await state.load(self._ledger, joining))[0])
        for row in rows:
            wakes[row.name] = now + RENEW_EVERY
            try:
                if (entry := declaring.adopted(row.name, row.entry, now)) is not None:
                    entry, wakes[row.name] = await self._advance_declared(row.name, entry, now)
                    if entry != row.entry:
                        changes.append((row, replace(entry, declared_until=now + DECLARED_FOR)))
            except Exception as error:
                self._failed(row.name, error)
        written, not_enqueued = await self._claim_and_enqueue(changes, now)
        # Where another worker got there first, look again soon, in case it dies before it enqueues the ticks.
        for name in ({row.name for row, _ in changes} - {row.name for row in written}) | not_enqueued:
            wakes[name] = min(wakes[name], now + _WAIT_FOR_RUN)
        declaring.offered.update(row.name for row in written)
        declaring.look_at.update(wakes)
        damaged = {row.name for row in rows if row.stored is not None and row.entry is None}
        for name in damaged.intersection(row.name for row in written):
            log.warning("The stored state of schedule %r could not be read, so it starts afresh from now.", name)

    async def _advance_declared(self, name: str, entry: Entry, now: int) -> tuple[Entry, int]:
        """Returns the entry with its due ticks claimed, and the time at which to check it again."""
        timing, since = entry.definition.timing, self._declaring.since[name]
        upcoming = min(timing.next_after(max(now, entry.through)) or 2**62, now + _LOOK_AT_DECLARED_EVERY)
        if entry.owed:
            return _reclaimed(entry, now), min(upcoming, now + _WAIT_FOR_RUN)
        if now < (grace_ends := min(since + _STARTUP_GRACE, timing.next_after(since) or since)):
            return entry, grace_ends
        entry = await self._with_claims(name, entry, max(since, now - _ON_TIME), now)
        if not _has_ticks(entry, now):
            return entry, upcoming
        return entry, now if entry.owed else now + _WAIT_FOR_RUN

    async def _fire_saved(self, estimate: int) -> int:
        """Fires one batch of the saved schedules that are due. Returns when to look again."""
        first = [state.read_time_key(key)[0] for key, _ in (await self._ledger.scan(state.SAVED, state.TIMES, 1)).items]
        if not first or first[0] > estimate:
            return min(first, default=estimate + _LOOK_EVERY)
        page = await self._ledger.scan(state.SAVED, state.TIMES, _SCHEDULES_AT_ONCE)
        listed = {key: found for key, _ in page.items if (found := state.read_time_key(key))[0] <= estimate}
        names = list(dict.fromkeys(name for _, name in listed.values()))
        both, now = await state.load(self._ledger, [Row(name, kind) for kind in (True, False) for name in names])
        rows, hidden = {row.name: row for row in both[: len(names)]}, await self._declared(both[len(names) :], now)
        changes, stale = [], []
        for key, (at, name) in listed.items():
            row = rows[name]
            if row.entry is None or row.entry.look_at != at:
                # The index disagrees with the entry. Another worker has just moved it, or the entry is damaged.
                stale.append((key, row))
            elif at <= now:
                changes.append((row, await self._advance_saved(name, row.entry, now, is_hidden=name in hidden)))
        await self._claim_and_enqueue(changes, now)
        if stale and not changes:
            await self._drop_stale_times(stale)
        return estimate

    async def _declared(self, rows: Sequence[Row], now: int) -> set[str]:
        entries = {row.name: row.entry for row in rows if row.entry}
        declarers = await state.declarers(self._ledger) if entries else {}
        return {name for name, entry in entries.items() if entry.held_until(declarers) > now}

    async def _advance_saved(self, name: str, entry: Entry, now: int, *, is_hidden: bool) -> Entry:
        """Returns the entry with its due ticks claimed. It `is_hidden` while a worker declares the same name."""
        try:
            if entry.owed:
                return replace(entry, claimed_at=now).indexed()
            if is_hidden:
                return replace(entry, through=now).indexed()
            missed_until = max(self._since, now - _ON_TIME)
            # Older workers may still be working through a large batch, so the latest tick does not count as missed.
            if entry.definition.missed == "skip" and (start := max(entry.through, now - _ON_TIME)) < missed_until:
                missed_until = (entry.definition.timing.latest(start, missed_until) or missed_until) - 1
            entry = await self._with_claims(name, entry, missed_until, now)
            return entry.indexed(not_before=now + _LOOK_EVERY if _has_ticks(entry, now) else 0)
        except Exception as error:  # Another worker may know its zone, for one.
            self._failed(name, error)
            return replace(entry, look_at=now + CLAIM_OVERDUE)

    async def _drop_stale_times(self, stale: Sequence[tuple[str, Row]]) -> None:
        expect = {row.key: row.stored for _, row in stale}
        await self._ledger.write([Write(state.SAVED, {key: None for key, _ in stale}, expect)])
        for name in {row.name for _, row in stale if row.stored is not None and row.entry is None}:
            log.warning("The saved schedule %r could not be read, so it does not fire. Save it again.", name)

    async def _with_claims(self, name: str, entry: Entry, missed_until: int, now: int) -> Entry:
        """Returns the entry with the ticks that should run now claimed, and the others passed over."""
        if not _has_ticks(entry, now):
            return entry
        definition = entry.definition
        ticks = due_ticks(definition, entry.through, missed_until, now)
        through = ticks[-1] if len(ticks) == _TICKS_AT_ONCE else now
        if ticks and not definition.overlap:
            is_running = await self._overlaps.is_running(name, entry, now)
            if definition.missed != "all":
                ticks, through = [] if is_running else ticks[-1:], now
            elif is_running:
                return entry
            else:
                ticks, through = ticks[:1], ticks[0]
        return replace(entry, through=through, owed=tuple(ticks), claimed_at=now)

    async def _claim_and_enqueue(self, changes: Sequence[tuple[Row, Entry]], now: int) -> tuple[list[Row], set[str]]:
        """Returns the rows that were written, and the names of the schedules whose ticks it could not enqueue."""
        self.has_claims = any(entry.owed for _, entry in changes)
        try:
            written = await state.swap(self._ledger, changes)
            claimed = [row for row in written if _was_claimed(row, now)]
            taken_over = {row.name for row, _ in changes if row.entry and row.entry.owed}
            return written, await self._enqueue_claimed(claimed, taken_over, now)
        finally:
            self.has_claims = False

    async def _enqueue_claimed(self, claimed: Sequence[Row], taken_over: set[str], now: int) -> set[str]:
        """Returns the names of the schedules whose ticks it could not enqueue.

        `taken_over` names those whose ticks had been claimed before, and so may have been enqueued already.
        """
        dues, claims, not_enqueued = [], {}, set()
        for row in claimed:
            assert row.entry is not None
            claims[row.name], lateness = row.entry.owed, row.entry.definition.max_lateness
            try:
                call = calls.decode(row.entry.call or b"") if row.is_saved else self._declaring.calls[row.name]
            except Exception as error:  # A newer release may have saved it.
                self._failed(row.name, error)
                not_enqueued.add(row.name)
                continue
            ticks = [tick for tick in row.entry.owed if lateness is None or now - tick <= lateness * 1000]
            dues.append(runs.Due(row, call, ticks))
        in_doubt = [due for due in dues if due.row.name in taken_over]
        results: dict[str, LastRun | Exception] = {}
        try:
            existing = await runs.find_enqueued(self._app, in_doubt)
        except Exception as error:  # It reads every queue, and one that is down must not hold up the new ticks.
            existing, results = {}, {due.row.name: error for due in in_doubt}
        if dues := [due.without(existing.get(due.row.name, ())) for due in dues if due.row.name not in results]:
            results |= await runs.enqueue(self._app, dues)
        for name, result in results.items():
            if isinstance(result, Exception):
                self._failed(name, result)
                not_enqueued.add(name)

        def mark_enqueued(row: Row) -> Entry | None:
            if (entry := row.entry) is None or entry.owed != claims[row.name]:
                return entry
            for run in (*existing.get(row.name, ()), results.get(row.name)):
                if isinstance(run, LastRun):
                    entry = runs.with_run(entry, run)
            entry = replace(entry, owed=())
            return entry.indexed() if row.is_saved else entry

        await state.update(self._ledger, [row for row in claimed if row.name not in not_enqueued], mark_enqueued)
        return not_enqueued


def _warn_of_hidden(saved: Sequence[Row]) -> None:
    for name in (row.name for row in saved if row.stored):
        log.warning(
            "Schedule %r is both declared and saved. The saved one does not fire while a worker declares that name. "
            "Remove it with app.delete_schedule(), or rename one of them.",
            name,
        )


def _has_ticks(entry: Entry, now: int) -> bool:
    return not entry.paused and (entry.definition.timing.next_after(entry.through) or now + 1) <= now


def _was_claimed(row: Row, now: int) -> bool:
    return row.entry is not None and bool(row.entry.owed) and row.entry.claimed_at == now


def _reclaimed(entry: Entry, now: int) -> Entry:
    return entry if 0 <= now - entry.claimed_at < CLAIM_OVERDUE else replace(entry, claimed_at=now)


def due_ticks(definition: Definition, through: int, missed_until: int, now: int) -> list[int]:
    """The first ticks after `through` that should run now. Those up to `missed_until` were missed."""
    timing, start = definition.timing, through
    if definition.max_lateness is not None:
        start = max(start, now - int(definition.max_lateness * 1000) - 1)
    missed: list[int] = []
    if definition.missed != "all" and (timing.next_after(start) or now + 1) <= missed_until:
        if definition.missed == "once" and (latest := timing.latest(start, missed_until)):
            missed = [latest]
        start = missed_until
    return list(islice(chain(missed, timing.between(start, now)), _TICKS_AT_ONCE))
