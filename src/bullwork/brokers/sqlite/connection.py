"""One connection to SQLite: how it is opened, and its transactions."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from operator import methodcaller
from typing import TypeVar

from bullwork.brokers.sqlite import schema
from bullwork.brokers.sqlite.locks import FileLocks, is_at
from bullwork.support import native

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_PRAGMAS = (
    "synchronous=FULL",
    "fullfsync=ON",
    "foreign_keys=ON",
    "temp_store=MEMORY",
    f"journal_size_limit={64 * 1024 * 1024}",
)


class LazyConnection:
    """A connection that opens when it is first used. Hold `lock` for every call but `is_stale`."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.lock = native.lock()
        self.replace_thread()
        self.db: sqlite3.Connection | None = None
        self.times_opened = 0
        #: The schema's version before the latest connection brought it up to date.
        self.found_version = 0
        self._syncs: bool | None = True
        self._file: os.stat_result | None = None
        self._file_locks: FileLocks | None = None

    def replace_thread(self) -> None:
        """The thread runs async callers' transactions. It starts when it is first needed, and a fork loses it."""
        self.thread = ThreadPoolExecutor(1, "bullwork-sqlite")

    def connect(self) -> sqlite3.Connection:
        if self.db is not None:
            return self.db
        db = _open(self.path)
        self.db, self._syncs = db, True
        try:
            self._set_up(db)
        except BaseException:
            self.disconnect()
            raise
        self.times_opened += 1
        return db

    def _set_up(self, db: sqlite3.Connection) -> None:
        self._file = os.stat(self.path) if self.path else None
        # A connection that may only read has nothing to lose, and could not take the locks.
        if self.path and os.access(self.path, os.W_OK, effective_ids=True):
            locks = self._file_locks = FileLocks(self.path)
            with locks.opening():
                if locks.has_journal():
                    with locks.allowing_exclusive_lock():
                        db.execute("PRAGMA schema_version").fetchall()  # Any read rolls the journal back.
                # The version comes first, so that a newer file is refused before anything in it changes.
                is_current = schema.is_current(db, self.path)
                if db.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
                    with locks.allowing_exclusive_lock():
                        db.execute("PRAGMA journal_mode=WAL").fetchall()
                    is_current = schema.is_current(db, self.path)  # This read also opens the WAL.
        else:
            is_current = schema.is_current(db, self.path)
        for pragma in _PRAGMAS:
            db.execute(f"PRAGMA {pragma}").fetchall()
        self.found_version = schema.MIGRATIONS.latest if is_current else schema.version(db)
        if not is_current:
            self.write(partial(schema.bring_up_to_date, path=self.path))

    def set_sync(self, sync: bool) -> None:
        """Without `sync`, a power cut may undo the commits since the last synced one. It cannot damage the file."""
        if sync != self._syncs:
            self._syncs = None  # The setting is unknown if the next line is interrupted.
            self.connect().execute(f"PRAGMA synchronous={'FULL' if sync else 'NORMAL'}")
            self._syncs = sync

    def read(self, work: Work[T]) -> T:
        try:
            return self._transact(work, is_write=False)
        except sqlite3.OperationalError as error:
            # Setting a new file up needs the write lock, which the caller's own transaction may be holding. So this
            # read does without the setting up.
            is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            if not (is_busy and self.db is None and self.path and (db := _open_unprepared(self.path))):
                raise
        with closing(db):
            return work(db)

    def write(self, work: Work[T]) -> T:
        return self._transact(work, is_write=True)

    def _transact(self, work: Work[T], *, is_write: bool) -> T:
        db, locks = self.connect(), self._file_locks
        try:
            if locks is None:
                db.execute("BEGIN IMMEDIATE" if is_write else "BEGIN")
            else:
                (locks.begin_write if is_write else locks.begin_read)(db)
            value = work(db)
            db.execute("COMMIT")
            return value
        finally:
            try:
                if db.in_transaction:
                    db.execute("ROLLBACK")
            finally:
                if locks is not None:
                    (locks.end_write if is_write else locks.end_read)()

    def is_stale(self) -> bool:
        """True if the connection's files have been deleted or replaced, so that whatever it wrote would be lost."""
        file, locks = self._file, self._file_locks
        if self.path is None or file is None:
            return False
        return not is_at(self.path, file) or (locks is not None and locks.has_lost_wal())

    def disconnect(self) -> None:
        db, locks = self.db, self._file_locks
        self.db = self._file = self._file_locks = None
        if db is not None and locks is not None:
            locks.close(db)
        elif db is not None:
            db.close()

    __del__ = disconnect


def _open(path: str | None) -> sqlite3.Connection:
    db = sqlite3.connect(path or ":memory:", timeout=0, isolation_level=None, check_same_thread=False)
    # By default, one cell that is not UTF-8 fails the whole query.
    db.text_factory = methodcaller("decode", "utf-8", "replace")
    return db


def _open_unprepared(path: str) -> sqlite3.Connection | None:
    """A connection for one read of a file that has no tables yet, or is not yet in WAL mode. None for any other file.

    Empty tables in memory stand in for missing ones.
    """
    with ExitStack() as unless_returned:
        db = unless_returned.enter_context(closing(_open(path)))
        db.execute("BEGIN")
        if not schema.version(db):
            schema.bring_up_to_date(empty := _open(None), None)
            return empty
        if not schema.is_current(db, path) or db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]:
            return None
        unless_returned.pop_all()
        return db
