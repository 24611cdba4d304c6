"""Shares a pool process's main thread between its event loop and its `def` handlers."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any

from bullwork.support.main_loop import new_event_loop, run_until
from bullwork.worker.executors.threads import ThreadCall


class MainThread:
    """A `def` handler may set a signal handler, which needs the main thread, or call `asyncio.run`, which needs a
    thread with no running loop. So the loop is stopped while such a handler runs on the main thread. If the app may
    have work on the loop, a helper thread runs the loop meanwhile."""

    def __init__(self, *, loop_has_work: bool) -> None:
        self.loop_has_work = loop_has_work
        self._loop = new_event_loop()
        #: The helper thread runs the loop until each of these is done. One thread serves all jobs, which is quicker.
        self._loop_requests: SimpleQueue[asyncio.Future[None]] = SimpleQueue()
        self._loop_stopped: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._run_loop_when_asked, name="bullwork-loop", daemon=True).start()
        #: Gets the next call to make, or None when there will be no more.
        self._next: asyncio.Future[ThreadCall | None] = self._loop.create_future()

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        loop = self._loop
        # With a factory, the loop does not become the one that `get_event_loop()` gives a `def` handler.
        with asyncio.Runner(loop_factory=lambda: loop):
            task = loop.create_task(main)
            task.add_done_callback(lambda _: self._next.set_result(None))
            while (call := run_until(self._next)) is not None:
                self._next = loop.create_future()
                with self._loop_in_helper_thread() if self.loop_has_work else nullcontext():
                    call.run()
                call.on_done()
                del call
            task.result()

    async def call(self, function: Callable[[], Any]) -> Any:
        done: asyncio.Future[None] = self._loop.create_future()
        call = ThreadCall(function, contextvars.copy_context(), partial(done.set_result, None))
        self._next.set_result(call)
        try:
            await asyncio.shield(done)
        finally:
            # Middleware may cancel this, but the process is not free until the handler has returned.
            while not done.done():
                await asyncio.wait([done])
        return call.result()

    @contextmanager
    def _loop_in_helper_thread(self) -> Iterator[None]:
        returned: asyncio.Future[None] = self._loop.create_future()
        self._loop_requests.put(returned)
        yield
        self._loop.call_soon_threadsafe(returned.set_result, None)
        self._loop_stopped.get()

    def _run_loop_when_asked(self) -> None:
        while True:
            self._loop_stopped.put(run_until(self._loop_requests.get()))
