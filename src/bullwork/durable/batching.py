"""Lets the jobs of one process share their calls to the store. Nothing waits to fill a batch."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from bullwork.brokers.slicing import slices_by_size
from bullwork.support import native
from bullwork.support.bridge import is_blocking, on_io_loop

T = TypeVar("T")
R = TypeVar("R")


class SharedCalls(Generic[T, R]):
    """What is asked of a queue while one call for it is in flight goes together in the next."""

    def __init__(self, call: Callable[[str, Sequence[T]], Awaitable[Sequence[R]]], size: Callable[[T], int]) -> None:
        self._call = call
        self._size = size
        self._waiting: dict[tuple[asyncio.AbstractEventLoop, str], list[tuple[T, asyncio.Future[R]]]] = {}
        self._senders: set[asyncio.Task[None]] = set()
        self._direct = native.lock()

    def ask(self, queue: str, item: T) -> Awaitable[R]:
        return self._ask_blocking(queue, item) if is_blocking() else self._ask_on_loop(queue, item)

    async def _ask_blocking(self, queue: str, item: T) -> R:
        """One thread at a time makes its own call, which spares a lone job two changes of thread."""

        async def ask() -> R:
            return await self._ask_on_loop(queue, item)

        if self._waiting or self._direct.locked():
            return await on_io_loop(ask())
        with self._direct:
            return (await self._call(queue, [item]))[0]

    def _ask_on_loop(self, queue: str, item: T) -> asyncio.Future[R]:
        loop = asyncio.get_running_loop()
        if (waiting := self._waiting.get((loop, queue))) is None:
            waiting = self._waiting[loop, queue] = []
            # It outlives the job that starts it, so it must not hold that job's context.
            self._senders.add(sender := loop.create_task(self._send_all(loop, queue), context=contextvars.Context()))
            sender.add_done_callback(self._senders.discard)
        waiting.append((item, answer := loop.create_future()))
        return answer

    async def _send_all(self, loop: asyncio.AbstractEventLoop, queue: str) -> None:
        waiting = self._waiting[loop, queue]
        try:
            while asked := waiting.copy():
                waiting.clear()
                for some in slices_by_size(asked, lambda each: self._size(each[0])):
                    await self._send(queue, some)
                # Those who have just been answered may have their next entry at once.
                await asyncio.sleep(0)
        finally:
            del self._waiting[loop, queue]

    async def _send(self, queue: str, asked: list[tuple[T, asyncio.Future[R]]]) -> None:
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
