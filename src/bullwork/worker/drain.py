"""What becomes of a worker's jobs once it is told to stop. Each finishes, or goes back to its queue without using up a
retry or a redelivery."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from contextlib import suppress

from bullwork.brokers.contracts import Backend, Consumer
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Outcome
from bullwork.support.bridge import io_loop
from bullwork.worker.background import within
from bullwork.worker.executors.executor import UNWIND_TIME, Executor
from bullwork.worker.parts import Parts
from bullwork.worker.policy import revoked
from bullwork.worker.pump import Pump
from bullwork.worker.run import Interruption, Run
from bullwork.worker.services.leases import Leases
from bullwork.worker.settings import Settings
from bullwork.worker.stop import Stop

log = logging.getLogger("bullwork.worker")

# How long a stop waits for the store, after the handlers are done, if it has no timeout of its own.
_SAVE_TIMEOUT = 30.0
# How long an idle worker's stop waits for a claim. Giving up on one can delay its jobs by a lease.
_CLAIM_TIMEOUT = 1.0
# A supervisor kills the process between one second and this long after the timeout.
_KILLED_WITHIN = 4.0
# So the background loop settles the remaining jobs this long after the timeout, before the earliest kill.
_SETTLE_AFTER = 0.3


class Drain:
    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        consumer: Consumer,
        pump: Pump,
        executor: Executor,
        leases: Leases,
        parts: Parts,
        stop: Stop,
        *,
        is_supervised: bool,
    ) -> None:
        self._consumer, self._pump, self._executor = consumer, pump, executor
        self._leases, self._parts, self._stop = leases, parts, stop
        self._gave_up_on_claim = False
        # If a handler cannot be stopped, a supervisor puts its job back after killing the process. That needs a store.
        # Without one, the broker counts a redelivery as soon as the process is gone.
        self._leaves_jobs_to_supervisor = is_supervised and backend.jobs is not None
        # Otherwise the worker puts the job back itself, with a delay because the handler is still running. The delay
        # lasts until the supervisor's kill or, without a supervisor, as long as a dead worker's jobs would wait.
        self._delay = _KILLED_WITHIN if is_supervised else settings.visibility_timeout + settings.recovery_interval

    @property
    def is_cut_off(self) -> bool:
        """True while the broker is not answering, so that there is no use in waiting for it."""
        return self._gave_up_on_claim or self._pump.exchanging.failing or self._leases.recovery.failing

    async def run(self) -> None:
        pump = self._pump

        def overdue() -> bool:
            return time.monotonic() >= self._stop.deadline

        def saved() -> bool:
            # A claim in flight may bring jobs to hand back, unless the broker is not answering anyway.
            return not pump.unsaved and (self.is_cut_off or not (pump.in_flight or self._parts.is_busy()))

        # An idle worker waits only briefly for a claim that is in flight.
        give_up_at = time.monotonic() + _CLAIM_TIMEOUT
        await pump.until(lambda: overdue() or pump.held or not pump.in_flight or time.monotonic() > give_up_at, 0.02)
        if time.monotonic() > give_up_at and pump.in_flight and not (pump.held or self._parts.is_busy()):
            log.warning("Stopping without an answer to the last claim. Any jobs that it took will be delivered again.")
            self._gave_up_on_claim = True
            return
        # Wait for the handlers to end, and then for their outcomes to be stored.
        await pump.until(lambda: overdue() or all(run.outcome for run in pump.held), 0.02)
        if self._stop.deadline == math.inf:
            self._stop.request(_SAVE_TIMEOUT)
        await pump.until(lambda: overdue() or (saved() and all(run.outcome for run in pump.held)), 0.02)
        if pump.held or (self._is_calling_store() and not self.is_cut_off):
            await self._interrupt_and_hand_back()

    def expect_kill(self, timeout: float) -> None:
        """Prepares for the supervisor's kill soon after `timeout`. It works from any thread, even if a handler has
        blocked the worker's loop."""
        if not self._leaves_jobs_to_supervisor:
            asyncio.run_coroutine_threadsafe(self._settle_in_background(timeout + _SETTLE_AFTER), io_loop())

    async def _interrupt_and_hand_back(self) -> None:
        pump = self._pump
        stoppable = [run for run in pump.held if run.thread_call is None]
        for run in stoppable:
            self._executor.interrupt(run, Interruption.SHUTDOWN)
        await within(2 * UNWIND_TIME, pump.until(lambda: all(run.outcome for run in stoppable), 0.02))
        running = [run for run in pump.held if run.started_at and run.outcome is None]
        if running and not self._leaves_jobs_to_supervisor:
            log.warning("%d handlers cannot be stopped. Their jobs will run again in %g s.", len(running), self._delay)
            for run in running:
                run.finished_at = time.time()
                pump.finish(run, self._outcome_for_later(run))
        await within(5.0, pump.until(lambda: self.is_cut_off or not (pump.unsaved or self._is_calling_store()), 0.02))
        if pump.held:
            log.warning("Stopping with %d jobs unacknowledged. They will be delivered again.", len(pump.held))

    def _is_calling_store(self) -> bool:
        """A claim may bring jobs to hand back, and a request for permits may bring starts to give back."""
        return bool(self._pump.in_flight or (self._parts.limiter and self._parts.limiter.is_busy()))

    async def _settle_in_background(self, after: float) -> None:
        """Runs on the background loop. If the worker's own loop settles these jobs too, that changes nothing."""
        await asyncio.sleep(after)
        if outcomes := [run.outcome or self._outcome_for_later(run) for run in self._pump.held.copy()]:
            with suppress(BrokerUnavailable):
                await self._consumer.exchange(outcomes, 0)

    def _outcome_for_later(self, run: Run) -> Outcome:
        if run.flagged_for is Interruption.REVOKE:
            return revoked(run.message)
        return Delay(run.message, State.SCHEDULED, delay=self._delay)
