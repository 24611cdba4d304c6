"""What the store holds about schedules. Each has one entry, changed only by compare-and-set.

    schedules1                  by name: the entries of declared schedules
    schedule-declarers1         by a digest of all that a worker declares: until when such a worker counts as running
    saved-schedules1:ordered    n:<name>, a saved schedule's entry; and t:<time>:<name>, when it next needs a worker

So an idle worker renews one value and reads one key, however many schedules there are.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import ORDERED, Ledger, Write
from bullwork.brokers.slicing import grouped
from bullwork.model.message import State
from bullwork.schedule.definition import Definition
from bullwork.support.stored import json_over, readable

GROUP = "schedules1"
DECLARERS = "schedule-declarers1"
SAVED = "saved-schedules1" + ORDERED
NAMES, TIMES = "n:", "t:"

# All in milliseconds.
#: If ticks are still claimed after this long, their worker is presumed dead and another takes them over.
CLAIM_OVERDUE = 3000
# A schedule that no worker declares is kept this long, since its workers may only be down and have missed ticks.
_KEEP_UNDECLARED = 30 * 86_400_000

#: The values of `DECLARERS`.
Declarers: TypeAlias = Mapping[str, int]


class LastRun(msgspec.Struct, frozen=True):
    tick: int
    id: str
    #: None for a workflow.
    queue: str | None


class Ending(msgspec.Struct, frozen=True):
    """How a run ended. It outlives the run's job."""

    id: str
    state: State
    #: The type and the message.
    error: tuple[str, str] | None = None


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored state of one schedule. Times are in milliseconds by the store's clock."""

    definition: Definition
    #: Every tick up to here has been claimed or passed over.
    through: int
    #: The definition holds until then, and for as long as one of `declared_by` is running.
    declared_until: int
    #: The ticks that a worker has claimed, and that are not yet known to be enqueued.
    owed: tuple[int, ...] = ()
    claimed_at: int = 0
    last: LastRun | None = None
    #: The definitions that this one has taken over from.
    replaced: tuple[Definition, ...] = ()
    declared_by: tuple[str, ...] = ()
    #: An encoded `Call`. A declared schedule has it only so that any process can run it, and only if it is small.
    call: bytes | None = None
    paused: bool = False
    ended: Ending | None = None
    #: For a saved schedule, the time under which it is listed in the index.
    look_at: int | None = None

    def held_until(self, declarers: Declarers) -> int:
        return max([self.declared_until, *(declarers.get(digest, 0) for digest in self.declared_by)])

    def last_ending(self) -> Ending | None:
        return self.ended if self.ended and self.last and self.ended.id == self.last.id else None

    def with_definition(self, definition: Definition, now: int) -> Entry:
        # New times apply from now on, so their earlier ticks do not count as missed.
        through = self.through if self.definition.timing == definition.timing else max(self.through, now)
        return replace(self, definition=definition, through=through)

    def indexed(self, not_before: int = 0) -> Entry:
        """A copy whose `look_at` is the time at which the schedule next needs a worker."""
        if self.owed:
            return replace(self, look_at=self.claimed_at + CLAIM_OVERDUE)
        tick = None if self.paused else self.definition.timing.next_after(self.through)
        return replace(self, look_at=tick and max(tick, not_before))


_decode = msgspec.json.Decoder(Entry).decode


def read(stored: bytes | None) -> Entry | None:
    """None if it is absent or cannot be read."""
    return readable(_decode, stored)


class Row(NamedTuple):
    """Where one schedule's entry is stored, and what was there when it was read."""

    name: str
    is_saved: bool
    stored: bytes | None = None
    entry: Entry | None = None

    @property
    def group(self) -> str:
        return SAVED if self.is_saved else GROUP

    @property
    def key(self) -> str:
        return NAMES + self.name if self.is_saved else self.name

    def holding(self, stored: bytes | None) -> Row:
        return Row(self.name, self.is_saved, stored, read(stored))


def time_key(at: int, name: str) -> str:
    return f"{TIMES}{at:015d}:{name}"


def read_time_key(key: str) -> tuple[int, str]:
    at, _, name = key.removeprefix(TIMES).partition(":")
    return readable(int, at) or 0, name


async def load(ledger: Ledger, rows: Sequence[Row]) -> tuple[list[Row], int]:
    """The rows as they are now, and the store's time."""
    keys = grouped((row.group, row.key) for row in rows)
    reading = await ledger.read(list(keys.items()))
    values = dict(zip(keys, map(iter, reading.values), strict=True))
    return [row.holding(next(values[row.group])) for row in rows], int(reading.now * 1000)


async def swap(ledger: Ledger, changes: Sequence[tuple[Row, Entry | None]]) -> list[Row]:
    """Writes each entry whose row still holds what was read, and returns those rows. None deletes."""
    written: list[Row] = []
    for some in grouped((row.group, (row, _rewritten(row, entry))) for row, entry in changes).values():
        # One write costs far less than one for each, but fails as a whole.
        while some and await ledger.write([_write_of(some)]) == [None]:
            found, _ = await load(ledger, [old for old, _ in some])
            some = [pair for pair, row in zip(some, found, strict=True) if row.stored == pair[0].stored]
        written += [new for _, new in some]
    return written


async def update(ledger: Ledger, rows: Sequence[Row], change: Callable[[Row], Entry | None]) -> None:
    """Gives each row the entry that `change` makes of it, whoever else is writing."""
    while changes := [(row, entry) for row in rows if (entry := change(row)) != row.entry]:
        written = {(row.name, row.is_saved) for row in await swap(ledger, changes)}
        if not (left := [row for row, _ in changes if (row.name, row.is_saved) not in written]):
            return
        rows, _ = await load(ledger, left)


def _rewritten(row: Row, new: Entry | None) -> Row:
    if new is None:
        return Row(row.name, row.is_saved)
    stored = json_over(row.stored, row.entry, new) if row.stored and row.entry else msgspec.json.encode(new)
    return Row(row.name, row.is_saved, stored, new)


def _write_of(pairs: Sequence[tuple[Row, Row]]) -> Write:
    changes: dict[str, bytes | None] = {}
    for old, new in pairs:
        changes[new.key] = new.stored
        before, after = (each.entry.look_at if each.entry else None for each in (old, new))
        if before != after:
            changes.update({time_key(at, new.name): value for at, value in ((before, None), (after, b"1")) if at})
    return Write(pairs[0][0].group, changes, {old.key: old.stored for old, _ in pairs})


async def declarers(ledger: Ledger) -> Declarers:
    return {digest: readable(int, until) or 0 for digest, until in (await ledger.items(DECLARERS)).items()}


async def forget_removed(ledger: Ledger, declared: Container[str] = ()) -> None:
    """Deletes the schedules that no worker has declared for a long time.

    `declared` names this worker's own, which must keep their missed ticks however long the workers were down.
    """
    rows = [Row(name, False).holding(stored) for name, stored in (await ledger.items(GROUP)).items()]
    if not rows:
        return
    known, now = await declarers(ledger), await ledger.now() * 1000
    in_use: set[str] = set()
    for row in rows:
        if (entry := row.entry) is not None:
            keep = max(_KEEP_UNDECLARED, (entry.definition.max_lateness or 0) * 1000)
            if row.name in declared or entry.held_until(known) + keep >= now:
                in_use.update(entry.declared_by)
            else:
                await swap(ledger, [(row, None)])
    if unused := {digest: b"%d" % until for digest, until in known.items() if until < now and digest not in in_use}:
        await ledger.write([Write(DECLARERS, {digest: None}, {digest: was}) for digest, was in unused.items()])
