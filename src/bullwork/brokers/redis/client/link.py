"""One of redis-py's connections, which times out when the server is silent but not when it is merely slow.

redis-py's own timeouts cover a whole write, and under asyncio a whole reply, however large it is.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeAlias

import hiredis
import redis

Command: TypeAlias = tuple[str | bytes | int | float, ...]

pack_command: Callable[[Any], bytes] = hiredis.pack_command

#: How often a subscribed connection is tested.
PING_INTERVAL = 3.0
# A command is written in pieces, and each piece that the network takes is a sign of life.
_PIECE = 64 * 1024
# The end of a command waits unseen in the network's buffers. It gets the time that it needs at 2 Mbit/s.
_MOST_BUFFERED, _SLOWEST_BYTES_PER_SECOND = 8_000_000, 250_000
# Silence is measured by counting checks, and not by the clock, because a handler may have blocked the loop while a
# reply was arriving.
_CHECKS_PER_TIMEOUT = 4


def _pieces(data: bytes) -> list[bytes]:
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


def _time_to_arrive(data: bytes) -> float:
    return min(len(data), _MOST_BUFFERED) / _SLOWEST_BYTES_PER_SECOND


def ask_blocking(connection: Any, command: Command, patience: float | None = None) -> Any:
    """The reply, or redis-py's error. A blocking socket's timeout already starts anew with each read."""
    data = pack_command(command)
    if len(data) <= _PIECE:
        connection.send_packed_command([data], False)
    else:
        connection.send_packed_command(_pieces(data), False)
        connection.can_read(_time_to_arrive(data))
    if patience is not None and not connection.can_read(patience):
        raise redis.TimeoutError("no reply")
    return connection.read_response()


def _waiting_point(step: Any) -> object:
    """The object that a suspended coroutine is waiting for. It changes whenever a read has received some bytes."""
    while (inner := getattr(step, "cr_await", None)) is not None:
        step = inner
    return step


class Link:
    """An async connection that makes one call at a time. It is unusable after any error that is not a reply.

    One timer watches all its calls, since a timer for each would add a fifth to an enqueue.
    """

    def __init__(self, connection: Any, timeout: float) -> None:
        self.connection = connection
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._step: tuple[Coroutine[Any, Any, Any], asyncio.Task[Any]] | None = None
        self._patience = 0.0
        self._expired = False
        self._pinging: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        # redis-py bounds the opening of the socket, but not the log-in that follows.
        await self._watched(self.connection.connect(), max(self.connection.socket_connect_timeout - self._timeout, 0))

    def ask(self, command: Command, patience: float = 0.0) -> Coroutine[Any, Any, Any]:
        """The reply, or redis-py's error. `patience` is how long the command itself may block."""
        return self._watched(self._ask(pack_command(command)), patience)

    async def _ask(self, data: bytes) -> Any:
        if len(data) <= _PIECE:
            await self._write(data)
        else:
            for piece in _pieces(data):
                await self._write(piece)
            self._patience += _time_to_arrive(data)
        return await self.connection.read_response()

    async def _write(self, data: bytes) -> None:
        try:
            await self.connection.send_packed_command(data, False)
        except (RuntimeError, TypeError, AttributeError) as error:
            # A write to a connection that was reset raises these in uvloop and in some versions of asyncio. Only the
            # latest versions of redis-py translate them.
            raise redis.ConnectionError("Connection closed by server") from error

    async def tell(self, *commands: Command) -> None:
        """Sends short commands, whose replies are for `receive` or `listen`. Another task may be reading meanwhile."""
        if not self.connection.is_connected:
            # redis-py would connect again, without our subscriptions.
            raise redis.ConnectionError("Connection closed by server")
        # Not watched by the timer, which the reading task may be using.
        async with asyncio.timeout(self._timeout):
            await self._write(b"".join(map(pack_command, commands)))

    def receive(self, patience: float = 0.0) -> Coroutine[Any, Any, Any]:
        return self._watched(self.connection.read_response(), patience)

    def listen(self) -> Coroutine[Any, Any, Any]:
        """A subscription's next message, or the answer to a PING."""
        if self._pinging is None:
            self._pinging = asyncio.create_task(self._keep_pinging())
        return self.receive(PING_INTERVAL)

    async def _keep_pinging(self) -> None:
        # If a ping cannot be sent, the listener gets an error too, or else times out.
        with suppress(redis.RedisError, OSError):
            while True:
                await asyncio.sleep(PING_INTERVAL)
                await self.tell(("PING",))

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._pinging is not None:
            self._pinging.cancel()
        await self.connection.disconnect(nowait=True)

    async def _watched(self, step: Coroutine[Any, Any, Any], patience: float) -> Any:
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._step, self._patience, cancellations = (step, task), patience, task.cancelling()
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout / _CHECKS_PER_TIMEOUT, self._check_silence, None, 0)
        try:
            return await step
        finally:
            self._step = None
            if self._expired and task.uncancel() <= cancellations:
                raise redis.TimeoutError("no reply") from None

    def _check_silence(self, last_point: object, silence: float) -> None:
        self._timer, interval = None, self._timeout / _CHECKS_PER_TIMEOUT
        if self._step is not None:
            point = _waiting_point(self._step[0])
            silence = silence + interval if point is last_point else 0
            if silence >= self._timeout + self._patience:
                self._expired = self._step[1].cancel()
            else:
                self._timer = self._loop.call_later(interval, self._check_silence, point, silence)
