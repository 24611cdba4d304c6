"""Connections to one SQLite database: transactions, waiting for locks, forks, and noticing changes."""

from __future__ import annotations

import asyncio
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from bullwork.bridge import is_blocking
from bullwork.errors import BrokerRefused, BrokerUnavailable, IncompatibleStore

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

SCHEMA_VERSION = 1
LOCK_TIMEOUT = 30.0
#: SQLite cannot tell another process about a commit, so waiters ask this often. One look takes microseconds.
POLL_INTERVAL = 0.004

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_REFUSED = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)


class Signal:
    """Wakes waiters on any loop, from any thread."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in self._waiters.copy():
            with suppress(RuntimeError):  # Its loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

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


class _Lane:
    """A connection, used by one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        #: Of the file that the connection has open.
        self.inode: int | None = None
        self.thread = ThreadPoolExecutor(1, "bullwork-sqlite")

    def disconnect(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None

    __del__ = disconnect


class Database:
    """A file, or with no path a private database in memory."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.commits = Signal()
        self.broadcasts = Signal()
        self._writer = _Lane()
        # A file has three connections, so that reading never waits for a commit or a long listing.
        self._reader = _Lane() if path else self._writer
        self._peeker = _Lane() if path else self._writer
        self._lanes = list(dict.fromkeys((self._writer, self._reader, self._peeker)))
        self._connections_made = 0
        with _forking:
            _databases.add(self)

    async def write(self, work: Work[T], signal: Signal | None = None) -> T:
        """Runs `work` in a transaction that is on disk when this returns. It may be run again."""
        return await self._run(self._writer, "BEGIN IMMEDIATE", work, signal or self.commits)

    async def read(self, work: Work[T]) -> T:
        return await self._run(self._reader, "BEGIN", work, None)

    def peek(self, work: Work[T], otherwise: T) -> T:
        """A small read in the calling thread, for hints. It gives up rather than wait."""
        lane = self._peeker
        with lane.lock:
            try:
                return work(lane.connection or self._connect(lane))
            except sqlite3.Error:
                return otherwise

    def version(self) -> tuple[int, object]:
        """Differs after a commit by any process."""
        if self.path is None:
            return self.commits.count, None
        seen = self.peek(lambda db: db.execute("PRAGMA data_version").fetchone(), object())
        return self.commits.count, (seen, self._connections_made)

    async def changed(self, version: tuple[int, object], timeout: float) -> None:
        """Returns once `version()` differs, or after `timeout`."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            await self.commits.wait(version[0], min(left, POLL_INTERVAL) if self.path else left)
            if self.version() != version:
                return

    def close(self) -> None:
        if self.path:
            for lane in self._lanes:
                with lane.lock:
                    lane.disconnect()

    async def _run(self, lane: _Lane, begin: str, work: Work[T], signal: Signal | None) -> T:
        deadline = time.monotonic() + LOCK_TIMEOUT
        if not is_blocking():
            if self.path:
                try:
                    future = lane.thread.submit(self._retry, lane, begin, work, signal, deadline)
                except RuntimeError:
                    pass  # Pools refuse work once the main thread has ended, though other threads carry on.
                else:
                    return await asyncio.wrap_future(future)
            await asyncio.sleep(0)
        return self._retry(lane, begin, work, signal, deadline)

    def _retry(self, lane: _Lane, begin: str, work: Work[T], signal: Signal | None, deadline: float) -> T:
        self._let_go_of_deleted_file()
        # SQLite's own busy handler backs off to 100 ms, which starves a process that competes with busy ones.
        while True:
            try:
                with lane.lock:
                    return self._transact(lane.connection or self._connect(lane), begin, work, signal)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
                if code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT):
                    raise
                if code not in _BUSY or time.monotonic() > deadline:
                    raise self._unavailable(code, error) from error
            time.sleep(random.uniform(0.0002, 0.002))

    def _let_go_of_deleted_file(self) -> None:
        """An open connection would carry on in a file that nobody else can reach, and lose what it wrote there."""
        if self.path:
            inode = _inode(self.path)
            if any(lane.connection is not None and lane.inode != inode for lane in self._lanes):
                self.close()

    def _transact(self, db: sqlite3.Connection, begin: str, work: Work[T], signal: Signal | None) -> T:
        before = db.total_changes
        try:
            db.execute(begin)
            value = work(db)
            db.execute("COMMIT")
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")
        if signal is not None and db.total_changes != before:
            signal.notify()
        return value

    def _connect(self, lane: _Lane) -> sqlite3.Connection:
        db = sqlite3.connect(self.path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False)
        # By default, one cell that is not UTF-8 fails the whole query.
        db.text_factory = partial(str, encoding="utf-8", errors="replace")
        try:
            # The version comes first, so that a newer file is refused before anything in it changes.
            is_new = self._is_new(db)
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "fullfsync=ON", "foreign_keys=ON"):
                db.execute(f"PRAGMA {pragma}")
            db.execute(f"PRAGMA journal_size_limit={64 * 1024 * 1024}")
            if is_new:
                self._transact(db, "BEGIN IMMEDIATE", self._create_schema, None)
        except BaseException:
            db.close()
            raise
        self._connections_made += 1
        lane.inode, lane.connection = _inode(self.path) if self.path else None, db
        return db

    def _is_new(self, db: sqlite3.Connection) -> bool:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'bullwork_schema'").fetchall():
            return True
        [(version,)] = db.execute("SELECT version FROM bullwork_schema").fetchall()
        if version > SCHEMA_VERSION:
            raise IncompatibleStore(
                f"{self.path} has schema version {version}, and this bullwork knows only up to "
                f"{SCHEMA_VERSION}. Upgrade bullwork. The file was not changed."
            )
        return False

    def _create_schema(self, db: sqlite3.Connection) -> None:
        if self._is_new(db):
            # Not executescript(), which would commit first and let two processes both create it.
            for statement in Path(__file__).with_name("schema.sql").read_text("utf-8").split(";\n"):
                db.execute(statement)
            db.execute("INSERT INTO bullwork_schema VALUES (?)", (SCHEMA_VERSION,))

    def _unavailable(self, code: int, error: Exception) -> BrokerUnavailable:
        if code in _REFUSED:
            return BrokerRefused(
                f"Cannot use {self.path} as a SQLite database: {error}. Check that the path names a "
                "database or a new file, in a folder that exists and that this user may write to."
            )
        if code in _BUSY:
            return BrokerUnavailable(
                f"Another process has kept {self.path} locked for {LOCK_TIMEOUT:g} s. It may be frozen, "
                "or have left a transaction open."
            )
        return BrokerUnavailable(f"Cannot write {self.path}: {error}. Check the disk and its free space.")


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


# SQLite keeps its file locks in process memory. A child that inherited an open connection would believe it
# holds locks that it does not, and could corrupt the file, so no connection is open at a fork.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()
_stopped: list[_Lane] = []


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
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
