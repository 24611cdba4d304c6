"""Counts and durations in a form that adds up across workers and over time."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from typing import TypeAlias

import msgspec

#: Stands for every task name that the worker did not know, since anyone can invent those.
UNKNOWN = "(unknown)"
#: Stands for the queues and tasks past a limit on their number.
OTHER = "(other)"

_STEPS = (1, 1.2, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8.5)
#: Upper bounds in seconds, at most a quarter apart, from 10 µs to ten days. Stored histograms index into
#: these, so a change is a new format version.
BOUNDS = (*(float(f"{step}e{power}") for power in range(-5, 6) for step in _STEPS), math.inf)


class Histogram(msgspec.Struct, array_like=True, gc=False):
    #: By index into BOUNDS. Empty bins are left out.
    bins: dict[int, int] = {}
    total: float = 0.0
    least: float = math.inf
    most: float = 0.0

    @classmethod
    def of(cls, durations: list[float]) -> Histogram:
        """Sorts the list, so that Python takes one step for each bin and none for each duration."""
        if not durations:
            return cls()
        durations.sort()
        # Clocks differ between machines, and can step back.
        negative = bisect_left(durations, 0.0)
        durations[:negative] = [0.0] * negative
        bins, start = {}, 0
        while start < len(durations):
            index = bisect_left(BOUNDS, durations[start])
            end = bisect_right(durations, BOUNDS[index], start)
            bins[index], start = end - start, end
        return cls(bins, sum(durations), durations[0], durations[-1])

    @property
    def count(self) -> int:
        return sum(self.bins.values())

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.bins else None

    def add(self, other: Histogram) -> None:
        bins = self.bins
        for index, count in other.bins.items():
            bins[index] = bins.get(index, 0) + count
        self.total += other.total
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)

    def quantile(self, share: float) -> float | None:
        rank = share * self.count
        for index, count in sorted(self.bins.items()):
            if rank <= count:
                low, high = max(BOUNDS[index - 1] if index else 0.0, self.least), min(BOUNDS[index], self.most)
                return low + (high - low) * rank / count
            rank -= count
        return None

    def count_up_to(self, bound: float) -> int:
        """Exact for a bound in BOUNDS."""
        return sum(count for index, count in self.bins.items() if BOUNDS[index] <= bound)


class Tally(msgspec.Struct, array_like=True, gc=False):
    success: int = 0
    failure: int = 0
    retry: int = 0
    revoked: int = 0
    run: Histogram = msgspec.field(default_factory=Histogram)
    wait: Histogram = msgspec.field(default_factory=Histogram)

    def add(self, other: Tally) -> None:
        self.success += other.success
        self.failure += other.failure
        self.retry += other.retry
        self.revoked += other.revoked
        self.run.add(other.run)
        self.wait.add(other.wait)


#: By (queue, task).
Tallies: TypeAlias = dict[tuple[str, str], Tally]


def add_all(tallies: Tallies, more: Mapping[tuple[str, str], Tally]) -> None:
    """`tallies` shares nothing with `more` afterwards."""
    for key, tally in more.items():
        if key not in tallies:
            tallies[key] = Tally()
        tallies[key].add(tally)
