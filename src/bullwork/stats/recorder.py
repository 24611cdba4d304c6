"""Sums up outcomes and durations in memory, and adds them to the store's statistics every few seconds."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from msgspec import msgpack

from bullwork.brokers.contracts import Backend
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import State
from bullwork.stats.store import Deposit
from bullwork.stats.tally import UNKNOWN, Histogram, Tallies, Tally, add_all
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Observer
from bullwork.worker.run import Run
from bullwork.worker.worker import Worker

STORE_INTERVAL = 3.0
_MOST_SAMPLES = 4096
_TRIES = 8

# The totals are kept for each `Worker` and not for each of its runs, so that they never go down.
_totals: WeakKeyDictionary[Worker, Tallies] = WeakKeyDictionary()
_totals_lock = threading.Lock()


def snapshot(worker: Worker) -> bytes:
    """All that the worker has done, up to about a second ago. Safe from any thread."""
    with _totals_lock:
        return msgpack.encode(_totals.get(worker, {}))


def read_snapshot(data: bytes) -> Tallies:
    tallies: Tallies = msgpack.decode(data, type=Tallies)
    return tallies


class _Samples:
    __slots__ = ("others", "runs", "success", "waits")

    def __init__(self) -> None:
        self.success = 0
        self.others: Counter[State] = Counter()
        self.runs: list[float] = []
        self.waits: list[float] = []

    def tally(self) -> Tally:
        failure, retry, revoked = (self.others[state] for state in (State.FAILURE, State.RETRY, State.REVOKED))
        return Tally(self.success, failure, retry, revoked, Histogram.of(self.runs), Histogram.of(self.waits))


class Stats(Observer):
    def __init__(self, worker: Worker, tasks: Mapping[str, TaskDefinition], backend: Backend) -> None:
        self._worker = worker
        self._tasks = tasks
        self._ledger = backend.ledger
        self._clock = backend.broker.clock
        self._samples: dict[tuple[str, str], _Samples] = {}
        self._sampled = 0
        self._unstored: Tallies = {}
        self._deposit: Deposit | None = None

    def settled(self, runs: Sequence[Run]) -> None:
        success, task, queue = State.SUCCESS, None, None
        # A run's times are on this machine's clock, and a message's on the store's.
        to_store_time = self._clock.estimate() - time.time()
        for run in runs:
            message = run.message
            state = run.outcome.state  # type: ignore[union-attr]
            if state is not success and state in (State.PENDING, State.SCHEDULED):
                continue
            if message.task != task or message.queue != queue:
                task, queue = message.task, message.queue
                samples = self._samples.get((queue, task)) or self._samples_for(queue, task)
            if state is success:
                samples.success += 1
            else:
                samples.others[state] += 1
            if started_at := run.started_at:
                samples.runs.append(run.finished_at - started_at)
                samples.waits.append(started_at + to_store_time - (message.eta or message.enqueued_at))
        self._sampled += len(runs)
        if self._sampled > _MOST_SAMPLES:
            self._sum_up()

    async def run(self) -> None:
        storing = RetryLoop("store statistics").repeat(self._store_in_a_while)
        await asyncio.gather(storing, RetryLoop("sum up statistics").repeat(self._refresh_totals, 1.0))

    async def close(self) -> None:
        await self._store()

    def _samples_for(self, queue: str, name: str) -> _Samples:
        task = self._tasks.get(name)
        key = (queue, task.name if task else UNKNOWN)
        return self._samples.get(key) or self._samples.setdefault(key, _Samples())

    def _sum_up(self) -> None:
        tallies = {key: samples.tally() for key, samples in self._samples.items()}
        self._samples, self._sampled = {}, 0
        with _totals_lock:
            add_all(_totals.setdefault(self._worker, {}), tallies)
        if self._ledger is not None:
            add_all(self._unstored, tallies)

    async def _refresh_totals(self) -> None:
        self._sum_up()

    async def _store_in_a_while(self) -> None:
        # Workers that started together would otherwise collide every time.
        await asyncio.sleep(STORE_INTERVAL * random.uniform(0.7, 1.0))
        await self._store()

    async def _store(self) -> None:
        self._sum_up()
        # An earlier deposit may have been stored already, so it must be retried unchanged before new tallies are sent.
        if await self._store_deposit() and self._unstored:
            self._deposit, self._unstored = Deposit(self._unstored), {}
            await self._store_deposit()

    async def _store_deposit(self) -> bool:
        for tries in range(_TRIES):
            if self._deposit is None or self._ledger is None or await self._deposit.try_to_store(self._ledger):
                self._deposit = None
                return True
            await asyncio.sleep(random.uniform(0, 0.004 * 2**tries))
        return False
