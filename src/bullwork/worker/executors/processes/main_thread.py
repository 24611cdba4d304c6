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

from bullwork.support.subprocesses import new_event_loop, run_until
from bullwork.worker.executors.threads import ThreadCall


class MainThread:
    """Signal handlers need the main thread, and `asyncio.run` needs a thread with no running loop. So the loop
    makes way for each `def` handler. If the app may have work on the loop, that carries on in another thread."""

    def __init__(self, *, loop_has_work: bool) -> None:
        self.loop_has_work = loop_has_work
        self._loop = new_event_loop()
        #: The stand-in runs the loop until each of these is done. It is kept, since a new thread for each job is slow.
        self._turns: SimpleQueue[asyncio.Future[None]] = SimpleQueue()
        self._turn_ended: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._stand_in, name="bullwork-loop", daemon=True).start()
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
                with self._loop_elsewhere() if self.loop_has_work else nullcontext():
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
    def _loop_elsewhere(self) -> Iterator[None]:
        returned: asyncio.Future[None] = self._loop.create_future()
        self._turns.put(returned)
        yield
        self._loop.call_soon_threadsafe(returned.set_result, None)
        self._turn_ended.get()

    def _stand_in(self) -> None:
        while True:
            self._turn_ended.put(run_until(self._turns.get()))
