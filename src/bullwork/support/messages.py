"""Typed messages on a socket between two processes. Each is its length in four bytes, followed by MessagePack."""

from __future__ import annotations

import asyncio
import socket
from typing import TypeVar

import msgspec

T = TypeVar("T")

HEADER = 4
# This stays under 128 KiB, from which size the C library maps new memory for each read.
_CHUNK = 96 * 1024
_encode_into = msgspec.msgpack.Encoder().encode_into


def framed(message: object) -> bytearray:
    frame = bytearray(HEADER)
    _encode_into(message, frame, HEADER)
    frame[:HEADER] = (len(frame) - HEADER).to_bytes(HEADER)
    return frame


class Inbox:
    """Receives messages on an event loop, which may make the socket non-blocking.

    The loop keeps watching the socket between messages, since starting and stopping costs more than a message does.
    """

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._descriptor = channel, channel.fileno()
        self._received = bytearray()
        self._watcher: asyncio.AbstractEventLoop | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._is_sender_gone = self._has_ended = False
        #: The other end was closed before it had read all that it was sent.
        self.was_reset = False

    async def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
        """The next message, or None once there will be no more."""
        received = self._received
        while len(received) < (end := HEADER + int.from_bytes(received[:HEADER])):
            if self._has_ended:
                return None
            if self._watcher is None:
                self._watcher = asyncio.get_running_loop()
                self._watcher.add_reader(self._descriptor, self._read)
            # Every read waits for a turn of the loop, so that a talkative sender cannot hog it.
            self._arrival = self._watcher.create_future()
            try:
                await self._arrival
            finally:
                self._arrival = None
        payload = received[HEADER:end]
        del received[:end]
        return decoder.decode(payload)

    def note_sender_gone(self) -> None:
        """Makes `receive` return None once all has been read, even if another process still has the socket open."""
        self._is_sender_gone = True
        self._read()

    def stop_watching(self) -> None:
        """Must come before the socket is closed."""
        if self._watcher is not None:
            self._watcher.remove_reader(self._descriptor)
            self._watcher = None

    def _read(self) -> None:
        if self._arrival is None:
            return self.stop_watching()
        if self._arrival.done():
            return
        try:
            chunk = self._channel.recv(_CHUNK, socket.MSG_DONTWAIT)
        except BlockingIOError:
            if not self._is_sender_gone:
                return
            chunk = b""
        except OSError:
            chunk, self.was_reset = b"", True
        self._received += chunk
        self._has_ended = not chunk
        self._arrival.set_result(None)
