"""Lets logic be written once, as coroutines, for both sync and async callers.

`run_blocking` steps a coroutine in the calling thread, with no event loop. While it does, `is_blocking()` is true, and
the lowest layer of each broker makes a blocking call where it would otherwise suspend. Code that needs real concurrency
goes through `on_some_loop` or `on_io_loop`.

Under gevent a sync caller is a greenlet, and lets the others run while it waits. The background loop still gets a real
thread. If it ran in a greenlet, all the others would seem to be inside an event loop, where Django's ORM refuses to
run.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from bullwork.support import clock, native
from bullwork.support.blocking import is_blocking as is_blocking
from bullwork.support.blocking import run_blocking as run_blocking

T = TypeVar("T")

_io_loop: asyncio.AbstractEventLoop | None = None
_io_lock = native.lock()
# A forked child shares its parent's sockets and selectors. It keeps them here, so that they are never finalised.
_inherited: list[object] = []
_forks = 0
#: Each is called before a sync caller waits for the background loop, and raises if that caller's thread holds a lock
#: that the loop may need. That happens when a signal handler interrupts a store's call and makes one of its own.
checks_before_waiting: list[Callable[[], None]] = []


def _after_fork() -> None:
    global _io_loop, _io_lock, _forks
    _inherited.append(_io_loop)
    _io_loop, _io_lock = None, native.lock()
    _forks += 1


os.register_at_fork(after_in_child=_after_fork)


def fork_count() -> int:
    """Changes in a forked child, so that connections can tell they belong to the parent."""
    return _forks


def is_on_a_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


class _IoLoop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        return clock.monotonic()

    def run_in_executor(self, executor: Executor | None, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """asyncio calls this to look up a host. It starts a thread of its own where a pool cannot be used.

        Under gevent, a pool's threads are greenlets, which this thread may never run.
        """
        if not (gevent := native.gevent()):
            # Pools refuse work once the main thread has ended, though other threads carry on.
            with suppress(RuntimeError):
                return super().run_in_executor(executor, func, *args)
        future: asyncio.Future[T] = self.create_future()

        def settle(setter: Callable[[Any], None], outcome: object) -> None:
            if not future.done():
                setter(outcome)

        def call() -> None:
            try:
                self.call_soon_threadsafe(settle, future.set_result, func(*args))
            except Exception as error:
                self.call_soon_threadsafe(settle, future.set_exception, error)
            finally:
                if gevent:
                    gevent.get_hub().destroy(destroy_loop=True)

        native.start_thread(call, "bullwork-call")
        return future


def io_loop() -> asyncio.AbstractEventLoop:
    """The process's background loop. No user code runs on it, so no handler can hold it up."""
    global _io_loop
    if _io_loop is not None:
        return _io_loop  # Without the lock, which the code that a signal handler has interrupted could be holding.
    with _io_lock:
        if _io_loop is None:
            _io_loop = _start_io_loop()
        return _io_loop


def _start_io_loop() -> asyncio.AbstractEventLoop:
    """The loop is made in its own thread, because gevent's selectors and sockets work only where they were made."""
    made: list[_IoLoop | Exception] = []
    making = native.lock()

    def run() -> None:
        try:
            made.append(loop := _IoLoop())
        except Exception as error:
            made.append(error)
            return
        finally:
            making.release()
        loop.run_forever()

    making.acquire()
    native.start_thread(run, "bullwork-io")
    making.acquire()
    if isinstance(made[0], Exception):
        raise made[0]
    return made[0]


async def on_io_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs the coroutine on the background loop and waits for it. It is cancelled if the caller is interrupted."""
    loop = io_loop()
    blocking = is_blocking()
    if not blocking and asyncio.get_running_loop() is loop:
        return await coroutine
    try:
        for check in checks_before_waiting if blocking else ():
            check()
    except Exception:
        coroutine.close()
        raise
    if blocking and (gevent := native.gevent()):
        return _wait_as_greenlet(gevent, loop, coroutine)
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result() if blocking else await asyncio.wrap_future(future)
    finally:
        future.cancel()


def _wait_as_greenlet(gevent: Any, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """`on_io_loop` under gevent, where a concurrent future would share a patched lock between two real threads.

    Here each thread touches only its own objects.
    """
    hub, done = gevent.get_hub(), importlib.import_module("gevent.event").Event()
    started: list[asyncio.Task[T]] = []
    # `run_callback_threadsafe` is not used, because it races with the hub over its count of active watchers. If that
    # count is too low, gevent mistakes a wait for a deadlock.
    watcher, closing, is_waiting = hub.loop.async_(), native.lock(), True

    def start() -> None:
        started.append(loop.create_task(coroutine))
        started[0].add_done_callback(wake)

    def wake(task: asyncio.Task[T]) -> None:
        with suppress(asyncio.CancelledError):
            task.exception()  # Otherwise asyncio logs it, if the caller has given up.
        with closing:
            if is_waiting and hub.loop is not None:
                watcher.send()

    watcher.start(done.set)
    loop.call_soon_threadsafe(start)
    try:
        done.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: started[0].cancel())
        raise
    finally:
        with closing:
            is_waiting = False
        watcher.stop()
        watcher.close()
    return started[0].result()


def on_some_loop(coroutine: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """Runs the coroutine on the caller's loop, or on the background loop for a sync caller."""
    return on_io_loop(coroutine) if is_blocking() else coroutine


def call_soon_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Schedules the callback on the loop, from any thread. It does nothing if the loop has closed."""
    try:  # noqa: SIM105  Each `def` job comes through here, and suppress() costs three calls.
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        pass


async def sleep(seconds: float) -> None:
    if is_blocking():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> bool:
    """Returns False if the timeout passed before the event was set."""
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


async def run_until_first_ends(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Cancels the others then, and raises the first one's error if it had one."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        await cancel_and_wait(*tasks)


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
        current = None if is_blocking() else asyncio.get_running_loop()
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
