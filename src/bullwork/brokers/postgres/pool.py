"""The few connections that all of a process's threads and event loops share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from psycopg.errors import ConnectionTimeout, OperationalError

from bullwork.brokers.postgres.link import Link, ServerError, Silence
from bullwork.support import native
from bullwork.support.bridge import PerLoop, is_blocking

T = TypeVar("T")


class _BlockingSlots:
    """A semaphore that a signal handler may use in the middle of another call. That would deadlock `threading`'s."""

    def __init__(self) -> None:
        self._free: SimpleQueue[bool] = SimpleQueue()
        self.release()

    def acquire(self) -> bool:
        return self._free.get()

    def release(self) -> None:
        self._free.put(True)


class _Callers:
    """One event loop, or all sync callers together."""

    def __init__(self, slots: Any) -> None:
        self.slots = slots
        #: Those that have a slot, and those that wait for one.
        self.count = 0
        self.borrowed = 0


class Pool:
    """Each kind of caller may always use one connection, so none can be starved by another that it is itself holding
    up, and no handler can hold up a renewal. Beyond that, they borrow from `spare` more."""

    def __init__(self, connect: Callable[[], Awaitable[Link]], spare: int) -> None:
        self._connect = connect
        self._spare = spare
        self._lock = native.reentrant_lock()
        self._idle: list[Link] = []
        self._generation = 0
        self._silences = 0
        self._blocking = _Callers(_BlockingSlots())
        self._loops = PerLoop(lambda: _Callers(asyncio.Semaphore()), self._take_back)

    async def use(self, work: Callable[[Link], Awaitable[T]]) -> T:
        blocking, silences = is_blocking(), self._silences
        callers = self._blocking if blocking else self._loops.get()
        has_slot = False
        self._enter(callers)
        try:
            has_slot = callers.slots.acquire() if blocking else await callers.slots.acquire()
            # Otherwise a crowd of callers would wait out a dead server one after another.
            if self._silences != silences:
                raise Silence("no reply")
            try:
                return await self._use(work)
            except (Silence, ConnectionTimeout):
                self._silences = max(self._silences, silences + 1)
                raise
        finally:
            self._leave(callers, has_slot)

    def drop_connections(self) -> None:
        """Those that are in use are closed when their calls end."""
        self._generation += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    async def _use(self, work: Callable[[Link], Awaitable[T]]) -> T:
        generation, is_intact = self._generation, False
        try:
            link = self._idle.pop()
        except IndexError:
            link = None
        link = link or await self._connect()
        try:
            result = await work(link)
            is_intact = True
            return result
        except ServerError:
            is_intact = link.is_reusable()
            raise
        except OperationalError:
            self.drop_connections()  # What cut this one has probably cut the others.
            raise
        finally:
            if is_intact and generation == self._generation:
                self._idle.append(link)
            else:
                link.close()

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
            # Last, so that a signal handler's call never counts on a slot that this one still holds.
            callers.count -= 1

    async def _take_back(self, callers: _Callers) -> None:
        with self._lock:
            self._spare, callers.borrowed = self._spare + callers.borrowed, 0
