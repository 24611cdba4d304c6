"""Reads RabbitMQ's clock, which the processes of a set-up without a store go by.

AMQP has no request for the time, but RabbitMQ stamps a message with the current second as it dead-letters it.
"""

from __future__ import annotations

import asyncio
import time
from datetime import datetime

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from bullwork.brokers.rabbitmq.client import Client
from bullwork.errors import BrokerUnavailable
from bullwork.support.bridge import on_io_loop

# A reading makes RabbitMQ create and delete a queue, and clocks drift slowly.
_READ_EVERY = 600.0
_JUMP = 0.05
_POLL = 0.02


class ServerClock:
    def __init__(self, client: Client) -> None:
        self._client = client
        #: The server's clock less this machine's.
        self._offset = 0.0
        #: This machine's wall clock and monotonic clock at the latest reading.
        self._read_at: tuple[float, float] | None = None

    async def read(self) -> float:
        if self._is_stale():
            await on_io_loop(self._refresh())
        return time.time() + self._offset

    async def _refresh(self) -> None:
        try:
            await self._client.tell(self._measure())
        except BrokerUnavailable:
            # Workers must drain a server that blocks publishers, so they go by the last reading then.
            if not self._client.publishing.is_blocked:
                raise

    def _is_stale(self) -> bool:
        if self._read_at is None:
            return True
        age = time.monotonic() - self._read_at[1]
        return age > _READ_EVERY or abs(time.time() - self._read_at[0] - age) > _JUMP

    async def _measure(self) -> None:
        await self._client.check_unblocked()
        link, spec = self._client.publishing, self._client.layout.clock()
        async with link.turn(self._client.reading_clock):
            if not self._is_stale():
                return
            stamped = asyncio.Queue[DeliveredMessage]()
            async with link.borrowed() as channel:
                await channel.queue_declare(spec.name, exclusive=True, auto_delete=True, arguments=spec.arguments)
                await channel.basic_consume(spec.name, stamped.put)
                second, least, most = await _stamp(channel, spec.name, stamped)
                if not least <= self._offset <= most:
                    # The start of the next second tells the offset to within two readings.
                    first = second
                    while second == first:
                        await asyncio.sleep(_POLL)
                        second, least, _ = await _stamp(channel, spec.name, stamped)
                    self._offset = least
                await channel.close()
            self._read_at = (time.time(), time.monotonic())


async def _stamp(channel: Channel, queue: str, arrivals: asyncio.Queue[DeliveredMessage]) -> tuple[float, float, float]:
    """The server's second, and the least and the most by which its clock can be ahead of this machine's."""
    await channel.basic_publish(b"", routing_key=queue)
    plain = await arrivals.get()
    asked_at = time.time()
    await channel.basic_reject(plain.delivery_tag or 0, requeue=False)
    stamped = await arrivals.get()
    answered_at = time.time()
    await channel.basic_ack(stamped.delivery_tag or 0)
    match stamped.header.properties.headers:
        case {"x-death": [{"time": datetime() as moment}]}:
            second = moment.timestamp()
            return second, second - answered_at, second + 1 - asked_at
    raise BrokerUnavailable("RabbitMQ did not stamp a dead-lettered message with the time.")
