"""The stored state of one limit, and its rules. No I/O.

A gate is one task, or one value of its `limit_key`. Its ledger group holds:
  gate                the `Gate` below, which every change must compare and set
  t:<line>:<ticket>   the id of the job with that ticket
  j:<line>:<id>       that job's ticket
A job that cannot start takes a ticket and waits in the broker. Tickets are served strictly in order. Each
queue and priority has its own line, so a paused queue or a plain backlog holds up no other.
"""

from __future__ import annotations

import math

import msgspec

from bullwork.brokers.contracts import Write
from bullwork.model.options import TaskOptions

# Starts are counted in this many steps of the period. Each counts as made at the step's latest start, which
# can only make the limit stricter, by one step at most.
_STEPS = 100
# A gate with permits and no line is kept this long, in case their holders died and nobody comes again.
_KEEP_WITH_PERMITS = 30 * 86_400


class Line(msgspec.Struct, array_like=True):
    queue: str
    #: The tickets in line are those from `head` up to, but not including, `tail`.
    head: int = 0
    tail: int = 0


class Gate(msgspec.Struct, omit_defaults=True):
    #: (time, count) of the starts within the rate's period, oldest first.
    starts: list[tuple[float, int]] = []
    #: Running jobs by holder. Each worker writes its own count whole, so a repeated write is harmless.
    permits: dict[str, int] = {}
    lines: dict[str, Line] = {}

    def room(self, limits: TaskOptions, now: float) -> int:
        """How many jobs may start now."""
        room = math.inf
        if rate := limits.rate_limit:
            self.starts = [start for start in self.starts if start[0] + rate.period > now]
            room = rate.starts - sum(count for _, count in self.starts)
        if limits.max_concurrency:
            room = min(room, limits.max_concurrency - sum(self.permits.values()))
        return max(int(room), 0)

    def count_starts(self, limits: TaskOptions, count: int, now: float) -> None:
        if count and (rate := limits.rate_limit):
            step = rate.period / _STEPS
            if self.starts and self.starts[-1][0] // step == now // step:
                count += self.starts.pop()[1]
            self.starts.append((now, count))

    def set_permits(self, holder: str, count: int) -> None:
        self.permits[holder] = count
        if not count:
            del self.permits[holder]

    def rate_reopens_in(self, limits: TaskOptions, now: float) -> float:
        """0 unless it is the rate that is used up. Call `room` first."""
        rate = limits.rate_limit
        if rate is None or sum(count for _, count in self.starts) < rate.starts:
            return 0
        return self.starts[0][0] + rate.period - now

    def expected_wait(self, limits: TaskOptions, ahead: int, waited: float, now: float) -> float:
        """The ETA for a job in line. It is a safety net, set late on purpose: the job is woken at its turn."""
        wait = 0.0
        if rate := limits.rate_limit:
            wait = self.rate_reopens_in(limits, now) + (ahead + 1) / rate.starts * rate.period * 1.05 + 1
        if limits.max_concurrency:
            # Nobody knows how long the jobs ahead will take, so each return doubles the wait.
            wait = max(wait, 60 + ahead / limits.max_concurrency, waited)
        return wait

    def ttl(self, limits: TaskOptions) -> float:
        period = limits.rate_limit.period if limits.rate_limit else 0
        return math.inf if self.lines else period + (_KEEP_WITH_PERMITS if self.permits else 1)


def holder_group(holder: str) -> str:
    return f"holder-1:{holder}"


def vouch(holder: str, lease: float) -> Write:
    """A holder's permits count for as long as this is renewed, and a second more for late renewals."""
    return Write(holder_group(holder), {"alive": b"1" if lease else None}, ttl=lease + 1)
