"""Stores together the jobs that many coroutines or threads enqueue one by one.

While callers are few, each goes straight to the broker. Beyond that they share round trips and commits: whatever
gathers during one batch is the next batch. No caller ever sends another's job. A separate task does, on the callers'
loop or, for sync callers, on the background loop. So a caller that is cancelled or interrupted at any point, or a
signal handler that enqueues in the middle of a call, leaves nothing undone that others wait for.
"""

from __future__ import annotations

import asyncio
import copy
import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextvars import Context
from typing import TypeAlias

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Broker
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.model.message import Message
from bullwork.support import native
from bullwork.support.bridge import io_loop, is_blocking, is_on_a_loop, on_io_loop

#: Up to this many callers are served faster side by side. A thread pays more to join a batch, as it must be woken.
FEW_COROUTINES, FEW_THREADS = 2, 8
#: A larger job gains little from a batch, and would keep the others in it waiting.
LARGEST_JOB = 64 * 1024
#: A slow batch holds up the next for only this long. In an outage, each call so fails about as soon as it would alone.
PATIENCE = 0.1

#: True if the job is stored, False if its caller must send it alone, or the outage that its batch met.
_Outcome: TypeAlias = bool | BrokerUnavailable


class _ThreadFuture:
    """The part of a future that a batch uses, for a thread to wait on. A concurrent future costs as much as the job."""

    __slots__ = ("_is_done", "_outcome", "_ready")

    def __init__(self) -> None:
        self._is_done = False
        self._ready = native.lock()
        self._ready.acquire()

    def done(self) -> bool:
        return self._is_done

    def cancel(self) -> None:
        self._is_done = True

    def set_result(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        self._ready.release()

    def result(self) -> _Outcome:
        self._ready.acquire()
        return self._outcome


_Call: TypeAlias = "tuple[Message, asyncio.Future[_Outcome] | _ThreadFuture]"


class _Sender:
    """Sends one queue's batches. Any thread may add a job. All else happens on the loop, so nothing is locked."""

    def __init__(self, broker: Broker, loop: asyncio.AbstractEventLoop) -> None:
        self._broker = broker
        self._loop = loop
        self._waiting: deque[_Call] = deque()
        self._is_running = False
        #: The batch that the next one waits for.
        self._latest: asyncio.Task[object] | None = None

    def add(self, message: Message) -> asyncio.Future[_Outcome]:
        future: asyncio.Future[_Outcome] = self._loop.create_future()
        self._waiting.append((message, future))
        if not self._is_running:
            self._start()
        return future

    async def send(self, message: Message) -> _Outcome:
        return await self.add(message)

    def send_blocking(self, message: Message) -> _Outcome:
        future = _ThreadFuture()
        try:
            self._waiting.append((message, future))
            if not self._is_running:
                self._loop.call_soon_threadsafe(self._start)
            return future.result()
        finally:
            future.cancel()

    def _start(self) -> None:
        if not self._is_running:
            self._is_running = True
            # One turn of the loop later, so that the coroutines that are ready to run can join. The empty context
            # keeps a batch out of the trace of whichever caller came first.
            self._loop.call_soon(self._send_next, context=Context())

    def _send_next(self) -> None:
        # Cleared before looking, since a thread adds its job first and reads this second.
        self._is_running = False
        if not (batch := self._take_batch()):
            return
        self._is_running = True
        task = self._latest = self._loop.create_task(self._store([message for message, _ in batch]))
        _in_flight.add(task)
        timer = self._loop.call_later(PATIENCE, self._move_on, task)

        def finish(_: object) -> None:
            timer.cancel()
            _in_flight.discard(task)
            outcome = _outcome_of(task)
            for _, future in batch:
                if not future.done():
                    future.set_result(outcome)
            self._move_on(task)

        task.add_done_callback(finish)

    async def _store(self, messages: list[Message]) -> object:
        return await self._broker.enqueue(messages)

    def _move_on(self, task: asyncio.Task[object]) -> None:
        if task is self._latest:
            self._latest = None
            self._loop.call_soon(self._send_next)

    def _take_batch(self) -> list[_Call]:
        batch: list[_Call] = []
        waiting, size = self._waiting, 0
        while waiting and len(batch) < MAX_BATCH and size < MAX_BATCH_BYTES:
            message, future = call = waiting.popleft()
            if not future.done():  # Otherwise its caller has given up.
                batch.append(call)
                size += len(message.data)
        return batch


def _outcome_of(task: asyncio.Task[object]) -> _Outcome:
    """Any failure but an outage may be due to one job, so each caller then tries alone. An id is stored only once."""
    if task.cancelled():
        return False
    error = task.exception()
    if isinstance(error, BrokerUnavailable) and not isinstance(error, BrokerRefused):
        return error
    return error is None


class _Callers:
    """Those that are enqueuing to one queue now: the coroutines of one loop, or all sync callers."""

    count = 0
    sender: _Sender | None = None


# A race between threads can at worst give a queue two entries in turn, and each of those sends its own jobs.
_callers: dict[tuple[Broker, str, asyncio.AbstractEventLoop | None], _Callers] = {}
# A loop keeps only weak references to its tasks.
_in_flight: set[asyncio.Task[object]] = set()
os.register_at_fork(after_in_child=_callers.clear)


class Batching:
    """Stands in for a broker, for jobs with a new id and no dedupe key. Others could make a batch wait for a lock
    that a user's transaction holds, and may not be safe to send again."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        broker, message = self._broker, messages[0]
        if len(messages) > 1 or len(message.data) > LARGEST_JOB:
            return await broker.enqueue(messages)
        loop = None if is_blocking() else asyncio.get_running_loop()
        key = (broker, message.queue, loop)
        if (callers := _callers.get(key)) is None:
            callers = _callers[key] = _Callers()
        callers.count += 1
        try:
            are_few = callers.count <= (FEW_THREADS if loop is None else FEW_COROUTINES)
            if are_few or (sender := callers.sender or self._new_sender(callers, loop)) is None:
                outcome: _Outcome = False
            elif loop is not None:
                outcome = await sender.add(message)
            elif is_on_a_loop():
                outcome = False  # It could be the sender's own loop, which this call holds up.
            elif native.gevent():
                outcome = await on_io_loop(sender.send(message))
            else:
                outcome = sender.send_blocking(message)
            if outcome is True:
                return {}
            if outcome is False:
                return await broker.enqueue(messages)
            # Each caller adds its own traceback, and what it had enqueued.
            raise copy.copy(outcome) from outcome.__cause__
        finally:
            callers.count -= 1
            if not callers.count:
                _callers.pop(key, None)

    def _new_sender(self, callers: _Callers, loop: asyncio.AbstractEventLoop | None) -> _Sender | None:
        try:
            callers.sender = _Sender(self._broker, loop or io_loop())
        except (RuntimeError, OSError):
            return None  # The process is exiting, or has no thread or file descriptor to spare.
        return callers.sender
