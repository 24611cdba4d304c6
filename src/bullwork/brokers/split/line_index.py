"""Finds the lines that need a claim's attention, on a ledger that has no order.

  lines-ready-1:<queue>              the lines that have both jobs and credit
  lines-due-1                        the queues that have lines
  lines-due-1[@<span>...]:<queue>    a tree of ever shorter spans of time, whose leaves list the lines to look at then
  lines-1:<queue>:<group>            the lines of one group
  line-rules-1:<queue>               `r:<group>` is the group's rule, and `w:<group>` changes with each hold

These indexes may list too much, but never too little. Each write stores a random value, and a key is deleted only if it
still has the value that was read before the work was done. So a line that was listed again meanwhile stays listed.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from bullwork.brokers.contracts import Ledger, Page, Write
from bullwork.brokers.slicing import grouped
from bullwork.brokers.split.transaction import encode
from bullwork.model.message import Line
from bullwork.support.stored import readable

#: In seconds. A line is never let out early, and at most this much late.
TICK = 0.01
QUEUES_WITH_LINES = "lines-due-1"
# The spans of each level, as powers of two of a tick: 44 minutes, 5 seconds and one tick.
_LEVELS = (18, 9, 0)
_MOST_LEAVES = 20

_read_line = msgspec.json.Decoder(Line).decode


#: For each group, the writes that unlist some of its lines, and the one that deletes its rule.
Removals = list[tuple[list[Write], Write]]


class IndexEntry(NamedTuple):
    """One entry of an index, which names a line."""

    group: str
    name: str
    value: bytes
    #: None for a line that is listed for its credit.
    due_at: float | None = None

    @property
    def line(self) -> Line | None:
        return readable(_read_line, self.name)

    def deletion(self) -> Write:
        return Write(self.group, {self.name: None}, {self.name: self.value})


def name_of(line: Line) -> str:
    return encode(line).decode()


def _ready(queue: str) -> str:
    return f"lines-ready-1:{queue}"


def _span(queue: str, path: Sequence[int]) -> str:
    return f"{QUEUES_WITH_LINES}{''.join([f'@{part}' for part in path])}:{queue}"


def _members(queue: str, group: str) -> str:
    return f"lines-1:{queue}:{group}"


def _rules(queue: str) -> str:
    return f"line-rules-1:{queue}"


class Hint(msgspec.Struct, array_like=True):
    """Tells a queue's consumers when to look at its lines."""

    queue: str
    has_credit: bool = False
    #: On the store's clock.
    due_at: float | None = None


class Additions:
    """What one change adds to the indexes."""

    def __init__(self, queue: str) -> None:
        self._queue = queue
        self.hint = Hint(queue)
        self._value = os.urandom(6).hex().encode()
        self._rules: set[tuple[str, str]] = set()
        self._groups = defaultdict[str, dict[str, bytes | None]](dict)

    def ready(self, line: Line) -> None:
        self.hint.has_credit = True
        self._groups[_ready(self._queue)][name_of(line)] = self._value

    def due(self, line: Line, tick: int, *, is_new: bool) -> None:
        if is_new:
            self.hint.due_at = min(self.hint.due_at or math.inf, tick * TICK)
        path = [tick >> level for level in _LEVELS]
        self._groups[QUEUES_WITH_LINES][self._queue] = self._value
        for depth, key in enumerate([*map(str, path), name_of(line)]):
            self._groups[_span(self._queue, path[:depth])][key] = self._value

    def member(self, line: Line) -> None:
        self._groups[_members(self._queue, line.group)][name_of(line)] = self._value

    def rule(self, group: str, rule: str) -> None:
        self._rules.add((group, rule))

    def writes(self) -> list[Write]:
        writes, rules = [Write(group, changes) for group, changes in self._groups.items()], _rules(self._queue)
        for group, rule in self._rules:
            # If the rule differs from the recorded one, "" is recorded. A write can only test for equality, so the
            # second write sets a flag if the rules are equal, and the third tests that flag.
            own = {f"r:{group}": rule.encode()}
            writes += [
                Write(rules, own, keep_existing=True),
                Write(rules, {"same": b"1"}, own),
                Write(rules, dict.fromkeys(own, b""), {"same": None}),
                Write(rules, {"same": None, f"w:{group}": self._value}),
            ]
        return writes


