"""Lets claims skip the dead index entries at the head of a queue.

Each claimed job leaves such an entry until a vacuum, and none can be removed while any session keeps an old snapshot.
Once reading past them is slow, a claim starts from *floors*. Those are the positions up to which earlier claims found
nothing left.

A floor can pass a job that an open transaction has enqueued or locked. So a few times a second, the floors are
*rewound* to where they were before the oldest of the transactions that have ended since. The next claim then reads only
what was claimed during that transaction, and not the whole head.
"""

from __future__ import annotations

import bisect
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from operator import itemgetter

import msgspec

from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql.ranks import NO_PRIORITY

#: A claim that spends more seconds than this on finding jobs is slow.
SLOW = 0.0003
#: A way of reading that was found slow is tried again for at most this share of the time.
PROBE_SHARE = 0.02
_REWIND_EVERY = 0.3
# A transaction that has taken a position has this long to commit before a floor passes that position. So the jobs of
# short transactions keep their order.
_COMMIT_TIME = 0.25
_MOST_FLOORS = 32
#: A poll or a recovery that reads more index entries than this has met those that an old snapshot keeps.
MANY_ENTRIES = 100_000

#: For a queue and a rank: the floor of the jobs at its front, and of those at its back.
_ByRank = dict[tuple[int, int], tuple[float, float]]
_NO_FLOOR = (0.0, 0.0)
#: Where a pending job is: its queue's place in the worker's order, its rank and its position.
Place = tuple[int, int, float]


class Claim(msgspec.Struct):
    """What a claim reports beside its deliveries."""

    #: The place, in the worker's order, of the queue that it stopped in. None if it took all the jobs that there were.
    stopped_in: int | None
    paused: list[int]
    #: The rule of each group of lines, by the group's stored name.
    rules: dict[str, str]
    #: The lines that its deliveries came out of, if they still hold other jobs.
    holding: set[str]
    #: No delayed job that is due by this time is left.
    promoted_to: float
    #: The seconds that it spent finding jobs.
    looked_for: float
    #: The seconds that it took to narrow its list of queues, if it did.
    narrowed_in: float | None
    #: Every position that had been given out by the end of the claim is lower than this.
    last_position: int
    #: The ids of the server's open transactions, with commas between them.
    open_transactions: str


class Start(msgspec.Struct):
    """Where one claim starts."""

    #: The floors of each queue that had jobs lately, in the form that the SQL function `_pick` takes.
    floors: dict[int, list[tuple[int, float, float]]]
    due_from: float
    #: The claim uses no floors.
    is_from_head: bool
    #: Every job with a position up to this one has been committed, other than in a long transaction.
    settled_position: int
    #: The number of rewinds so far. A claim must not advance floors that were rewound while it ran.
    rewinds: int


class Floors:
    def __init__(self, queues: Sequence[int]) -> None:
        self._order = {queue: index for index, queue in enumerate(queues)}
        #: The queues and ranks are in the order in which they last had jobs.
        self._floors: _ByRank = {}
        #: The floor of the delayed jobs, which is a time.
        self._due_from = 0.0
        #: The time of each rewind, and both kinds of floor as they were just before it.
        self._earlier: deque[tuple[float, _ByRank, float]] = deque(maxlen=1000)
        #: When each recent claim ended, and its `last_position`.
        self._positions: deque[tuple[float, int]] = deque()
        self._settled_position = 0
        #: When each open transaction was first seen, by its id.
        self._first_seen: dict[str, float] = {}
        #: When to next read from the head, and the seconds that it took the last time.
        self._head_at = self._head_cost = 0.0
        #: When to next rewind, and to which time.
        self._rewind_at = self._rewind_to = 0.0
        self._rewinds = 0

    def look_from_head(self) -> None:
        self._head_at = 0.0

    def cover_every_queue(self) -> None:
        """Gives each queue a floor now. It would otherwise get one only once this worker has claimed a job from it."""
        for queue in list(self._order)[:_MOST_FLOORS]:
            self._floors.setdefault((queue, NO_PRIORITY), _NO_FLOOR)

    def start(self) -> Start:
        now = time.monotonic()
        while self._positions and self._positions[0][0] < now - _COMMIT_TIME:
            self._settled_position = self._positions.popleft()[1]
        if is_from_head := now >= self._head_at:
            self._rewind(-math.inf, now)
        elif now >= self._rewind_at:
            self._rewind(self._rewind_to - _COMMIT_TIME, now)
        floors = grouped((queue, (rank, *floor)) for (queue, rank), floor in sorted(self._floors.items()))
        if is_from_head:
            floors = {queue: [] for queue in floors}
        return Start(floors, self._due_from, is_from_head, self._settled_position, self._rewinds)

    def record(self, start: Start, claim: Claim, taken: Iterable[tuple[int, int]], last: Place | None) -> None:
        """Learns from a claim. `taken` has the queues and ranks of its deliveries, and `last` is where the last one
        was.
        """
        now = time.monotonic()
        self._positions.append((now, claim.last_position))
        # What stays in `before` are the transactions that have ended since the previous claim.
        before = self._first_seen
        self._first_seen = {id: before.pop(id, now) for id in claim.open_transactions.split(",")}
        before.pop("", None)
        self._rewind_to = min([self._rewind_to, *before.values()])
        if start.is_from_head:
            # One slow claim may only have met a busy machine.
            cost, self._head_cost = min(claim.looked_for, self._head_cost), claim.looked_for
            self._head_at = now + cost / PROBE_SHARE if cost > SLOW else 0.0
        for place in taken:
            self._floors[place] = self._floors.pop(place, _NO_FLOOR)
        for place in list(self._floors)[:-_MOST_FLOORS]:
            del self._floors[place]
        if start.rewinds == self._rewinds:
            self._rewind_at = min(self._rewind_at, now + _REWIND_EVERY)
            self._advance(claim, last, start.settled_position)

    def _advance(self, claim: Claim, last: Place | None, settled: int) -> None:
        """Raises the floors of the ranks that the claim emptied, and of the rank that it stopped in."""
        self._due_from = claim.promoted_to - _COMMIT_TIME
        if last is None or last[0] != claim.stopped_in:
            last = (len(self._order) if claim.stopped_in is None else claim.stopped_in, 0, 0.0)
        reached, position = last[:2], last[2]
        for queue, rank in self._floors:
            if queue in claim.paused:
                continue
            if (self._order[queue], rank) < reached:
                self._floors[queue, rank] = (settled, settled)
            elif (self._order[queue], rank) == reached and position > 0:
                self._floors[queue, rank] = (settled, min(position, settled))

    def _rewind(self, to: float, now: float) -> None:
        index = bisect.bisect(self._earlier, to, key=itemgetter(0))
        _, floors, due_from = self._earlier[index - 1] if index else (0.0, {}, 0.0)
        self._earlier.append((now, self._floors, self._due_from))
        self._floors = {
            place: (min(front, floors[place][0]), min(back, floors[place][1])) if place in floors else _NO_FLOOR
            for place, (front, back) in self._floors.items()
        }
        self._due_from = min(self._due_from, due_from)
        # The next rewind is scheduled only once a claim from these floors has ended, however long that takes.
        self._rewind_at, self._rewind_to, self._rewinds = math.inf, now, self._rewinds + 1
