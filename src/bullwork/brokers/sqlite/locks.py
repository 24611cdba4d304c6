"""Locks that hold when SQLite's own are dropped.

SQLite guards a file with POSIX locks, and a process loses all of those on a file when it closes any descriptor of
that file. A handler does so just by copying the database, or the folder that it is in. Other processes then assume
that this one has gone, and may delete the write-ahead log (WAL) that it is writing, or write at the same time.

So each connection backs up SQLite's locks with open-file-description (OFD) locks on the same bytes. Those belong
to one descriptor, and every SQLite respects them, since the two kinds conflict even within a process. They end
with the process, as SQLite's do. The bytes are part of SQLite's file format (see os_unix.c and wal.c).

    Byte                  Held while     Stops others from
    shared (database)     connected      deleting the WAL as they close
    dead man (-shm)       connected      emptying the WAL's index as they open
    write (-shm)          writing        writing
    read mark (-shm)      reading        checkpointing newer pages into the file, or starting the WAL again

The write lock lasts through the checkpoint that may follow a commit. That also closes the WAL-reset race of SQLite
before 3.51.3, in which a writer starts the WAL again during a checkpoint, and later commits are skipped.

Only on Linux are OFD locks used. Elsewhere, bullwork's writers still take turns, and each transaction first takes
the POSIX locks back and checks that the WAL was not deleted meanwhile.
"""

from __future__ import annotations

import fcntl
import functools
import os
import sqlite3
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from bullwork.support import native

_Bytes = tuple[int, int]

# In the database file. The second is bullwork's own, just past those that SQLite locks.
_SHARED = (0x4000_0002, 510)
_OPENING = (0x4000_0200, 1)
# In the -shm file.
_WRITE = (120, 1)
_READ_MARK_0 = (123, 1)
_READ_MARK_1 = (124, 1)
_READ_MARKS = (123, 2)
_DEAD_MAN = (128, 1)
_EVERYTHING = (0, 0)
#: The start of the -shm file, which every commit changes.
_INDEX_HEADER_SIZE = 48
_LONGEST_WAIT_TO_CLOSE = 0.25
#: Linux's `struct flock`: kind, whence, start, length and process id.
_FLOCK = struct.Struct("hhqqi0q")
_SET_OFD_LOCK: int = getattr(fcntl, "F_OFD_SETLK", -1)


@functools.cache
def _request(kind: int, span: _Bytes) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, *span, 0)


def _has_ofd_locks() -> bool:
    """Some kernels that imitate Linux lack them."""
    try:
        with open(os.devnull, "rb") as file:
            fcntl.fcntl(file, _SET_OFD_LOCK, _request(fcntl.F_UNLCK, _EVERYTHING))
    except OSError:
        return False
    return True


HAS_OFD_LOCKS = sys.platform == "linux" and _has_ofd_locks()


class Busy(sqlite3.OperationalError):
    """To be tried again, as when SQLite finds one of its own locks taken."""

    sqlite_errorcode = sqlite3.SQLITE_BUSY

    def __str__(self) -> str:
        return "database is locked"


