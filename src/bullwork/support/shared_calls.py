"""Lets many coroutines or threads share calls to a store. The items that arrive during one batch form the next batch.

Nothing waits to fill a batch. Batches are sent by a separate task, on the callers' loop or, for sync callers, on the
background loop. Since no caller sends another's item, one that is cancelled or interrupted at any point leaves nothing
undone that the others are waiting for.
"""

from __future__ import annotations

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident, main_thread
from typing import Any, Generic, TypeAlias, TypeVar

from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.support import native
from bullwork.support.bridge import fork_count, io_loop, is_blocking, is_on_a_loop, on_io_loop

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
R = TypeVar("R")

#: The longest that a slow batch holds up the next one. So in an outage, each call fails about as soon as it would
#: alone.
PATIENCE = 0.1
#: A batch of at least this size may be sent in two halves, so that the store works on one while the other's callers
#: run.
OVERLAP_FROM = 32

# In place of a result: the caller must send its item itself.
_SEND_ALONE: Any = object()


@dataclass
class SharedCalls(Generic[K, T, R]):
    """Items with the same key may share a call. An item must be safe to send twice."""

    #: Returns a result for each item.
    send: Callable[[K, Sequence[T]], Awaitable[Sequence[R]]]
    most_items: int
    most_bytes: int
    #: Up to this many callers at once make calls of their own.
    few_coroutines: int
    few_threads: int
    #: Whether an item is still sent if its caller has given up while it waited for a batch.
    sends_abandoned: bool = False
    #: How many batches are worth having in flight.
    depth: Callable[[], int] = lambda: 1
    # By key, and by loop or, for sync callers, by process. A race between threads can at worst give a key two entries
    # in turn, and each of those sends its own items.
    _callers: dict[tuple[K, asyncio.AbstractEventLoop | int], _Callers] = field(default_factory=dict)

    async def call(self, key: K, item: T, size: int = 0) -> R:
        """Sends the item, alone or in a batch, and returns its result. `size` counts towards `most_bytes`."""
        loop = None if is_blocking() else asyncio.get_running_loop()
        if (callers := self._callers.get(group := (key, loop or fork_count()))) is None:
            callers = self._callers[group] = _Callers()
        callers.count += 1
        try:
            result: R = _SEND_ALONE
            if loop is not None:
                if callers.count > self.few_coroutines:
                    result = await (callers.sender or self._new_sender(callers, key, loop)).add(item, size)
            elif callers.count > self.few_threads and (sender := self._sender_for_thread(callers, key)):
                result = await on_io_loop(sender.wait(item, size)) if native.gevent() else sender.block(item, size)
            if result is _SEND_ALONE:
                return (await self.send(key, (item,)))[0]
            if isinstance(result, BrokerUnavailable):
                # A copy, since each caller adds its own traceback.
                raise copy.copy(result) from result.__cause__
            return result
        finally:
            callers.count -= 1
            if not callers.count:
                self._callers.pop(group, None)

    def _sender_for_thread(self, callers: _Callers, key: K) -> _Sender | None:
        """None if this thread could be holding up the batch that it would wait for."""
        # A signal handler runs in the main thread, perhaps on top of code that holds one of the store's locks.
        if is_on_a_loop() or (get_ident() == main_thread().ident and not native.gevent()):
            return None
        try:
            return callers.sender or self._new_sender(callers, key, io_loop())
        except (RuntimeError, OSError):
            return None  # The process is exiting, or has no thread or file descriptor to spare.

    def _new_sender(self, callers: _Callers, key: K, loop: asyncio.AbstractEventLoop) -> _Sender:
        # The callers on a loop that was closed without cancelling them never leave by themselves.
        for group in list(self._callers):
            if not isinstance(group[1], int) and group[1].is_closed():
                self._callers.pop(group, None)
        sender = callers.sender = _Sender(self, key, loop)
        return sender


class _Callers:
    """The callers that are in a call with one key right now: the coroutines of one loop, or all sync callers."""

    count = 0
    sender: _Sender | None = None


