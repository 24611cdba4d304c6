"""Broadcasts on RabbitMQ: a fanout exchange for each channel, and a private queue for each listener."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiormq import Channel, exceptions
from aiormq.abc import DeliveredMessage

from bullwork.bridge import cancel_and_wait, on_io_loop
from bullwork.brokers.contracts import Bus, Inbox
from bullwork.brokers.rabbitmq.client import Client
from bullwork.errors import BrokerUnavailable

# A listener that is frozen or slow loses the oldest, rather than fill the server.
_LISTENER: dict[str, Any] = {"x-queue-type": "classic", "x-max-length": 10_000, "x-message-ttl": 60_000}
_RECONNECT_PAUSE = 0.5


class RabbitBus(Bus):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._declared: set[str] = set()

    async def publish(self, channel: str, payload: bytes) -> None:
        await self._client.tell(self._publish(self._client.layout.exchange(channel), payload))

    async def has_listeners(self, channel: str) -> bool:
        """RabbitMQ returns a message that no queue takes. Listeners ignore an empty one."""
        return await self._client.tell(self._publish(self._client.layout.exchange(channel), b""))

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[Inbox]:
        inbox, loop = Inbox(), asyncio.get_running_loop()

        async def receive(message: DeliveredMessage) -> None:
            if message.body:
                with suppress(RuntimeError):  # Its loop has closed.
                    loop.call_soon_threadsafe(inbox.put, message.body)

        async def listen() -> Channel:
            listener = await self._client.asking.channel()
            await listener.exchange_declare(exchange, exchange_type="fanout", durable=True)
            queue = (await listener.queue_declare(exclusive=True, auto_delete=True, arguments=_LISTENER)).queue or ""
            await listener.basic_consume(queue, receive, no_ack=True)
            await listener.queue_bind(queue, exchange)
            return listener

        async def keep_listening(listener: Channel) -> None:
            try:
                while True:
                    await asyncio.wait([listener.closing])
                    await asyncio.sleep(_RECONNECT_PAUSE)
                    with suppress(BrokerUnavailable):
                        listener = await self._client.ask(listen())
            finally:
                if not listener.is_closed:
                    with suppress(BrokerUnavailable):
                        await self._client.ask(listener.close())

        exchange = self._client.layout.exchange(channel)
        task = asyncio.create_task(on_io_loop(keep_listening(await self._client.ask(listen()))))
        try:
            yield inbox
        finally:
            await cancel_and_wait(task)

    async def _publish(self, exchange: str, payload: bytes) -> bool:
        await self._client.check_unblocked()
        async with self._client.publishing.borrowed() as channel:
            if exchange not in self._declared:
                await channel.exchange_declare(exchange, exchange_type="fanout", durable=True)
                self._declared.add(exchange)
            try:
                await channel.basic_publish(payload, exchange=exchange, mandatory=True)
            except exceptions.PublishError:
                return False
            except exceptions.ChannelNotFoundEntity:
                self._declared.discard(exchange)
                raise
        return True
