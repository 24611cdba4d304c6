"""Stops a worker once its queues are drained."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

from bullwork.model.message import Reason, State
from bullwork.model.transitions import Delay
from bullwork.worker.background import Extension, RetryLoop
from bullwork.worker.run import Run

if TYPE_CHECKING:
    from bullwork.worker.lifecycle import Session

_DELAYED = (State.SCHEDULED, State.RETRY)


class Burst(Extension):
    """Drained means that nothing is ready or running, and that nothing this worker put off is still to come:
    it waits for its own retries and throttled jobs, but not for jobs scheduled for later."""

    def __init__(self, session: Session) -> None:
        self._session = session
        #: When each job that was put off is due, on the monotonic clock.
        self._put_off: dict[tuple[str, str], float] = {}
        self._settled_batches = 0

    def settled(self, runs: Sequence[Run]) -> None:
        self._settled_batches += 1
        now = time.monotonic()
        for run in runs:
            outcome = run.outcome
            if isinstance(outcome, Delay) and outcome.reason is not Reason.UNKNOWN_TASK:
                self._put_off[run.queue, run.id] = now + outcome.delay
            elif self._put_off:
                self._put_off.pop((run.queue, run.id), None)

    async def run(self) -> None:
        await RetryLoop("tell whether the queues are drained").repeat(self._stop_if_drained)

    async def _stop_if_drained(self) -> None:
        session, pump = self._session, self._session.pump
        await pump.until(lambda: pump.is_idle and session.leases.suspects == 0 and not session.is_busy())
        batches = self._settled_batches
        waiting = await self._awaits_any()
        # Hooks and workflows may have added jobs since the last claim found none.
        pump.look_for_work()
        await pump.until(lambda: pump.is_idle)
        if not waiting and self._settled_batches == batches:
            session.request_stop(None)
        await asyncio.sleep(0.1 if waiting else 0)

    async def _awaits_any(self) -> bool:
        """Another worker, a revoke or a purge may have dealt with a job that this one put off."""
        jobs = self._session.backend.jobs
        while self._put_off:
            for (queue, id), due in list(islice(self._put_off.items(), 100)):
                if jobs is None:
                    delayed = time.monotonic() < due + 0.5
                else:
                    [record] = await jobs.get(queue, [id])
                    delayed = record is not None and record.state in _DELAYED
                if delayed:
                    return True
                self._put_off.pop((queue, id), None)
        return False
