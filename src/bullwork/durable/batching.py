"""Lets the jobs of one process share their calls to the store. Nothing waits to fill a batch."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from bullwork.brokers.slicing import slices_by_size
from bullwork.support import native
from bullwork.support.bridge import io_loop, is_blocking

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
    """What one loop has been asked for one queue."""

    senders = 0


class SharedCalls(Generic[T, R]):
    """What is asked of a queue while a call for it is in flight goes together in the next."""

    def __init__(
        self,
        call: Callable[[str, Sequence[T]], Awaitable[Sequence[R]]],
        size: Callable[[T], int],
        depth: Callable[[], int],
    ) -> None:
        self._depth = depth
        self._call = call
        self._size = size
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, str], _Waiting[T, R]] = {}
        self._senders: set[asyncio.Task[None]] = set()
        self._direct = native.lock()

    def ask(self, queue: str, item: T) -> Awaitable[R]:
        if is_blocking():
            return self._ask_blocking(queue, item)
        loop = asyncio.get_running_loop()
        self._add(loop, queue, item, answer := loop.create_future())
        return answer

    async def _ask_blocking(self, queue: str, item: T) -> R:
        """One thread at a time makes its own call, which spares a lone job two changes of thread."""
        if self._waiting or self._direct.locked():
            (loop := io_loop()).call_soon_threadsafe(self._add, loop, queue, item, answer := _ThreadsAnswer[R]())
            return answer.wait()
        with self._direct:
            return (await self._call(queue, [item]))[0]

    def _add(self, loop: asyncio.AbstractEventLoop, queue: str, item: T, answer: _Answer[R]) -> None:
        if (waiting := self._waiting.get((loop, queue))) is None:
            waiting = self._waiting[loop, queue] = _Waiting()
            self._start_sender(loop, queue, waiting)
        waiting.append((item, answer))

    def _start_sender(self, loop: asyncio.AbstractEventLoop, queue: str, waiting: _Waiting[T, R]) -> None:
        waiting.senders += 1
        # It outlives the job that starts it, so it must not hold that job's context.
        sender = loop.create_task(self._send_all(loop, queue, waiting), context=contextvars.Context())
        self._senders.add(sender)
        sender.add_done_callback(self._senders.discard)

    async def _send_all(self, loop: asyncio.AbstractEventLoop, queue: str, waiting: _Waiting[T, R]) -> None:
        try:
            while count := len(waiting):
                if count >= _OVERLAP_FROM and waiting.senders < self._depth():
                    count //= 2
                    self._start_sender(loop, queue, waiting)
                asked = waiting[:count]
                del waiting[:count]
                for some in slices_by_size(asked, lambda each: self._size(each[0])):
                    await self._send(queue, some)
                # Those who have just been answered may have their next entry at once.
                await asyncio.sleep(0)
        finally:
            waiting.senders -= 1
            if not waiting.senders:
                del self._waiting[loop, queue]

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
