"""The few connections that all of a process's threads and event loops share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from psycopg.errors import ConnectionTimeout, OperationalError

from bullwork.brokers.postgres.connection import Connection, NoReply, ServerError
from bullwork.support import native
from bullwork.support.bridge import PerLoop, is_blocking

T = TypeVar("T")


class _BlockingSlots:
    """A semaphore that a signal handler may use in the middle of another call. `threading.Semaphore` could deadlock."""

    def __init__(self) -> None:
        self._free: SimpleQueue[bool] = SimpleQueue()
        self.release()

    def acquire(self) -> bool:
        return self._free.get()

    def release(self) -> None:
        self._free.put(True)


class _Callers:
    """The calls of one event loop, or of all sync callers together. A slot is the right to use one connection."""

    def __init__(self, slots: Any) -> None:
        self.slots = slots
        #: The calls that have a slot or are waiting for one.
        self.count = 0
        #: The spare slots that they have, in addition to their own one.
        self.borrowed = 0


class Pool:
    """Each event loop may always use one connection, and so may the sync callers together.

    So no caller waits for a connection that is held by a loop which it is itself blocking, and no handler can hold up
    the renewal of leases. Calls that overlap borrow from `spare` further connections.
    """

    def __init__(self, connect: Callable[[], Awaitable[Connection]], spare: int) -> None:
        self._connect = connect
        self._spare = spare
        self._lock = native.reentrant_lock()
        self._idle: list[Connection] = []
        self._generation = 0
        self._timeouts = 0
        self._blocking = _Callers(_BlockingSlots())
        self._loops = PerLoop(lambda: _Callers(asyncio.Semaphore()), self._take_back)

    async def use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        blocking, timeouts = is_blocking(), self._timeouts
        callers = self._blocking if blocking else self._loops.get()
        has_slot = False
        self._enter(callers)
        try:
            has_slot = callers.slots.acquire() if blocking else await callers.slots.acquire()
            # Another call has timed out meanwhile. Without this, each waiting call would wait out the timeout in turn.
            if self._timeouts != timeouts:
                raise NoReply("no reply")
            try:
                return await self._use(work)
            except (NoReply, ConnectionTimeout):
                self._timeouts = max(self._timeouts, timeouts + 1)
                raise
        finally:
            self._leave(callers, has_slot)

    def drop_connections(self) -> None:
        """Closes the idle connections. Those that are in use are closed when their calls end."""
        self._generation += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    async def _use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        generation, is_intact = self._generation, False
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = None
        connection = connection or await self._connect()
        try:
            result = await work(connection)
            is_intact = True
            return result
        except ServerError:
            is_intact = connection.is_reusable()
            raise
        except OperationalError:
            self.drop_connections()  # Whatever broke this connection has probably broken the others.
            raise
        finally:
            if is_intact and generation == self._generation:
                self._idle.append(connection)
            else:
                connection.close()

    def _enter(self, callers: _Callers) -> None:
        with self._lock:
            callers.count += 1
            if borrows := callers.count > 1 + callers.borrowed and self._spare > 0:
                self._spare, callers.borrowed = self._spare - 1, callers.borrowed + 1
        if borrows:
            callers.slots.release()

    def _leave(self, callers: _Callers, has_slot: bool) -> None:
        with self._lock:
            if has_slot and callers.borrowed >= (callers.count - 1 or 1):
                self._spare, callers.borrowed = self._spare + 1, callers.borrowed - 1
            elif has_slot:
                callers.slots.release()
            # This comes last, so that a signal handler's call never counts on a slot that this call still holds.
            callers.count -= 1

    async def _take_back(self, callers: _Callers) -> None:
        with self._lock:
            self._spare, callers.borrowed = self._spare + callers.borrowed, 0
