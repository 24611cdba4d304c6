"""Fires the app's schedules, on the background loop so that no handler can make a tick late."""

from __future__ import annotations

import asyncio
import time
from typing import TYPE_CHECKING

from bullwork.schedule.firing import Firing
from bullwork.schedule.state import forget_removed
from bullwork.support.bridge import on_io_loop
from bullwork.worker.background import Extension, RetryLoop

if TYPE_CHECKING:
    from bullwork.worker.lifecycle import Session


class Scheduler(Extension):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ledger = session.backend.need_ledger("A schedule")
        self._firing = Firing(session.app, session.app.declared_schedules)
        self._is_firing = False

    def is_busy(self) -> bool:
        return self._is_firing

    async def run(self) -> None:
        await on_io_loop(self._run())

    async def _run(self) -> None:
        declared = self._session.app.declared_schedules
        await asyncio.gather(
            RetryLoop("fire schedules").repeat(self._look),
            RetryLoop("forget removed schedules").repeat(lambda: forget_removed(self._ledger, declared), 3600),
        )

    async def _look(self) -> None:
        began, wait = time.monotonic(), 1.0
        # A worker that is draining may be old code on its way out, so it lets go of its schedules.
        if self._session.app.declared_schedules and not self._session.is_stopping:
            self._is_firing = True
            try:
                wait = await self._firing.look()
            finally:
                self._is_firing = False
        await asyncio.sleep(max(wait - (time.monotonic() - began), 0.002))
