"""Broadcasts on RabbitMQ: a fanout exchange for each channel, and a private queue for each process that listens."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

from pika.exceptions import ChannelClosedByBroker

from bullwork.brokers.contracts import Bus, Inbox
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.connection import Channel
from bullwork.brokers.rabbitmq.layout import Outgoing, Spec
from bullwork.errors import BrokerUnavailable
from bullwork.support.bridge import PerLoop, call_soon_on, on_io_loop

# A listener that is frozen or slow loses its oldest messages, so that it cannot fill the server.
_LISTENER: dict[str, Any] = {"x-queue-type": "classic", "x-max-length": 10_000, "x-message-ttl": 60_000}
_RECONNECT_PAUSE = 0.5
# A fanout exchange ignores the name of the queue.
_EVERY_QUEUE = Spec("", {})


class RabbitBus(Bus):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._declared: set[str] = set()
        self._listeners = PerLoop[dict[str, _Listener]](dict, _close_all)

    async def publish(self, channel: str, payload: bytes) -> None:
        await self._client.run_publish(self._publish(self._client.layout.exchange(channel), payload))

    async def has_listeners(self, channel: str) -> bool:
        """RabbitMQ returns a message that no queue takes. Listeners ignore an empty one."""
        return await self._client.run_publish(self._publish(self._client.layout.exchange(channel), b""))

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[Inbox]:
        async def join() -> None:
            listeners = self._listeners.get()
            if exchange not in listeners:
                listeners[exchange] = _Listener(self._client, exchange)
            listeners[exchange].inboxes[inbox] = loop
            await asyncio.shield(listeners[exchange].first_try)

        async def leave() -> None:
            listeners = self._listeners.get()
            if exchange in listeners:
                listeners[exchange].inboxes.pop(inbox, None)
                if not listeners[exchange].inboxes:
                    await listeners.pop(exchange).close()

        inbox, loop, exchange = Inbox(), asyncio.get_running_loop(), self._client.layout.exchange(channel)
        try:
            await on_io_loop(join())
            yield inbox
        finally:
            await asyncio.shield(on_io_loop(leave()))

    async def _publish(self, exchange: str, payload: bytes) -> bool:
        await self._client.check_unblocked()
        async with self._client.publishing.borrowed() as channel:
            if exchange not in self._declared:
                await _declare(channel, exchange)
                self._declared.add(exchange)
            try:
                return not await channel.publish([Outgoing(_EVERY_QUEUE, payload)], exchange)
            except ChannelClosedByBroker:
                self._declared.discard(exchange)  # It may have been deleted.
                raise


class _Listener:
    """One AMQP channel and queue for all of a process's subscriptions to an exchange. Runs on the background loop."""

    def __init__(self, client: Client, exchange: str) -> None:
        self._client = client
        self._exchange = exchange
        self.inboxes: dict[Inbox, asyncio.AbstractEventLoop] = {}
        self.first_try = asyncio.create_task(client.run_query(self._listen()))
        # It is told to stop, since cancelling it could leave a channel that is being opened without an owner.
        self._stop = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep_listening())

    async def close(self) -> None:
        self._stop.set_result(None)
        await asyncio.wait([self._task], timeout=1)

    async def _keep_listening(self) -> None:
        opening: Awaitable[Channel] = self.first_try
        while True:
            with suppress(BrokerUnavailable):
                channel = await opening
                await asyncio.wait([channel.closed, self._stop], return_when=asyncio.FIRST_COMPLETED)
                if not channel.is_closed:
                    await self._client.run_query(channel.close())
            if (await asyncio.wait([self._stop], timeout=_RECONNECT_PAUSE))[0]:
                return
            opening = self._client.run_query(self._listen())

    async def _listen(self) -> Channel:
        channel = await self._client.querying.channel()
        await _declare(channel, self._exchange)
        queue = (await channel.declare("", exclusive=True, auto_delete=True, arguments=_LISTENER)).queue
        await channel.request(channel.pika.basic_consume, queue, self._receive, auto_ack=True)
        await channel.request(channel.pika.queue_bind, queue, self._exchange)
        return channel

    def _receive(self, _channel: object, _method: object, _properties: object, body: bytes) -> None:
        for inbox, loop in self.inboxes.items() if body else ():
            call_soon_on(loop, inbox.put, body)


async def _declare(channel: Channel, exchange: str) -> None:
    await channel.request(channel.pika.exchange_declare, exchange, "fanout", durable=True)


async def _close_all(listeners: dict[str, _Listener]) -> None:
    while listeners:
        await listeners.popitem()[1].close()
