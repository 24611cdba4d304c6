"""One of redis-py's connections, with a timeout that means silence and never slowness.

redis-py's own timeouts cover a whole write, and under asyncio a whole reply, however large.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import hiredis
import redis
from redis.asyncio.connection import DefaultParser

Command: TypeAlias = tuple[str | bytes | int | float, ...]

pack_command: Callable[[Any], bytes] = hiredis.pack_command

#: How long a subscribed connection stays quiet before it is tested.
PING_INTERVAL = 3.0
# A command is written in pieces, and each piece that the network takes is a sign of life.
_PIECE = 64 * 1024
# The end of a command waits unseen in the network's buffers. It gets the time that it needs at 2 Mbit/s.
_MOST_BUFFERED, _SLOWEST_BYTES_PER_SECOND = 8_000_000, 250_000
# A handler may have blocked the loop while a reply was arriving, so a deadline gets one more look.
_SECOND_LOOK = 0.25


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


def _time_to_arrive(data: bytes) -> float:
    return min(len(data), _MOST_BUFFERED) / _SLOWEST_BYTES_PER_SECOND


def ask_blocking(connection: Any, command: Command) -> Any:
    """The reply, or redis-py's error. A blocking socket's timeout already starts anew with each read."""
    data = pack_command(command)
    if len(data) <= _PIECE:
        connection.send_packed_command([data], False)
    else:
        connection.send_packed_command(_pieces(data), False)
        connection.can_read(_time_to_arrive(data))
    return connection.read_response()


class _Watchdog:
    """Ends a `with` block that passes its deadline. It is `asyncio.timeout` with one timer for many blocks, since
    a timer for each would add a fifth to an enqueue."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = 0.0
        self.timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._cancellations = 0
        self._expired = False

    def extend(self) -> None:
        if (deadline := time.monotonic() + self.timeout) > self.deadline:
            self.deadline = deadline

    def __enter__(self) -> None:
        self._task = task = asyncio.current_task(self._loop)
        assert task is not None
        self._cancellations, self.deadline = task.cancelling(), time.monotonic() + self.timeout
        if self.timer is None:
            self.timer = self._loop.call_later(self.timeout, self._check, False)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        task, self._task = self._task, None
        if self._expired and task is not None and task.uncancel() <= self._cancellations:
            raise redis.TimeoutError("no reply") from None

    def _check(self, is_second_look: bool) -> None:
        self.timer, left = None, self.deadline - time.monotonic()
        if self._task is None:
            return
        if left <= 0 and is_second_look:
            self._expired = self._task.cancel()
        else:
            delay = min(left, self.timeout) if left > 0 else _SECOND_LOOK
            self.timer = self._loop.call_later(delay, self._check, left <= 0)


class _Parser(DefaultParser):  # type: ignore[misc,valid-type]
    """Takes each piece of a reply as a sign of life."""

    def __init__(self, watchdog: _Watchdog, socket_read_size: int) -> None:
        super().__init__(socket_read_size)
        self.watchdog = watchdog

    def read_from_socket(self) -> Any:
        # This is called when what has come so far is not a whole reply.
        self.watchdog.extend()
        return super().read_from_socket()


class Link:
    """An async connection that takes one question at a time. An error other than a reply is the end of it."""

    def __init__(self, make_connection: Callable[..., Any], timeout: float) -> None:
        self._watchdog = _Watchdog(timeout)
        self.connection = make_connection(socket_timeout=None, parser_class=partial(_Parser, self._watchdog))

    async def connect(self) -> None:
        # redis-py bounds the opening of the socket, but not the log-in that follows.
        with self._watchdog:
            self._watchdog.deadline += max(self.connection.socket_connect_timeout - self._watchdog.timeout, 0)
            await self.connection.connect()

    async def ask(self, command: Command, patience: float = 0.0) -> Any:
        """The reply, or redis-py's error. `patience` is how long the command itself may block."""
        data = pack_command(command)
        with self._watchdog:
            if len(data) <= _PIECE:
                await self.connection.send_packed_command(data, False)
            else:
                for piece in _pieces(data):
                    await self.connection.send_packed_command(piece, False)
                    self._watchdog.extend()
                patience += _time_to_arrive(data)
            self._watchdog.deadline += patience
            return await self.connection.read_response()

    async def tell(self, *commands: Command) -> None:
        """Sends short commands, whose replies are for `receive` or `listen`."""
        if not self.connection.is_connected:
            # redis-py would connect again, without our subscriptions.
            raise redis.ConnectionError("Connection closed by server")
        # Not under the watchdog, which a subscription's reader may be using.
        async with asyncio.timeout(self._watchdog.timeout):
            await self.connection.send_packed_command(b"".join(map(pack_command, commands)), False)

    async def receive(self) -> Any:
        with self._watchdog:
            return await self.connection.read_response()

    async def listen(self) -> Any:
        """A subscription's next message. After a quiet spell, that is the answer to a PING."""
        message = await self.connection.read_response(timeout=PING_INTERVAL)
        if message is None:
            await self.tell(("PING",))
            message = await self.receive()
        return message

    async def close(self) -> None:
        if self._watchdog.timer is not None:
            self._watchdog.timer.cancel()
        await self.connection.disconnect(nowait=True)
