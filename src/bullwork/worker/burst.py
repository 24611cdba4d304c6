"""Stops a worker once its queues are drained."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from itertools import islice

from bullwork.brokers.contracts import Backend
from bullwork.model.definition import GROUP
from bullwork.model.history import BACKOFF
from bullwork.model.message import Reason, State
from bullwork.model.transitions import Delay
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Service
from bullwork.worker.parts import Parts
from bullwork.worker.pump import Pump
from bullwork.worker.run import SUSPECTS_LINE, Run
from bullwork.worker.services.leases import Leases
from bullwork.worker.stop import Stop

_DELAYED = (State.SCHEDULED, State.RETRY)
# If the counts of scheduled jobs stay the same for this long, the lines are checked for being empty.
_CHECK_LINES_AFTER = 1.0


class Burst(Service):
    """The queues are drained when no job is ready or running, none is held in a line, and none is waiting for a retry
    that this worker stored. Jobs that are scheduled for later, that sleep or that wait for a signal do not count."""

    def __init__(
        self, backend: Backend, tasks: Mapping[str, object], pump: Pump, leases: Leases, parts: Parts, stop: Stop
    ) -> None:
        self._backend, self._tasks, self._pump = backend, tasks, pump
        self._leases, self._parts, self._stop = leases, parts, stop
        #: When each job that was delayed is due, on the monotonic clock.
        self._delayed: dict[tuple[str, str], float] = {}
        self._settled_batches = 0
        self._scheduled: dict[str, int] = {}
        self._reopen_at = math.inf

    def settled(self, runs: Sequence[Run]) -> None:
        self._settled_batches += 1
        now = time.monotonic()
        for run in runs:
            outcome = run.outcome
            if isinstance(outcome, Delay) and _is_retry(outcome):
                self._delayed[run.queue, run.id] = now + outcome.delay
            elif self._delayed:
                self._delayed.pop((run.queue, run.id), None)

    async def run(self) -> None:
        await RetryLoop("tell whether the queues are drained").repeat(self._stop_if_drained)

    async def _stop_if_drained(self) -> None:
        pump = self._pump
        await pump.until(lambda: pump.is_idle and self._leases.expired == 0 and not self._parts.is_busy())
        batches, rules = self._settled_batches, pump.rules
        waiting = await self._has_held_jobs() or await self._has_retries_to_come()
        # Hooks and workflows may have added jobs since the last claim found none.
        pump.look_for_work()
        await pump.until(lambda: pump.is_idle)
        if not waiting and self._settled_batches == batches and pump.rules == rules:
            self._stop.request()
        await asyncio.sleep(0.1 if waiting else 0)

    async def _has_held_jobs(self) -> bool:
        """It asks the store for its counts. The worker cannot tell by itself, because the store puts jobs in a line
        without delivering them, and keeps a line for a while after it is empty."""
        broker, rules = self._backend.broker, self._pump.rules
        queues = {queue for queue, group in rules if self._is_own(group) or group == SUSPECTS_LINE.group}
        statuses = await broker.statuses(sorted(queues)) if queues else ()
        scheduled = {each.name: n for each in statuses if not each.paused and (n := each.counts.get(State.SCHEDULED))}
        if scheduled != self._scheduled:
            self._scheduled, self._reopen_at = scheduled, time.monotonic() + _CHECK_LINES_AFTER
        elif time.monotonic() > self._reopen_at:
            # The counted jobs may all be scheduled for later, and the lines empty. An empty line is deleted only at its
            # deadline, which can be a day away, so bring that forward.
            for (queue, group), rule in rules.items():
                if queue in scheduled and self._is_own(group):
                    await broker.reopen_lines(queue, group, rule)
            self._reopen_at = math.inf
        return bool(scheduled)

    def _is_own(self, group: str) -> bool:
        return group in self._tasks or group.startswith(GROUP)

    async def _has_retries_to_come(self) -> bool:
        """It asks the store, since another worker, a revoke or a purge may have dealt with a delayed job."""
        jobs = self._backend.jobs
        while self._delayed:
            for (queue, id), due in list(islice(self._delayed.items(), 100)):
                if jobs is None:
                    delayed = time.monotonic() < due + 0.5
                else:
                    [record] = await jobs.get(queue, [id])
                    delayed = record is not None and record.state in _DELAYED
                if delayed:
                    return True
                self._delayed.pop((queue, id), None)
        return False


def _is_retry(delay: Delay) -> bool:
    """Whether the delay is the backoff of the job, or of one of its steps."""
    wait = delay.message.wait
    return wait.startswith(BACKOFF) if wait else delay.reason is not Reason.UNKNOWN_TASK
