"""Waiting for a commit. SQLite tells nobody of one, so whoever waits has to look, and this module says when.

A commit in this process wakes the waiters directly. For those in other processes, the writer then touches the
write-ahead log (WAL), which Linux's inotify reports to them. Where that is not available, waiters poll.
"""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from bullwork.support import bridge

# How often a waiter looks if nothing would tell it of a commit. One look takes microseconds.
_POLL_INTERVAL = 0.004
# With inotify a waiter still looks this often, since other programs commit without touching the WAL, and some file
# systems accept a watch but report nothing.
_LONGEST_POLL_INTERVAL = 0.05
# Beside a busy queue, waking at every commit would cost more than polling. So a process wakes only this many times in
# each period, and polls for the rest of it.
_MOST_WAKES, _WAKE_PERIOD = 50, 0.2
_IN_CLOSE_NOWRITE = 0x10

#: The count of this process's commits, and a value that changes with any process's.
Version: TypeAlias = tuple[int, object]
#: Takes a version and a timeout, and returns the database's version once that differs or the time is up.
NextVersion: TypeAlias = Callable[[Version, float], Awaitable[Version]]


class Notifier:
    """Wakes waiters on any loop, from any thread."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in self._waiters.copy():
            bridge.call_soon_on(waiter.get_loop(), _wake, waiter)

    async def wait(self, seen: int, timeout: float, descriptor: int | None = None) -> None:
        """Returns once `count` differs from `seen`, the time is up, or the descriptor has something to read."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout, _wake, waiter)
        self._waiters.add(waiter)
        try:
            if descriptor is not None:
                loop.add_reader(descriptor, _wake, waiter)
            if self.count == seen:
                await waiter
        finally:
            self._waiters.discard(waiter)
            timer.cancel()
            if descriptor is not None:
                loop.remove_reader(descriptor)

    def forget_waiters(self) -> None:
        self._waiters.clear()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Commits(Notifier):
    """The commits of every process to one file."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        # SQLite keeps the WAL beside the target of a symbolic link.
        self._wal = f"{os.path.realpath(path)}-wal" if path else None
        self._wakes, self._period_ends_at = 0, 0.0

    def tell_other_processes(self) -> None:
        """Touches the WAL by opening and closing it, which costs far less than changing its time.

        SQLite's own writes would be no use as a sign, since they come before the commit can be seen. SQLite takes no
        locks on this file, so closing it drops none.
        """
        if self._wal:
            with suppress(OSError):
                os.close(os.open(self._wal, os.O_RDONLY))

    @contextmanager
    def watching(self, read_version: Callable[[], Version]) -> Iterator[NextVersion]:
        """Gives a function that waits for a change. It is told at once of the commits from this moment on."""
        with _watching(self._wal) as watch:
            yield functools.partial(self._next_version, read_version, watch)

    async def _next_version(
        self, read_version: Callable[[], Version], watch: int | None, version: Version, timeout: float
    ) -> Version:
        deadline, interval = time.monotonic() + timeout, _LONGEST_POLL_INTERVAL
        while (left := deadline - (now := time.monotonic())) > 0:
            if now > self._period_ends_at:
                self._wakes, self._period_ends_at = 0, now + _WAKE_PERIOD
            events = watch if self._wakes < _MOST_WAKES else None
            pause = _POLL_INTERVAL if events is None else interval
            await self.wait(version[0], min(left, pause) if self._wal else left, events)
            was_touched = events is not None and _take_events(events)
            self._wakes += was_touched
            if (latest := read_version()) != version:
                return latest
            # A touch without a change comes from a user's open transaction, and nothing will announce its commit.
            if was_touched:
                interval = _POLL_INTERVAL
        return version


# Closing an inotify descriptor blocks for milliseconds, so a worker's two are kept for its next waits. No more are
# kept, because by default Linux allows only 128 of them to all of a user's programs together.
_MOST_SPARE_DESCRIPTORS = 2
_spare_descriptors: list[int] = []


@contextmanager
def _watching(path: str | None) -> Iterator[int | None]:
    """Gives a descriptor that becomes readable when the file is touched, or None if there can be none."""
    if path is None or (libc := _inotify()) is None:
        yield None
        return
    try:
        descriptor = _spare_descriptors.pop()
    except IndexError:
        descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    # This fails if the file is missing, or if the user's limit on descriptors or watches has been reached.
    watch = libc.inotify_add_watch(descriptor, os.fsencode(path), _IN_CLOSE_NOWRITE)
    forks = bridge.fork_count()
    try:
        yield descriptor if watch >= 0 else None
    finally:
        if descriptor >= 0 and forks == bridge.fork_count():
            libc.inotify_rm_watch(descriptor, watch)
            _take_events(descriptor)
            if len(_spare_descriptors) < _MOST_SPARE_DESCRIPTORS:
                _spare_descriptors.append(descriptor)
            else:
                os.close(descriptor)


def _take_events(descriptor: int) -> bool:
    """True if there were any. The kernel merges repeats of one event, so one read takes them all."""
    try:
        return bool(os.read(descriptor, 4096))
    except BlockingIOError:
        return False


@functools.cache
def _inotify() -> Any:
    """The C library, if it has inotify and this Python can call it."""
    with suppress(ImportError, OSError):
        import ctypes

        # Unlike CDLL, PyDLL keeps the GIL. These calls are too short to be worth waiting for it again.
        if sys.platform == "linux" and hasattr(libc := ctypes.PyDLL(None), "inotify_init1"):
            return libc
    return None


def _close_inherited() -> None:
    """A child that used its parent's descriptors would take the parent's events."""
    while _spare_descriptors:
        with suppress(OSError):
            os.close(_spare_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited)
