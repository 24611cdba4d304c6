"""Sends a pool process's results, progress and log records to its worker."""

from __future__ import annotations

import logging
import os
import select
import socket
import sys
import threading
from contextlib import suppress

import msgspec

from bullwork.model.context import storable
from bullwork.support.messages import framed
from bullwork.worker.executors.processes import protocol
from bullwork.worker.executors.processes.app_locator import named_loggers
from bullwork.worker.executors.processes.protocol import Report

_MOST_UNSENT = 32 * 1024 * 1024
_LONGEST_RECORD = 100_000


class Sender:
    """Sends each report at once if the socket has room, so that a crash loses no earlier report. Otherwise a thread
    sends it, so that a handler does not wait for a worker whose loop is busy."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._unsent = bytearray()
        self._changed = threading.Condition()
        self._pid = os.getpid()
        threading.Thread(target=self._send_rest, name="bullwork-sender", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """True in a process that a handler has forked. Such a process has no socket to the worker."""
        return os.getpid() != self._pid

    def put(self, report: Report) -> None:
        if self.is_inherited:
            return
        frame = framed(report)
        with self._changed:
            self._changed.wait_for(lambda: len(self._unsent) < _MOST_UNSENT)
            if not self._unsent:
                with suppress(OSError):
                    del frame[: self._channel.send(frame, socket.MSG_DONTWAIT)]
            if frame:
                self._unsent += frame
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unsent)

    def _send_rest(self) -> None:
        # The socket may be non-blocking, since an event loop reads it.
        room = select.poll()
        room.register(self._channel, select.POLLOUT)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                part = self._unsent[: 1 << 18]
            room.poll()
            try:
                done = self._channel.send(part, socket.MSG_DONTWAIT)
            except BlockingIOError:
                done = 0
            except OSError:  # The worker is gone.
                done = len(part)
            with self._changed:
                del self._unsent[:done]
                self._changed.notify_all()


class LogForwarder(logging.Handler):
    """Hands records to the worker, so that they go wherever its own logging goes."""

    def __init__(self, sender: Sender) -> None:
        super().__init__()
        self._sender = sender

    def take_over(self, levels: dict[str, int]) -> None:
        # The worker has imported the same code and has the same handlers, so these would log each record twice.
        for logger in named_loggers():
            logger.handlers.clear()
            logger.propagate = True
        logging.root.handlers[:] = [self]
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._sender.is_inherited:
                print(self.format(record), file=sys.stderr)
                return
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            self._sender.put(protocol.Logged({str(name): _plain(value) for name, value in fields.items()}))
        except Exception:
            self.handleError(record)


def _plain(value: object) -> object:
    if not isinstance(value, str):
        with suppress(Exception):
            return msgspec.msgpack.decode(msgspec.msgpack.encode(value, enc_hook=str))
    return storable(str(value), _LONGEST_RECORD)
