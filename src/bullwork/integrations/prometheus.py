"""Prometheus metrics.

`AppCollector` reads the store and reports on all workers. `WorkerCollector` and `SupervisorCollector` report on their
own processes, under other metric names, so that scraping both kinds counts no job twice.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from bullwork.brokers.contracts import Backend, QueueStatus
from bullwork.brokers.slicing import grouped
from bullwork.errors import BullworkError
from bullwork.model.message import State
from bullwork.stats.recorder import read_snapshot, snapshot
from bullwork.stats.store import read_totals
from bullwork.stats.tally import Histogram, Tallies, add_all
from bullwork.support.bridge import run_blocking

if TYPE_CHECKING:
    from bullwork.app import App
    from bullwork.worker.worker import Worker

__all__ = ["CONTENT_TYPE", "AppCollector", "SupervisorCollector", "WorkerCollector", "render"]

log = logging.getLogger("bullwork.prometheus")

#: The content type of what `render` returns.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Each is one of the tallies' own bounds, so the counts are exact.
_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 600, 3000, math.inf)
_OUTCOMES = ("success", "failure", "retry", "revoked")


def render(collector: Collector) -> bytes:
    """The body of a /metrics response. It reads the store, so keep it off an event loop."""
    registry = CollectorRegistry()
    registry.register(collector)
    return generate_latest(registry)


class AppCollector(Collector):
    """Every queue, and the work of every worker, as the store has them."""

    def __init__(self, app: App, *, queues: Iterable[str] = ()) -> None:
        """`queues` adds to those that bullwork has used or found, such as a new one that only Node has."""
        self._app = app
        self.queues = tuple(queues)

    def describe(self) -> Iterable[Metric]:
        # Without this, registering would read the store.
        return [*_queue_metrics(None), *_job_metrics("bullwork", {})]

    def collect(self) -> Iterable[Metric]:
        try:
            statuses, tallies = run_blocking(self._read(self._app.backend))
        except BullworkError as error:
            log.warning("Could not read the metrics: %s", error)
            return self.describe()
        return [*_queue_metrics(statuses), *_job_metrics("bullwork", tallies)]

    async def _read(self, backend: Backend) -> tuple[list[QueueStatus], Tallies]:
        names = sorted({*await backend.broker.queues(), *self.queues})
        statuses = await backend.broker.statuses(names)
        return statuses, await read_totals(backend.ledger) if backend.ledger else {}


class WorkerCollector(Collector):
    """The work of workers in this process, and the state of their queues."""

    def __init__(self, worker: Worker, *more: Worker) -> None:
        self._workers = (worker, *more)

    def describe(self) -> Iterable[Metric]:
        return [*_queue_metrics(None), *_job_metrics("bullwork_worker", {})]

    def collect(self) -> Iterable[Metric]:
        tallies: Tallies = {}
        for worker in self._workers:
            add_all(tallies, read_snapshot(snapshot(worker)))
        queues = {queue: worker.app.backend for worker in self._workers for queue in worker.settings.queues}
        return [*_queue_metrics(_statuses(queues.items())), *_job_metrics("bullwork_worker", tallies)]


class SupervisorCollector(Collector):
    """The work of worker processes that come and go, from the snapshots they send. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._living: dict[Hashable, bytes] = {}
        self._retired: Tallies = {}
        self._queues: list[tuple[str, Backend]] = []

    def watch(self, backend: Backend, queues: Sequence[str]) -> None:
        """Also report the state of these queues, in place of any watched before."""
        self._queues = [(queue, backend) for queue in queues]

    def update(self, child: Hashable, snapshot: bytes) -> None:
        with self._lock:
            self._living[child] = snapshot

    def retire(self, child: Hashable) -> None:
        """Notes that the child has exited. What it did stays in the counters."""
        with self._lock:
            if (last := self._living.pop(child, None)) is not None:
                add_all(self._retired, read_snapshot(last))

    def describe(self) -> Iterable[Metric]:
        return [*_queue_metrics(None), *_job_metrics("bullwork_worker", {})]

    def collect(self) -> Iterable[Metric]:
        tallies: Tallies = {}
        with self._lock:
            for each in (self._retired, *map(read_snapshot, self._living.values())):
                add_all(tallies, each)
        statuses = _statuses(self._queues) if self._queues else None
        return [*_queue_metrics(statuses), *_job_metrics("bullwork_worker", tallies)]


def _statuses(queues: Iterable[tuple[str, Backend]]) -> list[QueueStatus] | None:
    try:
        by_broker = grouped((backend.broker, queue) for queue, backend in queues)
        return [status for broker, names in by_broker.items() for status in run_blocking(broker.statuses(names))]
    except BullworkError as error:
        log.warning("Could not read the queues' metrics: %s", error)
        return None


def _queue_metrics(statuses: Sequence[QueueStatus] | None) -> list[Metric]:
    """None means that the broker did not answer. Its gauges are then left out, since a zero would mislead."""
    up = GaugeMetricFamily("bullwork_broker_up", "1 if the broker answered this scrape.", int(statuses is not None))
    jobs = GaugeMetricFamily("bullwork_queue_jobs", "Stored jobs, by state.", labels=["queue", "state"])
    age, dead, paused = (
        GaugeMetricFamily(f"bullwork_queue_{name}", text, labels=["queue"])
        for name, text in (
            ("oldest_job_age_seconds", "How long the longest-waiting ready job has been ready."),
            ("dead_letters", "Dead letters whose home is this queue."),
            ("paused", "1 if the queue is paused."),
        )
    )
    for status in statuses or ():
        for state, count in status.counts.items():
            jobs.add_metric([status.name, str(state)], count)
        if status.waiting_since is not None:
            age.add_metric([status.name], max(time.time() - status.waiting_since, 0))
        elif not status.counts.get(State.PENDING):
            age.add_metric([status.name], 0)
        dead.add_metric([status.name], status.dead_letters)
        paused.add_metric([status.name], int(status.paused))
    return [up, jobs, age, dead, paused]


def _job_metrics(prefix: str, tallies: Tallies) -> Iterator[Metric]:
    labels = ["queue", "task"]
    outcomes = CounterMetricFamily(f"{prefix}_jobs", "Stored outcomes.", labels=[*labels, "outcome"])
    run = HistogramMetricFamily(f"{prefix}_job_run_seconds", "How long handlers ran.", labels=labels)
    wait = HistogramMetricFamily(f"{prefix}_job_wait_seconds", "From due until started.", labels=labels)
    for key, tally in sorted(tallies.items()):
        for outcome in _OUTCOMES:
            outcomes.add_metric([*key, outcome], getattr(tally, outcome))
        run.add_metric(key, _buckets(tally.run), tally.run.total)
        wait.add_metric(key, _buckets(tally.wait), tally.wait.total)
    yield from (outcomes, run, wait)


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    return [(floatToGoString(bound), histogram.count_up_to(bound)) for bound in _BUCKETS]  # type: ignore[no-untyped-call]
