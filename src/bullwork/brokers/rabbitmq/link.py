"""One AMQP connection. Everything here runs on the background loop, where no handler can hold up heartbeats."""

from __future__ import annotations

import asyncio
import itertools
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, cast

from aiormq import Channel, exceptions
from aiormq.abc import AbstractConnection

from bullwork.brokers.contracts import TooLarge
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.batch import publish_batch
from bullwork.brokers.rabbitmq.frame_parser import Sieve
from bullwork.brokers.rabbitmq.queue_reader import Feed
from bullwork.brokers.rabbitmq.transport import Connection, Dial, Socket, dial
from bullwork.errors import BrokerRefused, BrokerUnavailable, BullworkError

T = TypeVar("T")

TIMEOUT = 10.0
_CONNECT_TIMEOUT = 5.0
_TICK = 0.5
_NOT_ALLOWED = 530
#: Calls beyond this many wait for a channel. RabbitMQ allows 2,047 on a connection, and hosted services far fewer.
SHARED_CHANNELS = 16
_FAILURES = (exceptions.AMQPError, exceptions.ChannelInvalidStateError, OSError, EOFError, RuntimeError)


class Link:
    """Connects on demand, and again after a failure. Its users find their channels closed, and open new ones."""

    def __init__(self, address: Address, heartbeat: int = 5, route: Dial | None = None) -> None:
        self._address = address
        self._url = address.url.update_query(heartbeat=heartbeat)
        self._dial = route or (lambda: dial(address))
        self._connecting: asyncio.Task[AbstractConnection] | None = None
        self._open: Connection | None = None
        self._numbers = itertools.count()
        self._spare: list[Channel] = []
        self._lendable = asyncio.Semaphore(SHARED_CHANNELS)
        self._calls: set[asyncio.Task[Any]] = set()
        #: The calls that are waiting for other calls, not for the server.
        self._queued: set[asyncio.Task[Any] | None] = set()
        self._turns_ended = 0

    @property
    def is_blocked(self) -> bool:
        return self._open is not None and self._open.socket.sieve.is_blocked and self._open.is_usable

    def blocked_error(self) -> BrokerUnavailable:
        return BrokerUnavailable(
            f"{self._address.label} is blocking publishers under a memory or disk alarm. Let the workers drain its "
            "queues, or give it more room."
        )

    async def call(self, work: Coroutine[Any, Any, T], timeout: float = TIMEOUT, *, outlast_alarm: bool = False) -> T:
        """Bounds the work and translates its errors. Cancelling the caller leaves the work to finish, since the
        library closes a channel whose request is cancelled, and all its jobs would be delivered again."""
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        # Counted in ticks, so that time in which this process could not run is not blamed on the server.
        ticks, turns = round(timeout / _TICK), self._turns_ended
        while not (await asyncio.wait([task], timeout=_TICK))[0]:
            if self.is_blocked:
                # The connection stays, so that later calls know of the alarm before they send anything.
                if not outlast_alarm:
                    if task in self._queued:
                        task.cancel()
                    raise self.blocked_error()
            elif task in self._queued and turns != self._turns_ended:
                turns = self._turns_ended  # The line is moving, however long it is.
            elif (ticks := ticks - 1) <= 0:
                task.cancel()
                self.cut()
                raise BrokerUnavailable(f"{self._address.label} did not answer within {timeout:g} s.")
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
        if self._open is not None and self._open.is_usable:
            return self._open.protocol
        if self._connecting is None or self._connecting.done():
            self.cut()
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(self._forget)
        return await asyncio.shield(self._connecting)

    async def channel(self, *, confirms: bool = False) -> Channel:
        connection = await self.connection()
        # The library would reuse the number of a channel that the server has closed before it has answered that
        # close, which ends the connection. So the numbers go round.
        most = connection.connection_tune.channel_max or 65_535
        numbers = (next(self._numbers) % most + 1 for _ in range(most))
        if (number := next((each for each in numbers if each not in connection.channels), None)) is None:
            raise BrokerUnavailable(f"All {most} channels of a connection to {self._address.label} are in use.")
        return cast(Channel, await connection.channel(number, publisher_confirms=confirms, frame_buffer_size=0))

    async def feed(self, queue: str, on_change: Callable[[], None] = lambda: None) -> Feed:
        channel = await self.channel()
        feed, receivers = Feed(channel, queue, on_change), self._sieve(channel).receivers
        receiver = receivers[channel.number] = feed.receive

        def forget(_: object) -> None:
            # The number may have passed to another channel by now.
            if receivers.get(channel.number) is receiver:
                del receivers[channel.number]

        channel.closing.add_done_callback(forget)
        return feed

    @asynccontextmanager
    async def turn(self, lock: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
        """Holds the lock. Waiting for it does not count against a call's time while the calls ahead succeed."""
        self._queued.add(task := asyncio.current_task())
        try:
            await lock.acquire()
        finally:
            self._queued.discard(task)
        try:
            yield
            self._turns_ended += 1
        finally:
            lock.release()

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Channel]:
        """A channel with confirms that nobody else is using, so that an error on it harms no other call."""
        async with self.turn(self._lendable):
            connection = await self.connection()
            self._spare = [each for each in self._spare if each.connection is connection and not each.is_closed]
            channel = self._spare.pop() if self._spare else await self.channel(confirms=True)
            try:
                yield channel
            except Exception:
                await channel.close()
                raise
            except asyncio.CancelledError:
                # A reply may still come, so the channel is of no use to the next call.
                self._calls.add(closing := asyncio.create_task(channel.close()))
                closing.add_done_callback(self._forget)
                raise
            self._spare.append(channel)

    async def publish(self, messages: Sequence[tuple[str, bytes]]) -> list[int]:
        """Returns the indexes of the (queue, body) pairs that RabbitMQ turned down."""
        async with self.borrowed() as channel:
            return await publish_batch(channel, self._sieve(channel), messages)

    def cut(self) -> None:
        if self._open is not None:
            self._open.socket.cut()
            self._open = None

    async def close(self) -> None:
        if self._connecting is not None:
            self._connecting.cancel()
        opened, self._open, self._connecting = self._open, None, None
        if opened is not None:
            # The handshake makes sure that the server has read the last acknowledgements.
            self._calls.add(closing := asyncio.create_task(opened.close()))
            closing.add_done_callback(self._forget)
            try:
                await asyncio.wait([closing], timeout=1)
            finally:
                opened.socket.cut()

    async def _connect(self) -> AbstractConnection:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                connection = Connection(self._url, socket := Socket(await self._dial()))
                try:
                    await connection.connect()
                except BaseException:
                    socket.cut()
                    if socket.sieve.close_code != _NOT_ALLOWED:
                        raise
                    raise BrokerRefused(
                        f"{self._address.label} refused the virtual host. Check that it exists, that this user has "
                        "permissions on it, and that its connection limit is not reached."
                    ) from None
        except TimeoutError:
            raise BrokerUnavailable(f"{self._address.label} did not answer within {_CONNECT_TIMEOUT:g} s.") from None
        self._open = connection
        return connection.protocol

    def _sieve(self, channel: Channel) -> Sieve:
        if self._open is None or self._open.protocol is not channel.connection:
            raise ConnectionError("the connection was closed")
        return self._open.socket.sieve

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
            return TooLarge(f"{label}: {text}. Send less data, or raise the server's max_message_size.")
        return BrokerUnavailable(f"Cannot reach {label}: {text}")
