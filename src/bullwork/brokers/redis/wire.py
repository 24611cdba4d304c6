"""An async connection to Redis. redis-py connects and logs in; from then on replies go straight from the socket
through hiredis to whoever waits, because redis-py's streams and timeouts cost as much as the rest of an enqueue."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import hiredis
import redis
from redis.asyncio.connection import AbstractConnection, DefaultParser

Command: TypeAlias = tuple[str | bytes | int | float, ...]

pack_command: Callable[[Any], bytes] = hiredis.pack_command

#: The longest that a connection may stay silent while we wait for it.
REPLY_TIMEOUT = 4.0
# A handler may have blocked the loop while a reply was arriving, so a deadline gets one more look.
_SECOND_LOOK = 0.25


class Wire(asyncio.Protocol):
    """Takes one question at a time."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        # The writer closes its transport when it is collected.
        self._writer = writer
        self._transport = writer.transport
        self._loop = asyncio.get_running_loop()
        self._parser = hiredis.Reader(protocolError=redis.ConnectionError, replyError=DefaultParser.parse_error)
        self._reply: asyncio.Future[Any] | None = None
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self.is_open = True
        #: Gets what nobody asked for: a subscription's messages.
        self.on_push: Callable[[Any], None] = lambda reply: None
        self.on_close: Callable[[], None] = lambda: None
        self._transport.set_protocol(self)

    @classmethod
    async def open(cls, connection: AbstractConnection) -> Wire:
        try:
            async with asyncio.timeout(REPLY_TIMEOUT):
                await connection.connect()  # type: ignore[no-untyped-call]
        except BaseException as error:
            await connection.disconnect(nowait=True)
            if isinstance(error, TimeoutError):
                raise redis.TimeoutError("no reply") from None
            raise
        writer, connection._writer, connection._reader = connection._writer, None, None
        if writer is None or writer.is_closing():
            raise redis.ConnectionError("Connection closed by server")
        return cls(writer)

    def ask(self, command: Command, patience: float = 0.0) -> asyncio.Future[Any]:
        """The reply, or redis-py's error. After a cancelled wait, the wire is busy until the reply has come."""
        self.tell(command)
        reply = self._reply = self._loop.create_future()
        self._deadline = time.monotonic() + patience + REPLY_TIMEOUT
        # One timer serves many questions: when it rings, it looks at the current deadline.
        if self._timer is None:
            self._timer = self._loop.call_later(patience + REPLY_TIMEOUT, self._check, 0, False)
        return reply

    def tell(self, command: Command) -> None:
        if not self.is_open or self._transport.is_closing():
            self.close()
            raise redis.ConnectionError("Connection closed by server")
        self._transport.write(pack_command(command))

    @property
    def is_free(self) -> bool:
        return self.is_open and self._reply is None

    def close(self, error: Exception | None = None) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()
            if self._timer is not None:
                self._timer.cancel()
            if self._reply is not None and not self._reply.done():
                self._reply.set_exception(error or redis.ConnectionError("Connection closed"))
            self.on_close()

    def data_received(self, data: bytes) -> None:
        self._parser.feed(data)
        try:
            while (value := self._parser.gets()) is not False:
                reply, self._reply = self._reply, None
                if reply is None:
                    self.on_push(value)
                elif reply.done():
                    continue
                elif isinstance(value, Exception):
                    reply.set_exception(value)
                else:
                    reply.set_result(value)
        except redis.ConnectionError as error:
            self.close(error)
        if self._reply is not None:
            # A large reply on a slow link is not silence.
            self._deadline = time.monotonic() + REPLY_TIMEOUT

    def connection_lost(self, error: Exception | None) -> None:
        self.close(redis.ConnectionError(str(error or "") or "Connection closed by server"))

    def _check(self, was_unsent: int, is_second_look: bool) -> None:
        self._timer = None
        if self._reply is None:
            return
        unsent, left = self._transport.get_write_buffer_size(), self._deadline - time.monotonic()
        if left <= 0 and unsent != was_unsent:
            # Nor is a large command that is still going out.
            left = REPLY_TIMEOUT
            self._deadline = time.monotonic() + left
        if left <= 0 and is_second_look:
            self.close(redis.TimeoutError("no reply"))
        else:
            self._timer = self._loop.call_later(max(left, _SECOND_LOOK), self._check, unsent, left <= 0)
