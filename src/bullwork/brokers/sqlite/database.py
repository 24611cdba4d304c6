"""One SQLite database as a process sees it: which connection and thread a call uses, retries, and forks."""

from __future__ import annotations

import asyncio
import atexit
import os
import random
import sqlite3
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident

from bullwork.brokers.contracts.schema import Migrated, Schema
from bullwork.brokers.sqlite.changes import Commits, NextVersion, Notifier, Version
from bullwork.brokers.sqlite.connection import LazyConnection, T, Work
from bullwork.brokers.sqlite.schema import MIGRATIONS
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.support import bridge, native

LOCK_TIMEOUT = 30.0

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_REFUSED = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)
_INTERRUPTED = (
    "A signal handler has interrupted a SQLite transaction, and cannot make a call of its own until that has ended. "
    "Have the handler set a flag or start a thread, and make the call from there."
)


class Database(Schema):
    """A file, or with no path a private database in memory."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.commits = Commits(path)
        self.broadcasts = Notifier()
        #: For writes that nobody in this process waits for, so that they wake no worker.
        self.unwatched = Notifier()
        self._writer = LazyConnection(path)
        # A file has three connections, so that a read never waits for a commit, nor a peek for a long listing.
        self._reader = LazyConnection(path) if path else self._writer
        self._peeker = LazyConnection(path) if path else self._writer
        self._connections = list(dict.fromkeys((self._writer, self._reader, self._peeker)))
        with _forking:
            _databases.add(self)

    async def write(self, work: Work[T], notifier: Notifier | None = None, *, sync: bool = True) -> T:
        """Runs `work` in a transaction, and again if the file was busy. With `sync`, it is on disk when this returns.

        If it changed anything, `notifier` is told, which by default is `commits`.
        """

        def transact() -> T:
            db = self._writer.connect()
            self._writer.set_sync(sync)
            before = db.total_changes
            value = self._writer.write(work)
            if db.total_changes != before:
                if notifier is None:
                    self.commits.tell_other_processes()
                (notifier or self.commits).notify()
            return value

        return await self._run(self._writer, transact)

    async def read(self, work: Work[T]) -> T:
        return await self._run(self._reader, lambda: self._reader.read(work))

    @property
    def can_read_at_once(self) -> bool:
        """A read waits for no writer. It can wait for another read, or for the file to be set up."""
        return self._reader.db is not None and not self._reader.lock.locked()

    def peek(self, work: Work[T], otherwise: T) -> T:
        """Makes a small read in the calling thread, and returns `otherwise` if the file is busy or cannot be read.

        The answer is only a hint, because this read is not protected by the locks of locks.py.
        """
        try:
            return _use(self._peeker, lambda: work(self._peeker.connect()))
        except (sqlite3.Error, OSError, BrokerRefused):
            return otherwise

    def version(self) -> Version:
        """Differs after a commit by any process."""
        if self.path is None:
            return self.commits.count, None
        seen = self.peek(lambda db: db.execute("PRAGMA data_version").fetchone(), object())
        return self.commits.count, (seen, self._peeker.times_opened)

    def watching(self) -> AbstractContextManager[NextVersion]:
        """Enter this before reading `version()`, or a commit in between is noticed only at the next poll."""
        return self.commits.watching(self.version)

    async def migrate(self) -> Migrated:
        self.close()
        found_version = await self.write(lambda db: self._writer.found_version)
        return Migrated(f"SQLite {self.path}", found_version, MIGRATIONS.latest)

    def close(self) -> None:
        for connection in self._connections if self.path else ():
            # A signal handler leaves open the connection that it has interrupted. That one is closed at exit.
            if (get_ident(), connection) not in _in_use:
                with connection.lock:
                    connection.disconnect()

    async def _run(self, connection: LazyConnection, transact: Callable[[], T]) -> T:
        """An async caller's transaction moves to the connection's thread, so that the disk never blocks a loop."""
        deadline = time.monotonic() + LOCK_TIMEOUT
        if not bridge.is_blocking():
            # Under gevent a pool's threads are greenlets, which would gain nothing and can hang its loop.
            if self.path and not native.gevent():
                try:
                    future = connection.thread.submit(
                        lambda: bridge.run_blocking(self._retry(connection, transact, deadline))
                    )
                except RuntimeError:
                    pass  # Pools refuse work once the main thread has ended, though other threads carry on.
                else:
                    return await asyncio.wrap_future(future)
            await asyncio.sleep(0)
        return await self._retry(connection, transact, deadline)

    async def _retry(self, connection: LazyConnection, transact: Callable[[], T], deadline: float) -> T:
        # SQLite's own busy handler backs off to 100 ms, which starves a process that competes with busy ones.
        while True:
            try:
                return _use(connection, transact)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT):
                    raise
                if code not in _BUSY or time.monotonic() > deadline:
                    raise self._unavailable(code, error) from error
            except OSError as error:
                if error.errno is None:
                    raise  # No system call raised this. It may be a signal handler's TimeoutError, for example.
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


#: Each thread that holds a connection's lock, or is waiting to, with that connection. A thread can make a second call
#: meanwhile only from a signal handler, and must not then wait for anything that needs the lock.
_in_use: set[tuple[int, LazyConnection]] = set()


def _use(connection: LazyConnection, action: Callable[[], T]) -> T:
    if (use := (get_ident(), connection)) in _in_use:
        raise BrokerRefused(_INTERRUPTED)
    try:
        _in_use.add(use)
        if connection.db is None or connection.is_stale():
            _close_stale_connections()
        with connection.lock:
            return action()
    finally:
        _in_use.discard(use)


def _refuse_to_wait_in_a_transaction() -> None:
    if _in_use and get_ident() in [thread for thread, _ in _in_use.copy()]:
        raise BrokerRefused(_INTERRUPTED)


bridge.checks_before_waiting.append(_refuse_to_wait_in_a_transaction)

# SQLite keeps its file locks in process memory. A child that inherited an open connection would believe it
# holds locks that it does not, and could corrupt the file, so no connection is open at a fork.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = native.reentrant_lock()
_locked_for_fork: list[LazyConnection] = []


def _connections_to_files() -> list[LazyConnection]:
    with _forking:
        return [connection for database in list(_databases) if database.path for connection in database._connections]


def _close_stale_connections() -> None:
    """Closes every app's connections to files that have been deleted. Otherwise SQLite would give a new connection the
    WAL index that a stale one still has open."""
    for connection in _connections_to_files():
        if connection.is_stale():
            with connection.lock:
                if connection.is_stale():
                    connection.disconnect()


@atexit.register
def _close_all() -> None:
    """Closing moves the WAL into the main file. It is done here too, since an app may never be garbage-collected."""
    for connection in _connections_to_files():
        if connection.lock.acquire(timeout=1):
            try:
                connection.disconnect()
            finally:
                connection.lock.release()


def _before_fork() -> None:
    _forking.acquire()
    for database in _databases:
        for connection in database._connections:
            connection.lock.acquire()
            _locked_for_fork.append(connection)
            if database.path:
                connection.disconnect()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().lock.release()
    _forking.release()


def _in_child() -> None:
    for database in _databases:
        database.commits.forget_waiters()
        database.broadcasts.forget_waiters()
    for connection in _locked_for_fork:
        connection.replace_thread()
    _in_use.clear()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
