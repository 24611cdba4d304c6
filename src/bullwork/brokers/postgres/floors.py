"""Lets claims skip the dead index entries at the head of a queue.

Each claimed job leaves one there until a vacuum, and none can go while any session keeps an old snapshot. Once reading
past them is slow, a claim starts from *floors*: the positions up to which earlier claims found nothing left. A job that
a long transaction commits later can lie below them, so claims from the head go on in between.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence

import msgspec

from bullwork.brokers.slicing import grouped

_SLOW = 0.0003
# Claims from the head take this share of the time, but are never further apart than this.
_SHARE, _LONGEST_GAP = 0.05, 0.6
# A transaction that has taken a position is given this long to commit, before a floor passes that position.
_COMMIT_TIME = 0.25
_MOST_FLOORS = 16


class Claim(msgspec.Struct):
    """What a claim reports beside its deliveries."""

    #: The queue, rank and position of the last job that it took. None if it took all that there were.
    stopped_at: tuple[int, int, float] | None
    paused: list[int]
    #: By the group's stored name.
    rules: dict[str, str]
    #: Of the lines that its deliveries were let out of, those that hold more jobs.
    holding: set[str]
    #: No delayed job that is due by this time is left.
    promoted_to: float
    #: The seconds that it spent finding jobs.
    looked_for: float
    last_position: int


class Start(msgspec.Struct):
    """Where one claim starts."""

    #: As `_pick` takes them, for each queue that had jobs lately.
    floors: dict[int, list[tuple[int, float, float]]]
    due_from: float
    is_from_head: bool
    #: Every job with a position up to this one has been committed, other than in a long transaction.
    settled_position: int
    generation: int


class Floors:
    def __init__(self, queues: Sequence[int]) -> None:
        self._order = {queue: index for index, queue in enumerate(queues)}
        #: For each queue and rank that had jobs lately: the floor of those at its front, and of those at its back.
        self._floors: dict[tuple[int, int], list[float]] = {}
        self._due_from = 0.0
        self._positions: deque[tuple[float, int]] = deque()
        self._settled_position = 0
        self._head_at = self._head_cost = 0.0
        self._generation = 0

    def look_from_head(self) -> None:
        self._head_at = 0.0

    def start(self) -> Start:
        now = time.monotonic()
        while self._positions and self._positions[0][0] < now - _COMMIT_TIME:
            self._settled_position = self._positions.popleft()[1]
        if now >= self._head_at:
            if self._head_at:
                self._head_at = now + _LONGEST_GAP  # One at a time.
            return Start({queue: [] for queue, _ in self._floors}, 0.0, True, self._settled_position, self._generation)
        floors = grouped((queue, (rank, front, back)) for (queue, rank), (front, back) in sorted(self._floors.items()))
        return Start(floors, self._due_from, False, self._settled_position, self._generation)

    def note(self, start: Start, claim: Claim, taken: Iterable[tuple[int, int]]) -> None:
        """`taken` has the queues and ranks of the deliveries."""
        now = time.monotonic()
        self._positions.append((now, claim.last_position))
        if start.is_from_head:
            # One slow claim may only have met a busy machine.
            cost, self._head_cost = min(claim.looked_for, self._head_cost), claim.looked_for
            self._head_at = now + min(cost / _SHARE, _LONGEST_GAP) if cost > _SLOW else 0.0
            self._generation += 1
        elif start.generation != self._generation:
            return  # A claim from the head may since have found jobs below the floors that this one had.
        self._due_from = claim.promoted_to - _COMMIT_TIME
        for place in taken:
            self._floors[place] = self._floors.pop(place, [0.0, 0.0])
        for place in list(self._floors)[:-_MOST_FLOORS]:
            del self._floors[place]
        last_queue, last_rank, position = claim.stopped_at or (None, 0, 0.0)
        reached = (len(self._order) if last_queue is None else self._order[last_queue], last_rank)
        for (queue, rank), floor in self._floors.items():
            if queue in claim.paused or (self._order[queue], rank) > reached:
                continue
            if (self._order[queue], rank) < reached:
                floor[:] = start.settled_position, start.settled_position
            elif position > 0:
                floor[:] = start.settled_position, min(position, start.settled_position)
            elif start.is_from_head:
                floor[0] = 0.0
