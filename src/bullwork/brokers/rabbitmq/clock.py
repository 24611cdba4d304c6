"""Reads RabbitMQ's clock, which the processes of a set-up without a store go by.

AMQP has no request for the time, but RabbitMQ stamps a message with the current second as it dead-letters it.
"""

from __future__ import annotations

import asyncio
import time
from datetime import datetime

from pika import BasicProperties

from bullwork.brokers.contracts.clock import Validity
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.connection import Channel
from bullwork.brokers.rabbitmq.layout import Outgoing, Spec
from bullwork.errors import BrokerUnavailable
from bullwork.support.bridge import on_io_loop

# A reading makes RabbitMQ create and delete a queue, and clocks drift slowly.
_READ_EVERY = 600.0
_POLL = 0.02


class ServerClock:
    def __init__(self, client: Client) -> None:
        self._client = client
        #: How far the server's clock is ahead of this machine's.
        self._offset = 0.0
        self._validity = Validity(_READ_EVERY)

    async def read(self) -> float:
        if self._validity.has_lapsed():
            await on_io_loop(self._refresh())
        return time.time() + self._offset

    async def _refresh(self) -> None:
        try:
            await self._client.run_publish(self._measure())
        except BrokerUnavailable:
            # Workers must drain a server that blocks publishers, so they go by the last reading then.
            if not self._client.publishing.is_blocked:
                raise

    async def _measure(self) -> None:
        await self._client.check_unblocked()
        link, spec = self._client.publishing, self._client.layout.clock()
        async with link.locked(self._client.reading_clock):
            if not self._validity.has_lapsed():
                return
            async with link.borrowed() as channel:
                await channel.declare(spec.name, exclusive=True, arguments=spec.arguments)
                second, least, most = await _stamp(channel, spec)
                if not least <= self._offset <= most:
                    # Waiting for the server's next second to begin gives the offset to within two readings.
                    first = second
                    while second == first:
                        await asyncio.sleep(_POLL)
                        second, least, _ = await _stamp(channel, spec)
                    self._offset = least
                await channel.request(channel.pika.queue_delete, spec.name)
            self._validity.renew()


async def _stamp(channel: Channel, spec: Spec) -> tuple[float, float, float]:
    """The server's second, and the least and the most by which its clock can be ahead of this machine's."""

    async def take() -> tuple[int, BasicProperties]:
        while (message := await channel.get(spec.name)) is None:
            pass
        return message[0].delivery_tag, message[1]

    await channel.publish([Outgoing(spec, b"")])
    tag, _ = await take()
    asked_at = time.time()
    channel.pika.basic_reject(tag, requeue=False)
    tag, properties = await take()
    answered_at = time.time()
    channel.pika.basic_ack(tag)
    match properties.headers:
        case {"x-death": [{"time": datetime() as moment}]}:
            second = moment.timestamp()
            return second, second - answered_at, second + 1 - asked_at
    raise BrokerUnavailable("RabbitMQ did not stamp a dead-lettered message with the time.")