class _ThreadFuture:
    """The part of a future that a batch uses, for a thread to wait on. A concurrent future costs as much as a job."""

    __slots__ = ("_is_done", "_ready", "_result")

    def __init__(self) -> None:
        self._is_done = False
        self._ready = native.lock()
        self._ready.acquire()

    def done(self) -> bool:
        return self._is_done

    def cancel(self) -> None:
        self._is_done = True

    def set_result(self, result: object) -> None:
        self._result, self._is_done = result, True
        self._ready.release()

    def result(self) -> Any:
        self._ready.acquire()
        return self._result


#: An item, its size, and where its result goes.
_Call: TypeAlias = "tuple[Any, int, asyncio.Future[Any] | _ThreadFuture]"


class _Sender:
    """Sends one key's batches. Any thread may add an item. All else happens on the loop, so nothing is locked."""

    def __init__(self, shared: SharedCalls[K, Any, Any], key: K, loop: asyncio.AbstractEventLoop) -> None:
        self._shared = shared
        self._key = key
        self._loop = loop
        self._waiting: deque[_Call] = deque()
        #: Each batch's task, with its PATIENCE timer until that has fired. This also keeps the tasks from being
        #: collected.
        self._in_flight: dict[asyncio.Task[None], asyncio.TimerHandle | None] = {}
        #: How many batches in flight are still within PATIENCE. The next batch waits for these.
        self._current = 0

    def add(self, item: object, size: int) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._waiting.append((item, size, future))
        if not self._current:
            self._start_batch()
        return future

    async def wait(self, item: object, size: int) -> Any:
        return await self.add(item, size)

    def block(self, item: object, size: int) -> Any:
        future = _ThreadFuture()
        try:
            self._waiting.append((item, size, future))
            if not self._current:
                self._loop.call_soon_threadsafe(self._start)
            return future.result()
        finally:
            future.cancel()

    def _start(self) -> None:
        if self._waiting and not self._current:
            self._start_batch()

    def _start_batch(self, *, fills_now: bool = False) -> None:
        """Starts a task that sends a batch.

        The task begins one turn of the loop later. Unless `fills_now` is set, it takes its items only then, so that the
        coroutines which are ready to run can still join.
        """
        batch: list[_Call] = []
        self._current += 1
        if fills_now:
            self._fill(batch)
        # The empty context keeps a batch out of the trace of whichever caller came first.
        loop, context = self._loop, Context()
        task = loop.create_task(self._send_batch(batch), context=context)
        self._in_flight[task] = loop.call_later(PATIENCE, self._run_out_of_patience, task, context=context)
        task.add_done_callback(partial(self._finish, batch), context=context)

    def _fill(self, batch: list[_Call]) -> None:
        shared, waiting = self._shared, self._waiting
        most, room = min(len(waiting), shared.most_items), shared.most_bytes
        if is_halved := most >= OVERLAP_FROM and self._current < shared.depth():
            most //= 2
        while waiting and len(batch) < most and room > 0:
            _, size, future = call = waiting.popleft()
            if shared.sends_abandoned or not future.done():
                batch.append(call)
                room -= size
        if is_halved:
            self._start_batch()

    async def _send_batch(self, batch: list[_Call]) -> None:
        if not batch:
            self._fill(batch)
        if not batch:
            return
        try:
            results = await self._shared.send(self._key, [item for item, _, _ in batch])
        except Exception as error:
            # Any failure but an outage may be due to one item, so each caller then tries alone.
            is_outage = isinstance(error, BrokerUnavailable) and not isinstance(error, BrokerRefused)
            results = [error if is_outage else _SEND_ALONE] * len(batch)
        for (_, _, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
        batch.clear()

    def _finish(self, unanswered: list[_Call], task: asyncio.Task[None]) -> None:
        # A shutdown cancels all tasks, perhaps before they begin, and would not wait for a new one.
        while task.cancelled() and self._waiting:
            unanswered.append(self._waiting.popleft())
        for _, _, future in unanswered:
            if not future.done():
                future.set_result(_SEND_ALONE)
        if timer := self._in_flight.pop(task):
            timer.cancel()
            self._move_on()

    def _run_out_of_patience(self, task: asyncio.Task[None]) -> None:
        self._in_flight[task] = None
        self._move_on()

    def _move_on(self) -> None:
        # Counted down before looking, since a thread adds its item first and reads the count second.
        self._current -= 1
        if self._waiting:
            # The callers that were just answered have added their next items already. Waiting another turn of the loop
            # would merge the two halves of a batch again.
            self._start_batch(fills_now=True)
