"""Lets logic be written once, as coroutines, for sync and async callers.

`run_blocking` steps a coroutine in the calling thread, with no event loop. While it does, `is_blocking()`
is true and the lowest layer of each broker uses a blocking call where it would otherwise suspend. Code that
needs real concurrency goes through `on_some_loop` or `on_io_loop`.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _Mode(threading.local):
    blocking = False


_mode = _Mode()
_io_loop: asyncio.AbstractEventLoop | None = None
_io_lock = threading.Lock()
# A forked child shares its parent's sockets and selectors. Their finalisers must never run here.
_inherited: list[object] = []
_forks = 0


def _after_fork() -> None:
    global _io_loop, _io_lock, _forks
    _inherited.append(_io_loop)
    _io_loop, _io_lock = None, threading.Lock()
    _forks += 1


os.register_at_fork(after_in_child=_after_fork)


def fork_count() -> int:
    """Changes in a forked child, so that connections can tell they belong to the parent."""
    return _forks


def is_blocking() -> bool:
    return _mode.blocking


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    previous, _mode.blocking = _mode.blocking, True
    try:
        coroutine.send(None)
    except StopIteration as done:
        value: T = done.value
        return value
    finally:
        _mode.blocking = previous
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} suspended in a sync call; it must go through on_some_loop()")


def io_loop() -> asyncio.AbstractEventLoop:
    """The process's background loop. No user code runs on it, so no handler can hold it up."""
    global _io_loop
    with _io_lock:
        if _io_loop is None:
            _io_loop = asyncio.SelectorEventLoop()
            threading.Thread(target=_io_loop.run_forever, name="bullwork-io", daemon=True).start()
        return _io_loop


async def on_io_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = io_loop()
    if not _mode.blocking and asyncio.get_running_loop() is loop:
        return await coroutine
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result() if _mode.blocking else await asyncio.wrap_future(future)
    finally:
        future.cancel()


def on_some_loop(coroutine: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """Runs the coroutine on the caller's loop, or on the background loop for a sync caller."""
    return on_io_loop(coroutine) if _mode.blocking else coroutine


async def sleep(seconds: float) -> None:
    if _mode.blocking:
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    try:
        async with asyncio.timeout(timeout):
            return await event.wait()
    except TimeoutError:
        return False


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    # Before Python 3.12, wait_for() inside a library can swallow a cancellation, so ask until it holds.
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=0.1)
    for task in tasks:
        if not task.cancelled():
            task.exception()


class PerLoop(Generic[T]):
    """One resource for each event loop, closed when that loop shuts down and rebuilt after a fork."""

    def __init__(self, create: Callable[[], T], close: Callable[[T], Awaitable[None]]) -> None:
        self._create = create
        self._close = close
        self._forks = _forks
        self._held: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None, None]]] = {}

    def get(self) -> T:
        self._forget_parents()
        loop = asyncio.get_running_loop()
        held = self._held.get(loop)
        if held is None:
            for closed in [other for other in list(self._held) if other.is_closed()]:
                self._held.pop(closed, None)
            resource = self._create()
            held = self._held[loop] = (resource, self._close_with_loop(loop, resource))
            # A loop closes the async generators started on it, which is its only shutdown hook.
            next(held[1].asend(None).__await__(), None)
        return held[0]

    async def close(self) -> None:
        """Closes the caller's and the background loop's resources; other loops close theirs soon."""
        self._forget_parents()
        current = None if _mode.blocking else asyncio.get_running_loop()
        for loop, (_, closer) in list(self._held.items()):
            if self._held.pop(loop, None) is None:
                continue
            if loop is current:
                await closer.aclose()
            elif loop is _io_loop:
                await on_io_loop(_finish(closer))
            # Otherwise dropping the generator makes its own loop finalise it.

    def _forget_parents(self) -> None:
        if self._forks != _forks:
            _inherited.append(self._held)
            self._held, self._forks = {}, _forks

    async def _close_with_loop(self, loop: asyncio.AbstractEventLoop, resource: T) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if loop in self._held and self._held[loop][0] is resource:
                del self._held[loop]
            if not loop.is_closed():
                await self._close(resource)


async def _finish(closer: AsyncGenerator[None, None]) -> None:
    await closer.aclose()
