"""pika's connections and channels, with coroutines in place of callbacks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import pika
import pika.channel
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.exceptions import ChannelClosedByBroker
from pika.spec import Basic

from bullwork.brokers.rabbitmq.layout import Outgoing
from bullwork.brokers.rabbitmq.transport import IOServices, Streams, StreamTransport

#: The statuses with which RabbitMQ closes a channel.
ACCESS_REFUSED, NOT_FOUND, LOCKED, PRECONDITION_FAILED = 403, 404, 405, 406

_PERSISTENT = pika.BasicProperties(delivery_mode=2)


def _is_foreign(record: logging.LogRecord) -> bool:
    return record.threadName != "bullwork-io"


# pika logs several errors for each broken connection, which bullwork reports in one line. An application's own use of
# pika is on other threads, and is left alone. A channel's errors are kept, since they tell of a message that it drops.
for _name in ("connection", "callback", "heartbeat", "adapters.base_connection", "adapters.utils.connection_workflow"):
    logging.getLogger(f"pika.{_name}").addFilter(_is_foreign)
logging.getLogger("pika.channel").addFilter(lambda record: _is_foreign(record) or record.levelno >= logging.ERROR)


def status_of(error: BaseException) -> int | None:
    """The status with which the server closed a channel, if that is what the error says."""
    return error.reply_code if isinstance(error, ChannelClosedByBroker) else None


def _resolve(future: asyncio.Future[Any], value: object = None) -> None:
    if not future.done():
        future.set_result(value)


class Connection:
    def __init__(self, streams: Streams, parameters: pika.ConnectionParameters) -> None:
        loop = asyncio.get_running_loop()
        #: Whether the server is blocking publishers.
        self.is_blocked = False
        self._transport = StreamTransport(streams)
        #: The result of each is the error. That of `_opened` is None if the connection opened.
        self._opened, self._closed = loop.create_future(), loop.create_future()
        self._pika = AsyncioConnection(
            parameters,
            on_open_callback=lambda _: _resolve(self._opened),
            on_open_error_callback=lambda _, error: _resolve(self._opened, error),
            on_close_callback=lambda _, error: _resolve(self._closed, error),
            custom_ioloop=IOServices(self._transport),
        )
        self._pika.add_on_connection_blocked_callback(lambda *_: setattr(self, "is_blocked", True))
        self._pika.add_on_connection_unblocked_callback(lambda *_: setattr(self, "is_blocked", False))

    @property
    def is_open(self) -> bool:
        return self._pika.is_open and not self._transport.is_closing()

    async def open(self) -> None:
        try:
            if error := await self._opened:
                raise error
        except BaseException:
            self.cut()
            raise

    async def channel(self, *, confirms: bool = False) -> Channel:
        channel = Channel(self._pika)
        await channel.open(confirms=confirms)
        return channel

    def cut(self) -> None:
        self._transport.cut()

    async def close(self) -> None:
        """The handshake makes sure that the server has read the last acknowledgements."""
        try:
            if self.is_open:
                self._pika.close()
                await asyncio.wait([self._closed], timeout=1)
        finally:
            self.cut()


class Channel:
    """One AMQP channel. For requests that have no reply, use its `pika` attribute directly."""

    def __init__(self, connection: AsyncioConnection) -> None:
        loop = asyncio.get_running_loop()
        #: Its result is the reason, as an exception.
        self.closed: asyncio.Future[Exception] = loop.create_future()
        self._opened: asyncio.Future[Any] = loop.create_future()
        #: The reply to the latest get, and to the latest publish.
        self._got = self._confirmed = self._opened
        self._awaited: set[asyncio.Future[Any]] = set()
        self._published = 0
        self._unconfirmed: dict[int, Outgoing] = {}
        self._refused: set[int] = set()
        self._returned: set[bytes] = set()
        self.pika: pika.channel.Channel = connection.channel(on_open_callback=partial(_resolve, self._opened))
        self.pika.add_on_close_callback(self._on_close)
        self.pika.add_callback(lambda _: _resolve(self._got), [Basic.GetEmpty], one_shot=False)
        self.pika.add_on_return_callback(lambda _channel, _method, _properties, body: self._returned.add(body))

    @property
    def is_closed(self) -> bool:
        return not self.pika.is_open

    async def open(self, *, confirms: bool) -> None:
        await self._reply(self._opened)
        if confirms:
            await self.request(self.pika.confirm_delivery, self._on_confirm)

    async def request(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `pika`, and returns the server's reply."""
        reply = self._expect()
        method(*args, **kwargs, callback=partial(_resolve, reply))
        return (await self._reply(reply)).method

    async def declare(self, queue: str, **options: Any) -> Any:
        return await self.request(self.pika.queue_declare, queue, **options)

    async def get(self, queue: str) -> tuple[Any, pika.BasicProperties, bytes] | None:
        """One message with its method and properties, or None if the queue is empty."""
        reply = self._got = self._expect()
        self.pika.basic_get(queue, lambda _, *message: _resolve(reply, message))
        message: tuple[Any, pika.BasicProperties, bytes] | None = await self._reply(reply)
        return message

    async def publish(self, messages: Sequence[Outgoing], exchange: str = "") -> list[Outgoing]:
        """Needs a channel with confirms that nobody else is using. Returns those that RabbitMQ refused or could not
        route."""
        if not messages:
            return []
        self._confirmed = self._expect()
        numbered = dict(enumerate(messages, self._published + 1))
        self._published += len(messages)
        self._unconfirmed = numbered.copy()
        for spec, body, headers in messages:
            properties = pika.BasicProperties(delivery_mode=2, headers=headers) if headers else _PERSISTENT
            self.pika.basic_publish(exchange, spec.name, body, properties, mandatory=True)
        await self._reply(self._confirmed)
        # A message is returned before it is confirmed.
        refused, returned, self._refused, self._returned = self._refused, self._returned, set(), set()
        return [each for tag, each in numbered.items() if tag in refused or (returned and each.body in returned)]

    def start_closing(self) -> None:
        if not (self.pika.is_closing or self.pika.is_closed):
            self.pika.close()

    async def close(self) -> None:
        self.start_closing()
        await asyncio.shield(self.closed)

    def _expect(self) -> asyncio.Future[Any]:
        if self.closed.done():
            raise self.closed.result().with_traceback(None)
        return asyncio.get_running_loop().create_future()

    async def _reply(self, reply: asyncio.Future[Any]) -> Any:
        self._awaited.add(reply)
        try:
            if isinstance(value := await reply, Exception):
                raise value.with_traceback(None)
            return value
        finally:
            self._awaited.discard(reply)

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = list(takewhile(last.__ge__, self._unconfirmed)) if frame.method.multiple else [last]
        for tag in tags:
            self._unconfirmed.pop(tag, None)
        if isinstance(frame.method, Basic.Nack):
            self._refused.update(tags)
        if not self._unconfirmed:
            _resolve(self._confirmed)

    def _on_close(self, _: object, reason: Exception) -> None:
        for waiting in (self.closed, *self._awaited):
            _resolve(waiting, reason)
