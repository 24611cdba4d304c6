"""Whether a worker's run has been asked to stop, by when, and why."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from bullwork.support.bridge import call_soon_on


class Stop:
    def __init__(self, on_request: Callable[[], None]) -> None:
        self._on_request = on_request
        self._requested = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.is_requested = False
        #: When running jobs are interrupted, on the monotonic clock.
        self.deadline = math.inf
        #: What stopped the worker, if it was an error.
        self.error: BaseException | None = None

    def request(self, timeout: float | None = None) -> None:
        """A later call can only shorten the timeout."""
        if not self.is_requested:
            self.is_requested = True
            self._on_request()
            self._requested.set()
        if timeout is not None:
            self.deadline = min(self.deadline, time.monotonic() + timeout)

    def request_threadsafe(self, timeout: float | None = None) -> None:
        call_soon_on(self.loop, self.request, timeout)

    def fail(self, error: BaseException) -> None:
        """Stops the worker at once, because a part that correctness depends on is broken."""
        self.error = self.error or error
        self.request(0)

    async def wait(self) -> None:
        await self._requested.wait()
