"""Threads for `def` handlers. Unlike the standard library's pool, this one can abandon a thread that is stuck."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from bullwork.support.bridge import call_soon_on, fork_count
from bullwork.support.forks import end_forked_child


class ThreadInterrupted(BaseException):
    """Raised inside a handler's thread at its hard time limit. `except Exception` does not catch it."""


class ThreadCall:
    """One call of a function in another thread. `on_done` is called on the event loop afterwards."""

    value: Any = None
    error: BaseException | None = None
    _is_interrupted = False
    _thread: int | None = None

    def __init__(self, function: Callable[[], Any], context: Context, on_done: Callable[[], object]) -> None:
        self.on_done = on_done
        self._function = function
        self._context = context
        self._lock = threading.Lock()

    def interrupt(self) -> None:
        """Raises `ThreadInterrupted` at the thread's next Python instruction, so not inside a blocking C call."""
        import ctypes

        with self._lock:
            self._is_interrupted = True
            if self._thread is not None:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(self._thread), ctypes.py_object(ThreadInterrupted))
                self._thread = None

    def result(self) -> Any:
        """Returns the value or raises the error, and then clears the call."""
        try:
            if self.error is not None:
                raise self.error
            return self.value
        finally:
            self.clear()

    def clear(self) -> None:
        """The error's traceback refers to this object, so keeping the error would form a reference cycle."""
        self.value = self.error = None
        del self._function, self._context, self.on_done

    def run(self) -> None:
        forks = fork_count()
        try:
            try:
                self._thread = threading.get_ident()
                if self._is_interrupted:
                    raise ThreadInterrupted  # Its time ran out before it had a thread.
                self.value = self._context.run(self._function)
            finally:
                # The lock ensures that an interruption is raised inside the outer `try`, or not at all.
                with self._lock:
                    self._thread = None
        except BaseException as error:
            self.error = error
        if fork_count() != forks:
            end_forked_child(self.error)


def set_done(future: asyncio.Future[None]) -> None:
    """An `on_done` for a caller that awaits a future, which may have been cancelled meanwhile."""
    if not future.done():
        future.set_result(None)


class Threads:
    """Starts a thread whenever none is idle. They are daemons, so that a stuck one cannot block exit."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[ThreadCall] = deque()
        #: True wakes one idle thread, and False ends one.
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()
        self._waking = False
        self._ended: deque[ThreadCall] = deque()
        self._collecting = False
        self._threads = 0
        self._busy = 0

    def submit(self, call: ThreadCall) -> None:
        if self._busy == self._threads:
            threading.Thread(target=self._work, name=f"bullwork-job-{self._threads}", daemon=True).start()
            self._threads += 1
        self._busy += 1
        self._calls.append(call)
        self._wake_one()

    def close(self) -> None:
        for _ in range(self._threads):
            self._wake_ups.put(False)

    def _wake_one(self) -> None:
        """Each thread wakes the next before it starts a call. So no call waits behind a slow one, and a batch of
        quick ones does not wake a thread for each."""
        if self._calls and not self._waking:
            self._waking = True
            self._wake_ups.put(True)

    def _work(self) -> None:
        while self._wake_ups.get():
            self._waking = False
            # Once woken, the event loop waits for the GIL until this thread sleeps. So do little between calls.
            while self._calls:
                try:  # noqa: SIM105
                    self._run(self._calls.popleft())
                except IndexError:  # Another thread took it.
                    pass

    def _run(self, call: ThreadCall) -> None:
        self._wake_one()
        call.run()
        self._ended.append(call)
        # One wake-up of the loop collects every call that has ended by then.
        if not self._collecting:
            self._collecting = True
            call_soon_on(self._loop, self._collect)

    def _collect(self) -> None:
        self._collecting = False
        try:
            while self._ended:
                self._busy -= 1
                self._ended.popleft().on_done()
        except BaseException:
            # An error in one callback must not strand the other calls.
            self._loop.call_soon(self._collect)
            raise
