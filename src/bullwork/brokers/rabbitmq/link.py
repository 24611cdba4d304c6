"""One AMQP connection. Everything here runs on the background loop, where no handler can hold up heartbeats."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from pika import exceptions

from bullwork.brokers.contracts import TooLarge
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.connection import ACCESS_REFUSED, PRECONDITION_FAILED, Channel, Connection, status_of
from bullwork.brokers.rabbitmq.transport import Dial, dial
from bullwork.errors import BrokerRefused, BrokerUnavailable, BullworkError

T = TypeVar("T")

TIMEOUT = 10.0
_CONNECT_TIMEOUT = 5.0
_TICK = 0.5
#: Calls beyond this many wait for a channel. RabbitMQ allows 2,047 on a connection, and hosted services far fewer.
SHARED_CHANNELS = 16


class Link:
    """Connects on demand, and again after a failure. Its users find their channels closed, and open new ones."""

    def __init__(self, address: Address, heartbeat: int = 5, route: Dial | None = None) -> None:
        self._address = address
        self._heartbeat = heartbeat
        self._dial = route or (lambda: dial(address))
        self._connecting: asyncio.Task[Connection] | None = None
        self._open: Connection | None = None
        self._spare: list[Channel] = []
        self._lendable = asyncio.Semaphore(SHARED_CHANNELS)
        self._calls: set[asyncio.Task[Any]] = set()
        #: The calls that are waiting for a lock, and so for other calls rather than for the server.
        self._queued: set[asyncio.Task[Any] | None] = set()
        self._locks_released = 0

    @property
    def is_blocked(self) -> bool:
        return self._open is not None and self._open.is_blocked and self._open.is_open

    def blocked_error(self) -> BrokerUnavailable:
        return BrokerUnavailable(
            f"{self._address.label} is blocking publishers under a memory or disk alarm. Let the workers drain its "
            "queues, or give it more room."
        )

    async def call(self, work: Coroutine[Any, Any, T], timeout: float = TIMEOUT, *, outlast_alarm: bool = False) -> T:
        """Runs the work with a time limit, and translates its errors.

        If the caller is cancelled, the work still finishes, because an abandoned request could leave a message or a
        subscription without an owner.
        """
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        # The limit is counted in ticks, so that time in which this process could not run is not blamed on the server.
        ticks, released = round(timeout / _TICK), self._locks_released
        while not (await asyncio.wait([task], timeout=_TICK))[0]:
            if self.is_blocked:
                # The connection stays, so that later calls know of the alarm before they send anything.
                if not outlast_alarm:
                    if task in self._queued:
                        task.cancel()
                    raise self.blocked_error()
            elif task in self._queued and released != self._locks_released:
                released = self._locks_released  # The calls ahead of this one are succeeding.
            elif (ticks := ticks - 1) <= 0:
                task.cancel()
                self.cut()
                raise BrokerUnavailable(f"{self._address.label} did not answer within {timeout:g} s.")
        if task.cancelled():
            raise BrokerUnavailable(f"The connection to {self._address.label} was closed.")
        error = task.exception()
        if error is None or isinstance(error, BullworkError):
            return task.result()
        if isinstance(error, exceptions.AMQPError | OSError):
            raise self._explained(error) from None
        raise error

    async def connection(self) -> Connection:
        if self._open is not None and self._open.is_open:
            return self._open
        if self._connecting is None or self._connecting.done():
            self.cut()
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(self._forget)
        return await asyncio.shield(self._connecting)

    async def channel(self, *, confirms: bool = False) -> Channel:
        return await (await self.connection()).channel(confirms=confirms)

    @asynccontextmanager
    async def locked(self, lock: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
        """Holds the lock. Waiting for it does not count against a call's time while the calls ahead succeed."""
        self._queued.add(task := asyncio.current_task())
        try:
            await lock.acquire()
        finally:
            self._queued.discard(task)
        try:
            yield
            self._locks_released += 1
        finally:
            lock.release()

    @asynccontextmanager
    async def borrowed(self) -> AsyncIterator[Channel]:
        """A channel with confirms that nobody else is using, so that an error on it harms no other call."""
        async with self.locked(self._lendable):
            await self.connection()
            self._spare = [each for each in self._spare if not each.is_closed]
            channel = self._spare.pop() if self._spare else await self.channel(confirms=True)
            try:
                yield channel
            except BaseException:
                # A reply may still come, so the channel is of no use to the next call.
                channel.start_closing()
                raise
            self._spare.append(channel)

    def cut(self) -> None:
        if self._open is not None:
            self._open.cut()
            self._open = None

    async def close(self) -> None:
        # Work that has outlived its caller would connect again, and could subscribe for a consumer that is gone.
        for call in self._calls:
            call.cancel()
        if self._connecting is not None:
            self._connecting.cancel()
        opened, self._open, self._connecting = self._open, None, None
        if opened is not None:
            await opened.close()

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                connection = Connection(await self._dial(), self._address.parameters(self._heartbeat))
                await connection.open()
        except TimeoutError:
            raise BrokerUnavailable(f"{self._address.label} did not answer within {_CONNECT_TIMEOUT:g} s.") from None
        self._open = connection
        return connection

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._calls.discard(task)
        with suppress(asyncio.CancelledError):
            task.exception()

    def _explained(self, error: BaseException) -> BrokerUnavailable:
        label, status = self._address.label, status_of(error)
        text = getattr(error, "reply_text", "") or str(error) or type(error).__name__
        # pika says "probable" of any connection that ends during the login, so the server's own word decides.
        if isinstance(error, exceptions.ProbableAuthenticationError) and "ACCESS_REFUSED" in text:
            return BrokerRefused(f"{label} refused the login. Check the user name and password in the URL.")
        if isinstance(error, exceptions.AuthenticationError):
            return BrokerRefused(f"{label} does not offer this kind of login. Check auth= in the URL.")
        if isinstance(error, exceptions.ProbableAccessDeniedError) and "NOT_ALLOWED" in text:
            return BrokerRefused(
                f"{label} refused the virtual host. Check that it exists, that this user has permissions on it, and "
                "that its connection limit is not reached."
            )
        if isinstance(error, exceptions.NoFreeChannels):
            return BrokerUnavailable(f"All the channels of a connection to {label} are in use. Raise its channel_max.")
        if isinstance(error, ssl.SSLCertVerificationError):
            return BrokerRefused(f"{label} has a certificate that is not trusted: {text}. Add ?cafile=... to the URL.")
        if status == ACCESS_REFUSED:
            return BrokerRefused(f"{label}: {text}. The user needs all three permissions on the namespace's names.")
        if status == PRECONDITION_FAILED and "inequivalent" in text:
            return BrokerRefused(f"{label}: {text}. Another program declared that name; use another namespace.")
        if status == PRECONDITION_FAILED and "message size" in text:
            return TooLarge(f"{label}: {text}. Send less data, or raise the server's max_message_size.")
        return BrokerUnavailable(f"Cannot reach {label}: {text}")
