"""Keeps a standard output or error that is full or closed from stopping any process of the command.

The supervisor puts a pipe of its own in the place of each, and always reads it. Its descendants inherit that pipe,
so this also covers `print()`, the app's own log handlers, C code and the programs that handlers start.
"""

from __future__ import annotations

import logging
import os
import select
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

log = logging.getLogger("bullwork.supervisor")

_STDOUT, _STDERR = 1, 2
_CHUNK = 64 * 1024
_MOST_UNWRITTEN = 2 * 1024 * 1024
# A reader that takes nothing for this long has stalled, and output is dropped. One that is only slow misses nothing.
_STALLED_AFTER = 0.5
_LONGEST_FLUSH = 3.0


@contextmanager
def guarded() -> Iterator[None]:
    _open_missing_streams()
    # A file never blocks, and a terminal must stay one for colours and debuggers.
    streams = [each for each in (_STDOUT, _STDERR) if not (os.isatty(each) or stat.S_ISREG(os.fstat(each).st_mode))]
    # After `2>&1` they share a pipe, which keeps their lines in order.
    is_shared = len(streams) == 2 and os.path.sameopenfile(*streams)
    with ExitStack() as stack:
        for group in [streams] if is_shared else [[each] for each in streams]:
            stack.callback(_Relay(group).close)
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError):
                    stream.flush()


def _open_missing_streams() -> None:
    """Opens /dev/null for each closed standard stream. Otherwise a socket could get its number, and what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115


class _Relay:
    """Passes on what is written to these descriptors, and drops it while their reader has stalled or is gone."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        self._destination = os.dup(descriptors[0])
        self._source, inlet = os.pipe()
        for descriptor in descriptors:
            os.dup2(inlet, descriptor)
        os.close(inlet)
        self._unwritten = bytearray()
        self._dropped = 0
        self._is_closed = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, name="bullwork-output-reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="bullwork-output-writer", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for descriptor in self._descriptors:
            os.dup2(self._destination, descriptor)
        self._reader.join(_STALLED_AFTER)
        if self._reader.is_alive():
            # A program that a handler left running still has the pipe, and would die once nothing reads it.
            with suppress(OSError):
                subprocess.Popen(
                    ["cat"],
                    stdin=self._source,
                    stdout=self._destination,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
        give_up_at = time.monotonic() + _LONGEST_FLUSH
        with self._changed:
            while self._unwritten and time.monotonic() < give_up_at and self._changed.wait(_STALLED_AFTER):
                pass

    def _read(self) -> None:
        while chunk := os.read(self._source, _CHUNK):
            with self._changed:
                if self._dropped or not self._changed.wait_for(self._has_room, _STALLED_AFTER):
                    self._dropped += len(chunk)
                else:
                    self._unwritten += chunk
                    self._changed.notify_all()

    def _has_room(self) -> bool:
        return len(self._unwritten) < _MOST_UNWRITTEN

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                chunk = self._unwritten[:_CHUNK]
            self._write_whole(chunk)
            with self._changed:
                del self._unwritten[: len(chunk)]
                self._changed.notify_all()
                if self._unwritten:
                    continue
                dropped, self._dropped = self._dropped, 0
            # Once closed, the log is unguarded again, and a write that blocked there would hold up the exit.
            if dropped and not self._is_closed:
                if not chunk.endswith(b"\n"):
                    self._write_whole(b"\n")
                log.warning("Dropped %d bytes of output, because nothing was reading it.", dropped)

    def _write_whole(self, chunk: bytes | bytearray) -> None:
        with suppress(OSError):  # The reader is gone.
            while chunk:
                try:
                    chunk = chunk[os.write(self._destination, chunk) :]
                except BlockingIOError:
                    select.select([], [self._destination], [])
