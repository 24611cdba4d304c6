"""Loops that keep going after errors, and helpers for running work in the background."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from bullwork.errors import BullworkError
from bullwork.support.bridge import on_io_loop

log = logging.getLogger("bullwork.worker")

ERROR_PAUSE = 1.0
_REPEAT_LOG_AFTER = 30.0


class RetryLoop:
    """Logs one activity's errors without flooding the log, and knows whether it is failing now."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._logged_at = 0.0
        self.failing = False

    def failed(self, error: Exception) -> None:
        if not self.failing or time.monotonic() > self._logged_at + _REPEAT_LOG_AFTER:
            self._logged_at = time.monotonic()
            unexpected = None if isinstance(error, BullworkError) else error
            log.error("Could not %s, and will keep trying: %s", self._activity, error, exc_info=unexpected)
        self.failing = True

    def worked(self) -> None:
        if self.failing:
            self.failing = False
            log.info("Can %s again.", self._activity)

    async def repeat(self, step: Callable[[], Awaitable[object]], interval: float = 0.0) -> None:
        """Runs the step for ever, `interval` apart. After an error it waits a second, or `interval` if shorter."""
        while True:
            try:
                await step()
            except Exception as error:
                self.failed(error)
                await asyncio.sleep(min(interval or ERROR_PAUSE, ERROR_PAUSE))
            else:
                self.worked()
                await asyncio.sleep(interval)


async def in_background(part: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Runs `part` on the background loop. It takes a function, so that an early stop leaves no coroutine unawaited."""
    await on_io_loop(part())


async def within(seconds: float, waiting: Awaitable[object]) -> bool:
    """Returns True if the wait ends in time. Otherwise it cancels the wait and returns False."""
    try:
        async with asyncio.timeout(seconds):
            await waiting
    except TimeoutError:
        return False
    return True