class LineIndex:
    """Reads and tidies the indexes of one queue."""

    def __init__(self, ledger: Ledger, queue: str) -> None:
        self._ledger = ledger
        self._queue = queue
        # Each search goes on where the last one stopped, so that no line is passed over for ever.
        self._cursor: str | None = None

    async def ready(self, limit: int) -> tuple[list[IndexEntry], bool]:
        """Some lines that have credit, and whether there may be others."""
        group, began_at = _ready(self._queue), self._cursor
        page = await self._some_of(group, began_at, limit)
        self._cursor = page.cursor
        found = [IndexEntry(group, name, value) for name, value in page.items]
        return found, began_at is not None or page.cursor is not None

    async def due(self, now: float, limit: int) -> tuple[list[IndexEntry], float]:
        """Returns the earliest lines that are due, and a time before which no other line is due."""
        found: list[IndexEntry] = []
        next_at, leaves = math.inf, 0

        async def search(path: tuple[int, ...]) -> bool:
            """True if the span is empty."""
            nonlocal next_at, leaves
            group = _span(self._queue, path)
            if len(path) == len(_LEVELS):
                page = await self._some_of(group, None, limit)
                found.extend([IndexEntry(group, name, value, path[-1] * TICK) for name, value in page.items])
                next_at, leaves = next_at if page.cursor is None else now, leaves + 1
                return not page.items
            parts, emptied = await self._ledger.items(group), []
            for part in sorted(map(int, parts)):
                begins = (part << _LEVELS[len(path)]) * TICK
                if begins > now or len(found) >= limit or leaves >= _MOST_LEAVES:
                    next_at = min(next_at, begins)
                    break
                if await search((*path, part)):
                    emptied.append(IndexEntry(group, str(part), parts[str(part)]).deletion())
            return (await self._ledger.write(emptied))[-1] == 0 if emptied else not parts

        [listed] = await self._ledger.get(QUEUES_WITH_LINES, self._queue)
        if listed is not None and await search(()):
            await self._ledger.write([IndexEntry(QUEUES_WITH_LINES, self._queue, listed).deletion()])
        return found, next_at

    async def members(self, group: str, cursor: str | None, limit: int) -> Page[Line]:
        page = await self._ledger.scan(_members(self._queue, group), cursor, limit)
        return Page([line for name, _ in page.items if (line := readable(_read_line, name))], page.cursor)

    async def rules(self) -> dict[str, str]:
        stored = await self._ledger.items(_rules(self._queue))
        return {key[2:]: rule.decode(errors="replace") for key, rule in stored.items() if key.startswith("r:")}

    async def rule_change(self, group: str, rule: str) -> list[Write]:
        """Returns no writes for a group without lines, since nobody would ever delete its rule."""
        [written] = await self._ledger.get(rules := _rules(self._queue), f"w:{group}")
        return [Write(rules, {f"r:{group}": rule.encode()}, {f"w:{group}": written})] if written else []

    async def removals(self, lines: Iterable[Line]) -> Removals:
        """Read this before the lines are deleted, and pass it to `remove` afterwards."""
        names = grouped((line.group, name_of(line)) for line in lines)
        removals = []
        for group, own in names.items():
            members, rules, mark = _members(self._queue, group), _rules(self._queue), f"w:{group}"
            values, [written] = (await self._ledger.read([(members, own), (rules, [mark])])).values
            unlist = [Write(members, {name: None}, {name: value}) for name, value in zip(own, values, strict=True)]
            removals.append((unlist, Write(rules, {f"r:{group}": None, mark: None}, {mark: written})))
        return removals

    async def remove(self, removals: Removals) -> None:
        """Unlists the lines. A group's rule is deleted together with its last line."""
        for members, rule in removals:
            if 0 in await self._ledger.write(members):
                await self._ledger.write([rule])

    async def _some_of(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        page = await self._ledger.scan(group, cursor, limit)
        while not page.items and page.cursor is not None:
            page = await self._ledger.scan(group, page.cursor, limit)
        return page
