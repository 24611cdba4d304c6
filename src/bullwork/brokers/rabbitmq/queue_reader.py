"""Takes a chosen number of messages from one AMQP queue."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any, NamedTuple

from pika import BasicProperties

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.rabbitmq.connection import Channel
from bullwork.brokers.rabbitmq.layout import Headers
from bullwork.support.bridge import wait_for_event

# How long a message that was counted may take to come, before asking whether another consumer got it.
_ARRIVAL_TIMEOUT = 0.02
#: RabbitMQ reports a count of 0 if a queue's leader has not answered within 0.25 s, and at once if there is no leader.
#: Only a request for a message, which the leader must answer, proves that a queue is empty.
SLOW_COUNT = 0.24


class Delivery(NamedTuple):
    """A message that is ours until it is acknowledged or its channel closes."""

    reader: QueueReader
    tag: int
    body: bytes
    headers: Headers

    @property
    def returns(self) -> int:
        """How often RabbitMQ has had it back from a consumer."""
        count = self.headers.get("x-delivery-count") if self.headers else 0
        return count if isinstance(count, int) else 0


class QueueReader:
    """Subscribes for one batch at a time.

    A quorum queue's prefetch count can be neither changed nor shared with other queues. So a lasting subscription would
    take jobs that the worker has no slot for, and would ignore the order of the worker's queues.
    """

    def __init__(self, channel: Channel, name: str, on_change: Callable[[], None] = lambda: None) -> None:
        self.channel = channel
        self.name = name
        self.arrived: deque[Delivery] = deque()
        #: When the server last proved that it had the channel open, by the wall clock, which runs during a suspend.
        self.open_at = 0.0
        #: Whether the latest count took so long that RabbitMQ may have given up on the queue's leader.
        self.count_was_slow = False
        self._created_at = time.monotonic()
        #: The mean size of the latest messages. Until some have come, they are taken to be large.
        self._usual_size = MAX_BATCH_BYTES
        self._on_change = on_change
        self._subscription: str | None = None
        self._prefetch = 0
        self._expected = 0
        self._complete = asyncio.Event()
        self._unacknowledged: dict[int, None] = {}
        channel.closed.add_done_callback(self._closed)
        channel.pika.add_on_cancel_callback(self._cancelled)

    @property
    def is_subscribed(self) -> bool:
        return self._subscription in self.channel.pika.consumer_tags

    async def count(self) -> int:
        """The messages that are ready. 0 is only a hint."""
        asked_at, began = time.time(), time.monotonic()
        reply = await self.channel.declare(self.name, passive=True)
        self.open_at, self.count_was_slow = asked_at, time.monotonic() - began >= SLOW_COUNT
        return reply.message_count or 0

    async def fetch_one(self) -> int | None:
        """Asks for one message. Returns how many more are ready, or None if the queue is certainly empty.

        Use it only after a count of 0, because pika ends the connection if it cannot decode such a message's headers.
        """
        await self.unsubscribe()
        if (message := await self.channel.get(self.name)) is None:
            return None
        self._receive(None, *message)
        return int(message[0].message_count)

    async def fill(self, goal: int) -> None:
        """Fetches until `arrived` has that many messages or a batch of bytes. RabbitMQ cannot limit a prefetch by
        bytes, so each fetch goes by the size of the messages before it."""
        while (had := len(self.arrived)) < goal:
            size = sum([len(delivery.body) for delivery in self.arrived])
            if size >= MAX_BATCH_BYTES:
                return
            await self.fetch(count := min(goal - had, (MAX_BATCH_BYTES - size) // self._usual_size or 1))
            if self.arrived:
                self._usual_size = sum([len(delivery.body) for delivery in self.arrived]) // len(self.arrived) or 1
            if len(self.arrived) < had + count:
                return

    async def fetch(self, count: int) -> None:
        """Adds up to `count` messages to `arrived`: fewer only if the queue seems to have run out."""
        await self.unsubscribe()
        self._expected = len(self.arrived) + count
        self._complete.clear()
        await self.subscribe(count)
        seen = -1
        while not await wait_for_event(self._complete, _ARRIVAL_TIMEOUT):
            if len(self.arrived) == seen and not await self.count():
                break
            seen = len(self.arrived)
        self._expected = 0
        await self.unsubscribe()

    async def subscribe(self, prefetch: int) -> None:
        channel = self.channel
        if self.is_subscribed:
            return
        if prefetch != self._prefetch:
            await channel.request(channel.pika.basic_qos, prefetch_count=prefetch)
            self._prefetch = prefetch
        self._subscription = (await channel.request(channel.pika.basic_consume, self.name, self._receive)).consumer_tag

    async def unsubscribe(self) -> None:
        if self.is_subscribed:
            await self.channel.request(self.channel.pika.basic_cancel, self._subscription)

    async def retire(self, age: float) -> None:
        """Closes the channel if it is that old and holds nothing."""
        if not (self._unacknowledged or self.channel.is_closed) and time.monotonic() > self._created_at + age:
            await self.unsubscribe()
            if not self._unacknowledged:
                await self.channel.close()

    def acknowledge(self, tags: Collection[int]) -> None:
        """Those that are older than every unfinished delivery are acknowledged with a single frame."""
        done = set(tags)
        oldest = list(takewhile(done.__contains__, self._unacknowledged))
        if oldest:
            self.channel.pika.basic_ack(oldest[-1], multiple=True)
        for tag in done.difference(oldest):
            self.channel.pika.basic_ack(tag)
        for tag in done:
            del self._unacknowledged[tag]

    def reject(self, tag: int) -> None:
        """Sends the message along its queue's dead-letter route."""
        self.channel.pika.basic_reject(tag, requeue=False)
        del self._unacknowledged[tag]

    def _receive(self, _: object, method: Any, properties: BasicProperties, body: bytes) -> None:
        self._unacknowledged[method.delivery_tag] = None
        self.arrived.append(Delivery(self, method.delivery_tag, body, properties.headers))
        if len(self.arrived) >= self._expected:
            self._expected = 0
            self._complete.set()
            self._on_change()

    def _cancelled(self, _: object) -> None:
        """The queue was deleted, so this channel should be retired at once."""
        self._created_at = -math.inf
        self._on_change()

    def _closed(self, _: object) -> None:
        self.arrived.clear()
        self._complete.set()
        self._on_change()
