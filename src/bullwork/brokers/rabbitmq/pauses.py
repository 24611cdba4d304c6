"""A queue is paused while its `@paused` queue holds a marker. Everything here runs on the background loop."""

from __future__ import annotations

import asyncio
import time

from pika.exceptions import ChannelClosedByBroker

from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.connection import NOT_FOUND, Channel
from bullwork.brokers.rabbitmq.queue_reader import SLOW_COUNT

#: A worker trusts what it last learned about a pause for this long.
PAUSE_CACHE = 0.1
# Less than a claim may take, so that a stalled `@paused` queue does not cost a worker the connection with its jobs.
_TIMEOUT = 5.0


async def is_paused(client: Client, queue: str) -> bool:
    """A count of 0 proves nothing, so this waits for an answer from the queue's leader, or raises."""
    link, spec = client.querying, client.layout.pause(queue)

    async def look() -> bool:
        await client.declare(link, spec)
        async with link.borrowed() as channel:
            return await _has_marker(channel, spec.name)

    async def work() -> bool:
        try:
            return await look()
        except ChannelClosedByBroker as error:
            if error.reply_code != NOT_FOUND:
                raise
            await client.declare(link, spec, again=True)
            return await look()

    return await link.call(work(), _TIMEOUT)


async def resume(client: Client, queue: str) -> None:
    # A purge misses a marker that another process is holding for a moment.
    await client.empty(spec := client.layout.pause(queue))
    while await is_paused(client, queue):
        await asyncio.sleep(0.02)
        await client.empty(spec)


async def _has_marker(channel: Channel, name: str) -> bool:
    async def is_counted() -> bool:
        # A process that holds the marker is counted as a consumer.
        reply = await channel.declare(name, passive=True)
        return bool(reply.message_count or reply.consumer_count)

    if await is_counted():
        return True
    # A slow count may be a false 0, so it is repeated. But only once, since on a slow network every count is slow.
    for _ in range(2):
        if await channel.get(name):
            await channel.close()  # That returns the marker.
            return True
        began = time.monotonic()
        if await is_counted():
            return True
        if time.monotonic() - began < SLOW_COUNT:
            break
    return False


class Pauses:
    """What one worker knows about the pauses of its queues."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[str, tuple[float, bool]] = {}

    async def is_paused(self, queue: str) -> bool:
        if (paused := self._recalled(queue)) is None:
            self._known[queue] = (time.monotonic(), paused := await is_paused(self._client, queue))
        return paused

    async def seems_paused(self, queue: str) -> bool:
        """This costs RabbitMQ no write to disk, but may wrongly return False. So it must not let a job start."""
        if (paused := self._recalled(queue)) is not None:
            return paused
        link, spec = self._client.querying, self._client.layout.pause(queue)
        return bool(await link.call(self._client.count(link, spec), _TIMEOUT))

    def _recalled(self, queue: str) -> bool | None:
        asked_at, paused = self._known.get(queue, (-PAUSE_CACHE, False))
        return paused if time.monotonic() - asked_at < PAUSE_CACHE else None
