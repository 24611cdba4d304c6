"""Lets the jobs of one process share their calls to the store. Nothing waits to fill a batch."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.support import native
from bullwork.support.bridge import fork_count, io_loop, is_blocking

T = TypeVar("T")
R = TypeVar("R")

# From this size on a batch goes in two halves, so that the store works on one while the other's jobs run.
_OVERLAP_FROM = 32


class _ThreadsAnswer(Generic[R]):
    """The part of a future that a waiting thread needs, at a fraction of the cost."""

    _error: Exception | None = None

    def __init__(self) -> None:
        self._pending = native.lock()
        self._pending.acquire()

    def done(self) -> bool:
        return False

    def set_result(self, result: R) -> None:
        self._result = result
        self._pending.release()

    def set_exception(self, error: Exception) -> None:
        self._error = error
        self._pending.release()

    def wait(self) -> R:
        self._pending.acquire()
        if self._error is not None:
            raise self._error
        return self._result


_Answer: TypeAlias = asyncio.Future[R] | _ThreadsAnswer[R]


class _Waiting(list[tuple[T, _Answer[R]]]):
    """What has been asked for one queue: by one loop's tasks, or by threads, for which the background loop sends."""

    senders = 0
    #: A thread has asked the loop to look here.
    is_announced = False
    #: The latest call was for several.
    is_crowded = False

    def __init__(self, loop: asyncio.AbstractEventLoop, queue: str) -> None:
        self.loop, self.queue = loop, queue


class SharedCalls(Generic[T, R]):
    """What is asked of a queue while a call for it is in flight goes together in the next."""

    def __init__(self, call: Callable[[str, Sequence[T]], Awaitable[Sequence[R]]], depth: Callable[[], int]) -> None:
        self._depth = depth
        self._call = call
        self._of_tasks: dict[tuple[asyncio.AbstractEventLoop, str], _Waiting[T, R]] = {}
        self._of_threads: dict[tuple[int, str], _Waiting[T, R]] = {}
        self._senders: set[asyncio.Task[None]] = set()
        self._direct = native.lock()

    def ask(self, queue: str, item: T) -> Awaitable[R]:
        if is_blocking():
            return self._ask_blocking(queue, item)
        loop = asyncio.get_running_loop()
        if (waiting := self._of_tasks.get((loop, queue))) is None:
            waiting = self._of_tasks[loop, queue] = _Waiting(loop, queue)
            self._start_sender(waiting)
        waiting.append((item, answer := loop.create_future()))
        return answer

    async def _ask_blocking(self, queue: str, item: T) -> R:
        if (waiting := self._of_threads.get(key := (fork_count(), queue))) is None:
            waiting = self._of_threads.setdefault(key, _Waiting(io_loop(), queue))
        if not (waiting or waiting.senders or waiting.is_crowded or self._direct.locked()):
            # A lone job makes its own call, which spares it two changes of thread.
            with self._direct:
                return (await self._call(queue, [item]))[0]
        answer: _ThreadsAnswer[R] = _ThreadsAnswer()
        try:
            waiting.append((item, answer))
            # Waking the loop costs more than a step does, so only the first thread does that.
            if not (waiting.senders or waiting.is_announced):
                waiting.is_announced = True
                waiting.loop.call_soon_threadsafe(self._look, waiting)
        except BaseException:  # A time limit can strike anywhere, and the other threads count on this one.
            waiting.loop.call_soon_threadsafe(self._look, waiting)
            raise
        return answer.wait()

    def _look(self, waiting: _Waiting[T, R]) -> None:
        waiting.is_announced = False
        if waiting and not waiting.senders:
            self._start_sender(waiting)

    def _start_sender(self, waiting: _Waiting[T, R]) -> None:
        waiting.senders += 1
        # It outlives the job that starts it, so it must not hold that job's context.
        sender = waiting.loop.create_task(self._send_all(waiting), context=contextvars.Context())
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)

    async def _send_all(self, waiting: _Waiting[T, R]) -> None:
        try:
            while count := min(len(waiting), MAX_BATCH):
                waiting.is_crowded = count > 1
                if count >= _OVERLAP_FROM and waiting.senders < self._depth():
                    count //= 2
                    self._start_sender(waiting)
                asked = waiting[:count]
                del waiting[:count]
                await self._send(waiting.queue, asked)
                # Those who have just been answered may have their next entry at once.
                await asyncio.sleep(0)
        finally:
            waiting.senders -= 1
            if not waiting.senders and self._of_tasks.get(key := (waiting.loop, waiting.queue)) is waiting:
                del self._of_tasks[key]
        # A thread may have added something while it still saw this sender.
        self._look(waiting)

    async def _send(self, queue: str, asked: list[tuple[T, _Answer[R]]]) -> None:
        try:
            results = await self._call(queue, [item for item, _ in asked])
        except Exception as error:
            for _, answer in asked:
                if not answer.done():
                    answer.set_exception(error)
        else:
            for (_, answer), result in zip(asked, results, strict=True):
                if not answer.done():
                    answer.set_result(result)
