"""What becomes of a worker's jobs once it is told to stop. They finish, or go back with nothing counted."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from bullwork.brokers.contracts import Consumer
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import State
from bullwork.model.transitions import Delay, Outcome
from bullwork.support.bridge import io_loop
from bullwork.worker.background import within
from bullwork.worker.executors.executor import UNWIND_TIME
from bullwork.worker.policy import revoked
from bullwork.worker.run import Interruption, Run

if TYPE_CHECKING:
    from bullwork.worker.lifecycle import Session

log = logging.getLogger("bullwork.worker")

# How long a stop waits for the store, after the handlers are done, if it has no timeout of its own.
_SAVE_PATIENCE = 30.0
# How long an idle worker's stop waits for a claim. Giving up on one can delay its jobs by a lease.
_CLAIM_PATIENCE = 1.0
# A supervisor has killed the process by this long after the timeout, and does so after a second at the earliest.
_KILLED_WITHIN = 4.0
_LAST_WORD_AFTER = 0.3


class Drain:
    def __init__(self, session: Session, consumer: Consumer) -> None:
        self._session = session
        self._consumer = consumer
        self._deadline = math.inf
        is_supervised, settings = session.worker.is_supervised, session.settings
        # A supervisor puts back the jobs of handlers that cannot be stopped, once it has ended their process. That
        # takes a store: without one, the broker counts a redelivery as soon as the process is gone.
        self._leaves_jobs_to_supervisor = is_supervised and session.backend.jobs is not None
        # Otherwise the worker puts them back, with a delay since their handlers run on: until the process ends, or
        # for as long as a dead worker's jobs would wait.
        self._delay = _KILLED_WITHIN if is_supervised else settings.visibility_timeout + settings.upkeep_interval

    def end_within(self, timeout: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + timeout)

    async def run(self) -> None:
        session, pump = self._session, self._session.pump

        def overdue() -> bool:
            return time.monotonic() >= self._deadline

        def saved() -> bool:
            # A claim in flight may bring jobs to hand back, unless the broker is not answering anyway.
            return not pump.unsaved and (session.is_cut_off or not (pump.in_flight or session.is_busy()))

        give_up_at = time.monotonic() + _CLAIM_PATIENCE
        await pump.until(lambda: overdue() or pump.held or not pump.in_flight or time.monotonic() > give_up_at, 0.02)
        if time.monotonic() > give_up_at and pump.in_flight and not (pump.held or session.is_busy()):
            log.warning("Stopping without an answer to the last claim. Any jobs that it took will be delivered again.")
            pump.trouble.failing = True
            return
        await pump.until(lambda: overdue() or all(run.outcome for run in pump.held), 0.02)
        if self._deadline == math.inf:
            self.end_within(_SAVE_PATIENCE)
        await pump.until(lambda: overdue() or (saved() and all(run.outcome for run in pump.held)), 0.02)
        if pump.held or (pump.in_flight and not session.is_cut_off):
            await self._cut_short()

    def expect_kill(self, timeout: float) -> None:
        """From any thread: the supervisor ends this process soon after `timeout`, even if its loop is blocked."""
        if not self._leaves_jobs_to_supervisor:
            asyncio.run_coroutine_threadsafe(self._settle_from_afar(timeout + _LAST_WORD_AFTER), io_loop())

    async def _cut_short(self) -> None:
        session, pump = self._session, self._session.pump
        stoppable = [run for run in pump.held if run.thread_call is None]
        for run in stoppable:
            session.executor.interrupt(run, Interruption.SHUTDOWN)
        await within(2 * UNWIND_TIME, pump.until(lambda: all(run.outcome for run in stoppable), 0.02))
        running = [run for run in pump.held if run.started_at and run.outcome is None]
        if running and not self._leaves_jobs_to_supervisor:
            log.warning("%d handlers cannot be stopped. Their jobs will run again in %g s.", len(running), self._delay)
            for run in running:
                run.finished_at = time.time()
                pump.finish(run, self._put_off(run))
        await within(5.0, pump.until(lambda: session.is_cut_off or not (pump.unsaved or pump.in_flight), 0.02))
        if pump.held:
            log.warning("Stopping with %d jobs unacknowledged. They will be delivered again.", len(pump.held))

    async def _settle_from_afar(self, after: float) -> None:
        """On the background loop. If the worker's own loop settles these jobs too, that changes nothing."""
        await asyncio.sleep(after)
        if outcomes := [run.outcome or self._put_off(run) for run in self._session.pump.held.copy()]:
            with suppress(BrokerUnavailable):
                await self._consumer.exchange(outcomes, 0)

    def _put_off(self, run: Run) -> Outcome:
        if run.told is Interruption.REVOKE:
            return revoked(run.message)
        return Delay(run.message, State.SCHEDULED, delay=self._delay)
