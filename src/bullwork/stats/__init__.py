"""What all the workers did over the last hour or day, read from the store. Durations are in seconds."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.stats import store
from bullwork.stats.tally import Histogram, Tally
from bullwork.support import checks
from bullwork.support.bridge import run_blocking

__all__ = ["Durations", "Point", "Series", "TaskStats", "Window", "aseries", "atasks", "series", "tasks"]

Window: TypeAlias = Literal["hour", "day"]


class Durations(msgspec.Struct, frozen=True):
    """The mean and the maximum are exact. A percentile is within a quarter of the true value."""

    mean: float
    p50: float
    p95: float
    p99: float
    max: float


class Point(msgspec.Struct, frozen=True):
    """The outcomes in one step of a series."""

    #: Seconds since the epoch.
    start: float
    #: How long the point covers: the step, or less for the last point, which is still filling.
    seconds: float
    success: int
    failure: int
    retry: int
    revoked: int
    #: Jobs that succeeded or failed for good, per second.
    throughput: float
    #: From when a job was due until its handler started. None if no handler ran.
    wait: Durations | None


class Series(msgspec.Struct, frozen=True):
    """Outcomes over time, oldest first."""

    step: int
    #: Oldest first, with no gaps.
    points: list[Point]


class TaskStats(msgspec.Struct, frozen=True):
    """One task's outcomes and durations."""

    task: str
    queues: list[str]
    #: Attempts that ended in success, failure or a retry.
    runs: int
    success: int
    failure: int
    retry: int
    revoked: int
    #: The share of runs that ended in failure or a retry, from 0 to 1.
    failure_rate: float
    run: Durations | None
    wait: Durations | None


def series(app: Runtime, window: Window = "hour", *, queue: str | None = None) -> Series:
    """Outcomes and waiting time of one queue or of all: by the minute for an hour, by the quarter for a day."""
    return run_blocking(aseries(app, window, queue=queue))


async def aseries(app: Runtime, window: Window = "hour", *, queue: str | None = None) -> Series:
    ring = store.QUEUE_RINGS[_window(window)]
    row = store.ALL_QUEUES if queue is None else checks.queue_name(queue)
    now, buckets = await store.read_ring(app.backend.need_ledger("Reading statistics"), ring)
    points = []
    for bucket in buckets:
        tally = store.read_tally(bucket.rows.get(row))
        start = float(bucket.number * ring.step)
        seconds = min(max(now - start, 1.0), float(ring.step))
        throughput = (tally.success + tally.failure) / seconds
        points.append(Point(start, seconds, *_counts(tally), throughput, _durations(tally.wait)))
    return Series(ring.step, points)


def tasks(app: Runtime, window: Window = "hour", *, queue: str | None = None) -> list[TaskStats]:
    """Each task's runs, failure rate and durations, busiest first."""
    return run_blocking(atasks(app, window, queue=queue))


async def atasks(app: Runtime, window: Window = "hour", *, queue: str | None = None) -> list[TaskStats]:
    ring = store.TASK_RINGS[_window(window)]
    wanted = None if queue is None else checks.queue_name(queue)
    _, buckets = await store.read_ring(app.backend.need_ledger("Reading statistics"), ring)
    tallies: defaultdict[str, Tally] = defaultdict(Tally)
    queues: defaultdict[str, set[str]] = defaultdict(set)
    for rows in (_sum_of_past(msgspec.msgpack.encode(buckets[:-1])), _sum(buckets[-1:])):
        for row, tally in rows.items():
            home, task = store.queue_and_task(row)
            if wanted is None or home == wanted:
                tallies[task].add(tally)
                queues[task].add(home)
    found = [_task_stats(task, sorted(queues[task]), tally) for task, tally in tallies.items()]
    return sorted(found, key=lambda each: (-each.runs, each.task))


def tasks_since(window: Window, now: float) -> float:
    """When the period starts that `tasks` covers. Its steps are coarser than those of a series."""
    ring = store.TASK_RINGS[_window(window)]
    return (now // ring.step - ring.size + 1) * ring.step


@functools.lru_cache(maxsize=4)
def _sum_of_past(buckets: bytes) -> Mapping[str, Tally]:
    """A dashboard asks every few seconds, and in between only the last bucket changes."""
    return _sum(msgspec.msgpack.decode(buckets, type=list[store.Bucket]))


def _sum(buckets: list[store.Bucket]) -> Mapping[str, Tally]:
    tallies: defaultdict[str, Tally] = defaultdict(Tally)
    for bucket in buckets:
        for row, stored in bucket.rows.items():
            tallies[row].add(store.read_tally(stored))
    return tallies


def _task_stats(task: str, queues: list[str], tally: Tally) -> TaskStats:
    runs = tally.success + tally.failure + tally.retry
    failure_rate = (tally.failure + tally.retry) / (runs or 1)
    return TaskStats(task, queues, runs, *_counts(tally), failure_rate, _durations(tally.run), _durations(tally.wait))


def _counts(tally: Tally) -> tuple[int, int, int, int]:
    return tally.success, tally.failure, tally.retry, tally.revoked


def _durations(histogram: Histogram) -> Durations | None:
    if (mean := histogram.mean) is None:
        return None
    p50, p95, p99 = (histogram.quantile(share) or 0.0 for share in (0.5, 0.95, 0.99))
    return Durations(mean, p50, p95, p99, histogram.most)


def _window(window: object) -> str:
    name = str(window).strip().lower()
    if name not in store.QUEUE_RINGS:
        raise InvalidOption(f"window must be 'hour' or 'day', not {window!r}.")
    return name
