"""Fires schedules, on the background loop so that no handler can make a tick late."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping

from bullwork.brokers.contracts import StoreClock
from bullwork.client.runtime import Runtime
from bullwork.schedule.definition import Schedule
from bullwork.schedule.firing import Firing
from bullwork.schedule.state import forget_removed
from bullwork.support.bridge import on_io_loop
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Service


class Scheduler(Service):
    def __init__(self, app: Runtime, declared: Mapping[str, Schedule], is_stopping: Callable[[], bool]) -> None:
        self._ledger = app.backend.need_ledger("A schedule")
        # One schedule's error is only logged, since a pause would make all the others late.
        self._firing = Firing(app, declared, StoreClock(self._ledger.now).now, RetryLoop("fire a schedule").failed)
        self._declared = declared
        self._is_stopping = is_stopping

    def is_busy(self) -> bool:
        return self._firing.has_claims

    async def run(self) -> None:
        await on_io_loop(self._run())

    async def _run(self) -> None:
        await asyncio.gather(
            RetryLoop("fire schedules").repeat(self._look),
            RetryLoop("forget removed schedules").repeat(lambda: forget_removed(self._ledger, self._declared), 3600),
        )

    async def _look(self) -> None:
        began, wait = time.monotonic(), 1.0
        # A worker that is stopping may have the old code of a deploy, so it stops declaring its schedules.
        if not self._is_stopping():
            wait = await self._firing.look()
        await asyncio.sleep(max(wait - (time.monotonic() - began), 0.002))
