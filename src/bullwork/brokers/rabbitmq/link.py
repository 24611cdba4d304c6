"""One AMQP connection. Everything here runs on the background loop, where no handler can hold up heartbeats."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, cast

import aio_pika
import aiormq
from aiormq import Channel, exceptions
from aiormq.abc import AbstractConnection
from aiormq.connection import TransportFactory
from yarl import URL

from bullwork.brokers.rabbitmq.address import Address
from bullwork.errors import BrokerRefused, BrokerUnavailable, BullworkError

T = TypeVar("T")
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[], Coroutine[Any, Any, Streams]]

TIMEOUT = 10.0
_CONNECT_TIMEOUT = 5.0
_TICK = 1.0
_FAILURES = (exceptions.AMQPError, exceptions.ChannelInvalidStateError, OSError, EOFError, RuntimeError)


async def dial(address: Address) -> Streams:
    return await asyncio.open_connection(address.host, address.port, ssl=address.tls)


class _Socket(TransportFactory):
    """Hands the library its streams, and keeps them so that a connection that hangs can be cut."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams

    async def create(self, url: URL, **kwargs: Any) -> Streams:
        return self.streams

    def cut(self) -> None:
        self.streams[1].transport.abort()


class Link:
    """Connects on demand, and again after a failure. Its users find their channels closed, and open new ones."""

    def __init__(self, address: Address, heartbeat: int = 5, route: Dial | None = None) -> None:
        self._address = address
        self._url = address.url.update_query(heartbeat=heartbeat)
        self._dial = route or (lambda: dial(address))
        self._connecting: asyncio.Task[AbstractConnection] | None = None
        self._open: tuple[aio_pika.Connection, AbstractConnection, _Socket] | None = None
        self._spare: list[Channel] = []
        self._calls: set[asyncio.Task[Any]] = set()

    async def call(self, work: Coroutine[Any, Any, T], timeout: float = TIMEOUT) -> T:
        """Bounds the work and translates its errors. Cancelling the caller leaves the work to finish, since the
        library closes a channel whose request is cancelled, and all its jobs would be delivered again."""
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        # Counted in ticks, so that time in which this process could not run is not blamed on the server.
        for _ in range(round(timeout / _TICK)):
            await asyncio.wait([task], timeout=_TICK)
            if task.done():
                break
        else:
            task.cancel()
            self.cut()
            raise BrokerUnavailable(
                f"{self._address.label} did not answer within {timeout:g} s. It may be unreachable, or be blocking "
                "publishers under a memory or disk alarm."
            )
        if task.cancelled():
            raise BrokerUnavailable(f"The connection to {self._address.label} was closed.")
        error = task.exception()
        if error is None or isinstance(error, BullworkError):
            return task.result()
        # The library ends the requests of a closed channel with a bare Exception.
        if isinstance(error, _FAILURES) or type(error) is Exception:
            raise self._explained(error) from None
        raise error

    async def connection(self) -> AbstractConnection:
        if self._open is not None and not self._open[2].streams[1].is_closing() and self._open[1].is_opened:
            return self._open[1]
        if self._connecting is None or self._connecting.done():
            self.cut()
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(self._forget)
        return await asyncio.shield(self._connecting)

    async def channel(self, *, confirms: bool = False) -> Channel:
        connection = await self.connection()
        return cast(Channel, await connection.channel(publisher_confirms=confirms, frame_buffer_size=0))

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Channel]:
        """A channel with confirms that nobody else is using, so that an error on it harms no other call."""
        connection = await self.connection()
        self._spare = [each for each in self._spare if each.connection is connection and not each.is_closed]
        channel = self._spare.pop() if self._spare else await self.channel(confirms=True)
        try:
            yield channel
        except (exceptions.AMQPChannelError, exceptions.DeliveryError):
            await channel.close()
            raise
        self._spare.append(channel)

    def cut(self) -> None:
        if self._open is not None:
            self._open[2].cut()
            self._open = None

    async def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        opened, self._open, self._connecting = self._open, None, None
        if opened is not None:
            # The handshake makes sure that the server has read the last acknowledgements.
            self._calls.add(closing := asyncio.create_task(opened[0].close()))
            closing.add_done_callback(self._forget)
            try:
                await asyncio.wait([closing], timeout=1)
            finally:
                opened[2].cut()

    async def _connect(self) -> AbstractConnection:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                socket = _Socket(await self._dial())
                connection = aio_pika.Connection(self._url, client_properties={"product": "bullwork"})
                connection.kwargs["transport_factory"] = socket
                try:
                    await connection.connect()
                except BaseException:
                    socket.cut()
                    raise
        except TimeoutError:
            raise BrokerUnavailable(f"{self._address.label} did not answer within {_CONNECT_TIMEOUT:g} s.") from None
        except (exceptions.InvalidFrameError, exceptions.ConnectionNotAllowed) as error:
            if "Connection.OpenOk" not in str(error) and "NOT_ALLOWED" not in str(error):
                raise
            raise BrokerRefused(
                f"{self._address.label} refused the virtual host. Check that it exists, that this user has "
                "permissions on it, and that its connection limit is not reached."
            ) from None
        assert connection.transport is not None
        self._open = (connection, connection.transport.connection, socket)
        return connection.transport.connection

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._calls.discard(task)
        with suppress(asyncio.CancelledError):
            task.exception()

    def _explained(self, error: BaseException) -> BrokerUnavailable:
        label, text = self._address.label, str(error) or type(error).__name__
        if isinstance(error, exceptions.ProbableAuthenticationError | exceptions.AuthenticationError):
            return BrokerRefused(f"{label} refused the login. Check the user name and password in the URL.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return BrokerRefused(f"{label} has a certificate that is not trusted: {text}. Add ?cafile=... to the URL.")
        if isinstance(error, exceptions.ChannelAccessRefused):
            return BrokerRefused(f"{label}: {text}. The user needs all three permissions on the namespace's names.")
        if isinstance(error, exceptions.ChannelPreconditionFailed) and "inequivalent" in text:
            return BrokerRefused(f"{label}: {text}. Another program declared that name; use another namespace.")
        if isinstance(error, exceptions.ChannelPreconditionFailed) and "message size" in text:
            return BrokerRefused(f"{label}: {text}. Send less data, or raise the server's max_message_size.")
        if isinstance(error, aiormq.DeliveryError):
            return BrokerUnavailable(f"{label} did not take the message. A length limit on the queue may be reached.")
        return BrokerUnavailable(f"Cannot reach {label}: {text}")