class FileLocks:
    """The locks of one connection. No call but `close` waits: a lock that is taken raises `Busy`."""

    def __init__(self, path: str) -> None:
        # SQLite keeps the -wal and -shm files beside the target of a symbolic link.
        self._path = os.path.realpath(path)
        self._shm = self._wal = -1
        self._shm_file: os.stat_result | None = None
        self._file = _descriptors.take(self._path, "")

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Surrounds the connection's first statements, which must leave it in WAL mode with the WAL open.

        SQLite has to be first at the dead-man byte, since that is how it finds an index left by a crash. Until
        that lock is backed up, bullwork's other connections wait to open.
        """
        _need(_lock(self._file, fcntl.F_WRLCK, _OPENING))
        _need(_lock(self._file, fcntl.F_RDLCK, _SHARED))
        yield
        self._shm, self._wal = _descriptors.take(self._path, "-shm"), _descriptors.take(self._path, "-wal")
        _need(_lock(self._shm, fcntl.F_RDLCK, _DEAD_MAN))
        self._shm_file = os.fstat(self._shm)
        _lock(self._file, fcntl.F_UNLCK, _OPENING)

    def has_journal(self) -> bool:
        """A rollback journal is left by a process that is killed in a write before the file is in WAL mode."""
        return os.path.exists(f"{self._path}-journal")

    @contextmanager
    def allowing_exclusive_lock(self) -> Iterator[None]:
        """SQLite needs the file to itself to roll a journal back, and to enter WAL mode."""
        _lock(self._file, fcntl.F_UNLCK, _SHARED)
        yield
        _need(_lock(self._file, fcntl.F_RDLCK, _SHARED))

    def has_lost_wal(self) -> bool:
        """True if another process has deleted the WAL, which OFD locks would have prevented."""
        return not (HAS_OFD_LOCKS or self._shm_file is None or is_at(f"{self._path}-shm", self._shm_file))

    def begin_read(self, db: sqlite3.Connection) -> None:
        self._check_posix_locks()
        # A checkpoint needs mark 0 to copy anything. If one is under way, it copies nothing newer than what this
        # read will see, and mark 1 holds back those that follow.
        _need(_lock(self._shm, fcntl.F_RDLCK, _READ_MARK_0) or _lock(self._shm, fcntl.F_RDLCK, _READ_MARK_1))
        db.execute("BEGIN")

    def end_read(self) -> None:
        _lock(self._shm, fcntl.F_UNLCK, _READ_MARKS)

    def begin_write(self, db: sqlite3.Connection) -> None:
        self._check_posix_locks()
        # Bullwork's writers take turns here. SQLite never locks the -wal file, and flock() is per descriptor.
        _need(_granted(fcntl.flock, self._wal, fcntl.LOCK_EX | fcntl.LOCK_NB))
        header = os.pread(self._shm, _INDEX_HEADER_SIZE, 0)
        db.execute("BEGIN IMMEDIATE")
        # If SQLite's lock was dropped just now, another program may be writing, or may have committed.
        if HAS_OFD_LOCKS and not (self._back_up_write_lock() and os.pread(self._shm, _INDEX_HEADER_SIZE, 0) == header):
            # This commits nothing. After a rollback, SQLite would miss that program's commit and keep outdated pages.
            db.execute("COMMIT")
            raise Busy

    def _back_up_write_lock(self) -> bool:
        # SQLite's exclusive lock would conflict with ours, so it is made a shared one. That still keeps writers out.
        return _share_posix_lock(self._shm, _WRITE) and _lock(self._shm, fcntl.F_RDLCK, _WRITE)

    def end_write(self) -> None:
        # Ctrl-C or a thread's time limit can raise between these calls, and a lock left behind would stop all writers.
        try:
            _lock(self._shm, fcntl.F_UNLCK, _WRITE)
        finally:
            fcntl.flock(self._wal, fcntl.LOCK_UN)

    def close(self, db: sqlite3.Connection) -> None:
        """Closes the connection too. The last one to close moves the WAL into the file, and deletes it."""
        with ExitStack() as at_the_end:
            at_the_end.callback(_descriptors.give_back, self._file, self._shm, self._wal)
            at_the_end.callback(_lock, self._file, fcntl.F_UNLCK, _EVERYTHING)
            at_the_end.callback(db.close)
            at_the_end.callback(_lock, self._file, fcntl.F_UNLCK, _SHARED)
            if self._shm >= 0:
                at_the_end.callback(_lock, self._shm, fcntl.F_UNLCK, _EVERYTHING)
                # Connections close one at a time. Otherwise one could open the WAL while it is being deleted, or two
                # could each leave the deleting to the other.
                deadline = time.monotonic() + _LONGEST_WAIT_TO_CLOSE
                while not _lock(self._file, fcntl.F_WRLCK, _OPENING) and time.monotonic() < deadline:
                    native.sleep(0.001)
                # Our locks would keep SQLite from seeing that this is the last connection, so its own take over again.
                self._restore_posix_locks()

    def _restore_posix_locks(self) -> bool:
        return _share_posix_lock(self._file, _SHARED) and _share_posix_lock(self._shm, _DEAD_MAN)

    def _check_posix_locks(self) -> None:
        if not HAS_OFD_LOCKS:
            _need(self._restore_posix_locks() and not self.has_lost_wal())


def _lock(descriptor: int, kind: int, span: _Bytes) -> bool:
    return not HAS_OFD_LOCKS or _granted(fcntl.fcntl, descriptor, _SET_OFD_LOCK, _request(kind, span))


def _share_posix_lock(descriptor: int, span: _Bytes) -> bool:
    """The process has one POSIX lock on these bytes, so SQLite releases this one as its own."""
    return _granted(fcntl.lockf, descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, span[1], span[0])


def _granted(call: Callable[..., object], *arguments: object) -> bool:
    try:
        call(*arguments)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _need(granted: bool) -> None:
    if not granted:
        raise Busy


def is_at(path: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), file)
    except OSError:
        return False


def _may_be_locked(descriptor: int, database: str) -> bool:
    if sys.platform == "linux" and HAS_OFD_LOCKS:
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _request(fcntl.F_WRLCK, _EVERYTHING))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return os.path.exists(f"{database}-shm") or os.path.exists(f"{database}-journal")


class _Descriptors:
    """Keeps descriptors open, and uses them again, for as long as any program has a lock on their file.

    Closing one would drop the POSIX locks of this process's other connections, and the user's own have no others.
    Each step is one operation on a dict, because a finaliser may call in at any moment.
    """

    def __init__(self) -> None:
        #: Each with the path of its database.
        self._open: dict[int, str] = {}
        self._spare: dict[int, os.stat_result] = {}

    def take(self, database: str, suffix: str) -> int:
        wanted = os.stat(database + suffix)
        for descriptor, file in self._spare.copy().items():
            if os.path.samestat(file, wanted) and (taken := self._spare.pop(descriptor, None)):
                if taken is file:
                    return descriptor
                self._spare[descriptor] = taken  # The same number has just been given to another file.
        descriptor = os.open(database + suffix, os.O_RDWR)
        self._open[descriptor] = database
        return descriptor

    def give_back(self, *descriptors: int) -> None:
        self._spare.update({descriptor: os.fstat(descriptor) for descriptor in descriptors if descriptor >= 0})
        for descriptor in self._spare.copy():
            if file := self._spare.pop(descriptor, None):
                if os.fstat(descriptor).st_nlink and _may_be_locked(descriptor, self._open[descriptor]):
                    self._spare[descriptor] = file
                else:
                    del self._open[descriptor]
                    os.close(descriptor)

    def close_inherited(self) -> None:
        """A child shares its parent's OFD locks, and would keep them alive after the parent's death."""
        self._spare.clear()
        while self._open:
            with suppress(OSError):
                os.close(self._open.popitem()[0])


_descriptors = _Descriptors()
os.register_at_fork(after_in_child=_descriptors.close_inherited)
