"""An asyncio task that is started on demand."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from bullwork.support.bridge import call_soon_on, cancel_and_wait


class BackgroundTask:
    """A task on one event loop. It runs while it has work, and `wakeup` is set when there is more."""

    def __init__(self) -> None:
        self.wakeup = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None

    def start(self, run: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
        self.wakeup.set()
        if self._task is None or self._task.done():
            self._task = self._loop.create_task(run(self.wakeup))

    def wake(self) -> None:
        """Any thread may call this."""
        if not self.wakeup.is_set():
            call_soon_on(self._loop, self.wakeup.set)

    async def close(self) -> None:
        if self._task is not None:
            await cancel_and_wait(self._task)
