"""Lines of held jobs, kept beside their queue's entries so that both change in one step.

  q:<line>:<place>  the id of the job at that place
  b:<line>          the next free place, which those who add jobs compare and set
  f:<line>          the `_Front`, which those who take jobs out or add credit compare and set
  w:<line>          the `_Timer`. The latest deadline wins, so setting one compares nothing.

A busy line has all three kinds of writer at once, and they do not conflict. Only a change that finds or leaves a line
empty depends on both of its ends.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from bullwork.brokers.split.line_index import TICK, Additions, name_of
from bullwork.brokers.split.transaction import Transaction, encode
from bullwork.model.message import Line
from bullwork.support.stored import readable


class _Front(msgspec.Struct, array_like=True):
    #: No job has an earlier place.
    first: int = 0
    #: How many of the places that were given out are free again.
    vacated: int = 0
    credit: int = 0


class _Timer(msgspec.Struct, array_like=True):
    deadline: float = 0.0
    spacing: float = 0.0
    #: The tick under which the index lists the line. A later deadline keeps it, so a busy line is seldom relisted.
    tick: int = 0


_read_front = msgspec.json.Decoder(_Front).decode
_read_timer = msgspec.json.Decoder(_Timer).decode


def keys_of(lines: Iterable[Line | None]) -> list[str]:
    """Returns the keys that must have been read before a `StoredLine` is made."""
    return [f"{part}:{name}" for name in map(name_of, filter(None, set(lines))) for part in "bfw"]


def place_key(line: Line, place: int) -> str:
    return f"q:{name_of(line)}:{place}"


class StoredLine:
    """One line, as a transaction has read and changed it."""

    def __init__(self, transaction: Transaction, line: Line) -> None:
        self._transaction = transaction
        self._line = line
        self._keys = keys_of([line])
        back, front, timer = [transaction.read[key] for key in self._keys]
        self._stored_back = self._back = readable(int, back) or 0
        self._stored_front = readable(_read_front, front) or _Front()
        self._stored_timer = readable(_read_timer, timer) or _Timer()
        self._front, self._timer = replace(self._stored_front), replace(self._stored_timer)
        self._was_empty = not self.size
        self._must_list = False
        self._rule: str | None = None

    @property
    def size(self) -> int:
        return max(self._back - self._front.vacated, 0)

    @property
    def deadline(self) -> float:
        return self._timer.deadline

    @property
    def has_lapsed(self) -> bool:
        """Whether the line is empty and past its deadline, and so may be deleted."""
        return not self.size and self._timer.deadline <= self._transaction.now

    @property
    def due_count(self) -> int:
        """How many jobs it would let out now."""
        return min(self._front.credit or int(self._timer.deadline <= self._transaction.now), self.size)

    def eta(self, place: int) -> float | None:
        """When the job at this place is expected to start. Every vacated place is assumed to be ahead of it, since jobs
        usually leave from the front."""
        timer, ahead = self._timer, max(place - self._front.vacated, 0)
        return max(timer.deadline, self._transaction.now) + ahead * timer.spacing if timer.spacing else None

    def first_places(self, count: int, most_gaps: int) -> range:
        """The places of the first `count` jobs, unless there are more gaps among them than that."""
        first = self._front.first
        return range(first, min(first + count + min(self._front.vacated - first, most_gaps), self._back))

    def add(self, id: str, old_place: int | None = None) -> int:
        """Returns the job's place. The key of `old_place` must have been read."""
        self.give_credit(0)
        # The line may have been deleted and begun again since the job left it.
        if old_place is None or old_place >= self._back or self._transaction.value(place_key(self._line, old_place)):
            place, self._back = self._back, self._back + 1
        else:
            place = old_place
            self._front.first, self._front.vacated = min(self._front.first, place), self._front.vacated - 1
        self._transaction.changes[place_key(self._line, place)] = id.encode()
        return place

    def vacate(self, place: int) -> None:
        self._transaction.changes[place_key(self._line, place)] = None
        self._front.vacated += 1
        self.pass_over(place)

    def pass_over(self, free_place: int) -> None:
        if free_place == self._front.first:
            self._front.first += 1
            self._front.vacated = max(self._front.vacated, self._front.first)

    def set_rule(self, rule: str, spacing: float) -> None:
        self._rule, self._timer.spacing = rule, spacing

    def set_deadline(self, delay: float) -> None:
        self._timer.deadline = self._transaction.now + delay

    def give_credit(self, count: int) -> None:
        # A line that has lapsed counts as deleted, and so does its credit.
        self._front.credit = count if self.has_lapsed else max(self._front.credit, count)

    def spend_credit(self) -> None:
        self._front.credit = max(self._front.credit - 1, 0)

    def list_again(self) -> None:
        """Lists the line anew, because its present index entry is about to be deleted. A lapsed line is deleted."""
        self._must_list = True

    def save(self, additions: Additions) -> None:
        transaction, front, (back_key, front_key, timer_key) = self._transaction, self._front, self._keys
        is_as_read = (self._back, front, self._timer) == (self._stored_back, self._stored_front, self._stored_timer)
        if is_as_read and not self._must_list:
            return
        if self._must_list and self.has_lapsed:
            for key in self._keys:
                transaction.value(key)
                transaction.changes[key] = None
            return
        if not (self.size or self._was_empty):
            # The line has just become empty. Another worker may be adding a job only because the line had others, and
            # then nobody might wake that job. Skipping a place makes that worker's change conflict and start again.
            front.first = front.vacated = self._back = self._back + 1
        for key, new, old in ((back_key, self._back, self._stored_back), (front_key, front, self._stored_front)):
            if new != old:
                transaction.changes[key] = encode(new)
            if new != old or self._was_empty:
                transaction.value(key)
        if self._was_empty:
            additions.member(self._line)
        if self._rule is not None:
            additions.rule(self._line.group, self._rule)
        self._save_timer(timer_key, additions)
        if self.size and front.credit and (self._was_empty or front != self._stored_front):
            additions.ready(self._line)

    def _save_timer(self, key: str, additions: Additions) -> None:
        transaction, timer, stored = self._transaction, self._timer, self._stored_timer
        if timer == stored and not (self._must_list or self._was_empty):
            return
        current = int(transaction.now / TICK)
        latest = math.ceil(timer.deadline / TICK) if timer.deadline > transaction.now else current
        if not current < timer.tick <= latest:
            timer.tick = latest
        additions.due(self._line, timer.tick, is_new=timer.tick != stored.tick or timer.tick <= current + 1)
        if timer != stored:
            if timer.deadline == stored.deadline:
                transaction.value(key)  # This must not undo a deadline that another writer has set.
            transaction.changes[key] = encode(timer)
