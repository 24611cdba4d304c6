"""The sandbox's clock. It orders the waits of delayed jobs, and ends each as the clock is moved past it.

The store keeps real time. Each wait gets a due time on this clock when it is first seen, which is always before the
clock next moves. That time is based on the wait's whole length, so that the order of waits does not depend on how fast
the test runs.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.brokers.slicing import grouped, slices
from bullwork.client import history
from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.model import debounce
from bullwork.model.history import Call, Kind, waiting_for
from bullwork.model.message import Record, State

_DELAYED = (State.SCHEDULED, State.RETRY)
# Times pass through sums of floats.
_ROUNDING = 0.001


class _Wait(NamedTuple):
    queue: str
    id: str
    #: Tells the job's waits apart, also where a test has frozen the time.
    which: object


class Timeline:
    def __init__(self, app: Runtime) -> None:
        self._app = app
        #: The seconds by which drains have moved the clock.
        self.now = 0.0
        self._known: set[_Wait] = set()
        self._order = itertools.count()
        #: These are two heaps. The timeouts of `receive` have their own, since only a drain with `advance` fires them.
        self._delays: list[tuple[float, int, _Wait]] = []
        self._timeouts: list[tuple[float, int, _Wait]] = []
        self._noted: dict[tuple[str, str], float | None] = {}
        #: By queue and order key, in order: the jobs whose countdown cannot be seen yet, and when each was first met.
        self._blocked: dict[tuple[str, str], dict[str, float]] = {}
        #: By queue and id: when each debounced job was first met.
        self._first_calls: dict[tuple[str, str], float] = {}

    def note(self, jobs: Iterable[tuple[str, str]], delay: float | None = None) -> None:
        """Takes the queue and id of jobs that may have begun to wait, and `delay`, which a retry's record lacks."""
        self._noted.update(dict.fromkeys(jobs, delay))

    async def look_at(self, queues: Sequence[str]) -> None:
        """Finds the waits that `note` was not told of, by listing the delayed jobs."""
        jobs = self._app.backend.need_jobs("Draining")
        for queue, state in itertools.product(queues, _DELAYED):
            page = await jobs.page(queue, state, None, MAX_BATCH)
            await self._place(page.items)
            while page.cursor is not None:
                page = await jobs.page(queue, state, page.cursor, MAX_BATCH)
                await self._place(page.items)

    async def end_next(self, queues: Sequence[str], horizon: float | None) -> bool:
        """Moves the clock to the first wait of these queues, and ends that. False if none ends by the horizon."""
        jobs = self._app.backend.need_jobs("Draining")
        for queue, ids in grouped(self._noted).items():
            for some in slices(ids):
                await self._place([record for record in await jobs.get(queue, some) if record])
        self._noted.clear()
        for (queue, _), blocked in self._blocked.items():
            while blocked and not _is_blocked(first_job := (await jobs.get(queue, [id := next(iter(blocked))]))[0]):
                await self._place([first_job] if first_job else [], blocked.pop(id))
        heaps, elsewhere = [self._delays] if horizon is None else [self._delays, self._timeouts], []
        try:
            while heap := min(filter(None, heaps), key=lambda each: each[0], default=None):
                if horizon is not None and heap[0][0] > horizon + _ROUNDING:
                    break
                due, _, wait = first = heapq.heappop(heap)
                if wait.queue not in queues:
                    elsewhere.append((heap, first))
                elif await self._end(wait):
                    self.now = max(self.now, due)
                    return True
            return False
        finally:
            for heap, first in elsewhere:
                heapq.heappush(heap, first)

    @property
    def has_delays(self) -> bool:
        return bool(self._delays)

    async def _place(self, records: Sequence[Record], since: float | None = None) -> None:
        for record in records:
            message = record.message
            delay = self._noted.pop((message.queue, message.id), None)
            if (key := message.options.order_key) is not None and _is_blocked(record):
                self._blocked.setdefault((message.queue, key), {}).setdefault(message.id, self.now)
            for wait, (until, call) in (await self._waits_of(record)).items():
                if wait not in self._known:
                    self._known.add(wait)
                    heap = self._timeouts if call and call.first.identity.kind is Kind.RECEIVE else self._delays
                    length = until - call.wait.at if call and call.wait else delay or until - message.enqueued_at
                    start = self.now if since is None or record.started_at else since
                    due = start + length
                    if message.options.debounce and record.state is State.SCHEDULED and not record.started_at:
                        # Its ETA has been moved by each later call, in real time.
                        first_call = self._first_calls.setdefault((message.queue, message.id), start)
                        due = debounce.postponed(message.options, start, first_call)
                    heapq.heappush(heap, (due, next(self._order), wait))

    async def _waits_of(self, record: Record) -> dict[_Wait, tuple[float, Call | None]]:
        """The job's waits, each with its end. A durable job may have one of its own, and the backoffs of its steps."""
        message = record.message
        if record.state not in _DELAYED or message.eta is None:
            return {}
        whole = _Wait(message.queue, message.id, (message.eta, message.retries, message.requeues))
        if (waiting := waiting_for(record)) is None:
            return {whole: (message.eta, None)}
        if not (calls := await history.timed_waits(self._app, record)) and waiting.until is not None:
            # A short wait has run out in real time, so the job is due at once.
            return {whole: (message.enqueued_at, None)}
        return {
            _Wait(message.queue, message.id, (call.first.identity, call.entries)): (call.wait.until or 0, call)
            for call in calls
            if call.wait
        }

    async def _end(self, wait: _Wait) -> bool:
        """Ends the wait. Returns False if it was over already."""
        self._known.discard(wait)
        jobs = self._app.backend.need_jobs("Draining")
        [record] = await jobs.get(wait.queue, [wait.id])
        if record is None:
            return False
        if (found := (await self._waits_of(record)).get(wait)) is None:
            await self._place([record])
            return False
        (until, call), expires_at = found, record.message.options.expires_at
        if call is not None:
            return await history.end_wait(self._app, record, call)
        if expires_at is not None and expires_at <= until and record.message.wait is None:
            # It would have expired while it waited, so skipping the wait must not let it run.
            return await Job(self._app, wait.id, wait.queue).arevoke()
        return bool(await jobs.run_now(wait.queue, [wait.id]))


def _is_blocked(record: Record | None) -> bool:
    return record is not None and record.state is State.SCHEDULED and record.message.eta is None
