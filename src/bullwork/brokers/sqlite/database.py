"""One SQLite database as a process sees it: waiting for locks, forks, and noticing changes."""

from __future__ import annotations

import asyncio
import atexit
import os
import random
import sqlite3
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident
from typing import TypeVar

from bullwork.brokers.contracts.schema import Migrated, Schema
from bullwork.brokers.sqlite.lane import Lane, Work
from bullwork.brokers.sqlite.schema import MIGRATIONS
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.support import bridge, native

T = TypeVar("T")

LOCK_TIMEOUT = 30.0
#: SQLite cannot tell another process about a commit, so waiters ask this often. One look takes microseconds.
POLL_INTERVAL = 0.004

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_REFUSED = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)
_INTERRUPTED = (
    "A signal handler has interrupted a SQLite transaction, and cannot make a call of its own until that has ended. "
    "Have the handler set a flag or start a thread, and make the call from there."
)


class Notifier:
    """Wakes waiters on any loop, from any thread."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in self._waiters.copy():
            bridge.call_soon_on(waiter.get_loop(), _wake, waiter)

    async def wait(self, seen: int, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout, _wake, waiter)
        self._waiters.add(waiter)
        try:
            if self.count == seen:
                await waiter
        finally:
            self._waiters.discard(waiter)
            timer.cancel()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Database(Schema):
    """A file, or with no path a private database in memory."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.commits = Notifier()
        self.broadcasts = Notifier()
        self._writer = Lane(path)
        # A file has three connections, so that reading never waits for a commit or a long listing.
        self._reader = Lane(path) if path else self._writer
        self._peeker = Lane(path) if path else self._writer
        self._lanes = list(dict.fromkeys((self._writer, self._reader, self._peeker)))
        with _forking:
            _databases.add(self)

    async def write(self, work: Work[T], notifier: Notifier | None = None, *, sync: bool = True) -> T:
        """Runs `work` in a transaction, which with `sync` is on disk when this returns. It may be run again."""

        def transact() -> T:
            db = self._writer.connect()
            self._writer.set_sync(sync)
            before = db.total_changes
            value = self._writer.write(work)
            if db.total_changes != before:
                (notifier or self.commits).notify()
            return value

        return await self._run(self._writer, transact)

    async def read(self, work: Work[T]) -> T:
        return await self._run(self._reader, lambda: self._reader.read(work))

    def peek(self, work: Work[T], otherwise: T) -> T:
        """A small read in the calling thread, for hints. It gives up rather than wait, and has only SQLite's locks."""
        lane = self._peeker
        if lane.connection is None:
            _let_go_of_deleted_files()
        try:
            lane.users.add(get_ident())
            with lane.lock:
                return work(lane.connect())
        except (sqlite3.Error, OSError):
            return otherwise
        finally:
            lane.users.discard(get_ident())

    def version(self) -> tuple[int, object]:
        """Differs after a commit by any process."""
        if self.path is None:
            return self.commits.count, None
        seen = self.peek(lambda db: db.execute("PRAGMA data_version").fetchone(), object())
        return self.commits.count, (seen, self._peeker.connections_made)

    async def changed(self, version: tuple[int, object], timeout: float) -> None:
        """Returns once `version()` differs, or after `timeout`."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            await self.commits.wait(version[0], min(left, POLL_INTERVAL) if self.path else left)
            if self.version() != version:
                return

    async def migrate(self) -> Migrated:
        self.close()
        found_version = await self.write(lambda db: self._writer.found_version)
        return Migrated(f"SQLite {self.path}", found_version, MIGRATIONS.latest)

    def close(self) -> None:
        if self.path:
            for lane in self._lanes:
                with lane.lock:
                    lane.disconnect()

    async def _run(self, lane: Lane, transact: Callable[[], T]) -> T:
        deadline = time.monotonic() + LOCK_TIMEOUT
        if not bridge.is_blocking():
            # Under gevent a pool's threads are greenlets, which would gain nothing and can hang its loop.
            if self.path and not native.gevent():
                try:
                    future = lane.thread.submit(lambda: bridge.run_blocking(self._retry(lane, transact, deadline)))
                except RuntimeError:
                    pass  # Pools refuse work once the main thread has ended, though other threads carry on.
                else:
                    return await asyncio.wrap_future(future)
            await asyncio.sleep(0)
        return await self._retry(lane, transact, deadline)

    async def _retry(self, lane: Lane, transact: Callable[[], T], deadline: float) -> T:
        # SQLite's own busy handler backs off to 100 ms, which starves a process that competes with busy ones.
        if (thread := get_ident()) in lane.users:
            raise BrokerRefused(_INTERRUPTED)  # It would wait for itself.
        while True:
            try:
                try:
                    lane.users.add(thread)
                    if lane.connection is None or lane.is_stale():
                        _let_go_of_deleted_files()
                    with lane.lock:
                        return transact()
                finally:
                    lane.users.discard(thread)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT):
                    raise
                if code not in _BUSY or time.monotonic() > deadline:
                    raise self._unavailable(code, error) from error
            except OSError as error:
                if error.errno is None:
                    raise  # Not from a lock file. A signal handler may raise TimeoutError, say.
                raise self._unavailable(sqlite3.SQLITE_CANTOPEN, error) from error
            await bridge.sleep(random.uniform(0.0002, 0.002))

    def _unavailable(self, code: int, error: Exception) -> BrokerUnavailable:
        if code in _REFUSED:
            return BrokerRefused(
                f"Cannot use {self.path} as a SQLite database: {error}. Check that the path names a "
                "database or a new file, in a folder that exists and that this user may write to."
            )
        if code in _BUSY:
            return BrokerUnavailable(
                f"{self.path} has been locked for {LOCK_TIMEOUT:g} s. Another process may be frozen, or a transaction "
                "is open on that file. If it is your own, enqueue with connection= inside it, and make any other call "
                "after it commits."
            )
        return BrokerUnavailable(f"Cannot write {self.path}: {error}. Check the disk and its free space.")


# SQLite keeps its file locks in process memory. A child that inherited an open connection would believe it
# holds locks that it does not, and could corrupt the file, so no connection is open at a fork.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = native.lock()
_stopped: list[Lane] = []


def _file_lanes() -> list[Lane]:
    with _forking:
        return [lane for database in _databases if database.path for lane in database._lanes]


def _let_go_of_deleted_files() -> None:
    """Closes every app's connections to files that have been deleted. Otherwise SQLite would give a new connection the
    WAL index that a stale one still has open."""
    for lane in _file_lanes():
        if lane.is_stale():
            with lane.lock:
                if lane.is_stale():
                    lane.disconnect()


@atexit.register
def _close_all() -> None:
    """Leaves every job in the file itself, even if a background thread keeps an app from being finalised."""
    for lane in _file_lanes():
        if lane.lock.acquire(timeout=1):
            try:
                lane.disconnect()
            finally:
                lane.lock.release()


def _before_fork() -> None:
    _forking.acquire()
    for database in _databases:
        for lane in database._lanes:
            lane.lock.acquire()
            _stopped.append(lane)
            if database.path:
                lane.disconnect()


def _after_fork() -> None:
    while _stopped:
        _stopped.pop().lock.release()
    _forking.release()


def _in_child() -> None:
    for database in _databases:
        database.commits._waiters.clear()
        database.broadcasts._waiters.clear()
    for lane in _stopped:
        lane.thread = ThreadPoolExecutor(1, "bullwork-sqlite")
        lane.users.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
