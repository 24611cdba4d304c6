"""Takes a chosen number of messages from one AMQP queue."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import NamedTuple

from aiormq import Channel
from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.rabbitmq.frame_parser import returns_of
from bullwork.support.bridge import wait_for_event

# How long a message that was counted may take to come, before asking whether another consumer got it.
_PATIENCE = 0.02
#: RabbitMQ reports a count of 0 if a queue's leader has not answered within 0.25 s, and at once if there is no leader.
#: Only a request for a message, which the leader must answer, proves that a queue is empty.
SLOW_COUNT = 0.24


class Parcel(NamedTuple):
    """A message that is ours until it is acknowledged or its channel closes."""

    feed: Feed
    tag: int
    body: bytes
    #: How often RabbitMQ has had it back from a consumer.
    returns: int


class Feed:
    """A standing subscription would take jobs that the worker has no slot for, and from the wrong queue, since a
    quorum queue's prefetch can be neither shared nor changed. So each subscription is for one batch."""

    def __init__(self, channel: Channel, name: str, on_change: Callable[[], None]) -> None:
        self.channel = channel
        self.name = name
        self.arrived: deque[Parcel] = deque()
        #: Why the server closed the channel.
        self.error = ""
        #: When the server last proved that it had the channel open, on a clock that a suspend does not stop.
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
        channel.closing.add_done_callback(self._closed)
        channel.on_consumer_cancel_callbacks.add(self._cancelled)

    async def count(self) -> int:
        """The messages that are ready. 0 is only a hint."""
        asked_at, began = time.time(), time.monotonic()
        reply = await self.channel.queue_declare(self.name, passive=True)
        self.open_at, self.count_was_slow = asked_at, time.monotonic() - began >= SLOW_COUNT
        return reply.message_count or 0

    async def fetch_one(self) -> int | None:
        """Returns how many more are ready, or None if the queue is certainly empty."""
        await self.unsubscribe()
        message = await self.channel.basic_get(self.name)
        if not isinstance(message.delivery, Basic.GetOk):
            return None
        self.receive(message.delivery.delivery_tag or 0, message.body, returns_of(message.header))
        return message.delivery.message_count or 0

    async def fill(self, goal: int) -> None:
        """Fetches until `arrived` has that many messages or a batch of bytes. RabbitMQ cannot limit a prefetch by
        bytes, so each fetch goes by the size of the messages before it."""
        while (had := len(self.arrived)) < goal:
            size = sum([len(parcel.body) for parcel in self.arrived])
            if size >= MAX_BATCH_BYTES:
                return
            await self.fetch(count := min(goal - had, (MAX_BATCH_BYTES - size) // self._usual_size or 1))
            if self.arrived:
                self._usual_size = sum([len(parcel.body) for parcel in self.arrived]) // len(self.arrived) or 1
            if len(self.arrived) < had + count:
                return

    async def fetch(self, count: int) -> None:
        """Adds up to `count` messages to `arrived`: fewer only if the queue seems to have run out."""
        if count == 1:
            await self.fetch_one()
            return
        await self.unsubscribe()
        self._expected = len(self.arrived) + count
        self._complete.clear()
        await self.subscribe(count)
        seen = -1
        while not await wait_for_event(self._complete, _PATIENCE):
            if len(self.arrived) == seen and not await self.count():
                break
            seen = len(self.arrived)
        self._expected = 0
        await self.unsubscribe()

    async def subscribe(self, prefetch: int) -> None:
        if self._subscription in self.channel.consumers:
            return
        if prefetch != self._prefetch:
            await self.channel.basic_qos(prefetch_count=prefetch)
            self._prefetch = prefetch
        self._subscription = (await self.channel.basic_consume(self.name, _sifted_out)).consumer_tag

    async def unsubscribe(self) -> None:
        subscription, self._subscription = self._subscription, None
        if subscription is not None and subscription in self.channel.consumers:
            await self.channel.basic_cancel(subscription)

    async def retire(self, age: float) -> None:
        """Closes the channel if it is that old and holds nothing."""
        if not (self._unacknowledged or self.channel.is_closed) and time.monotonic() > self._created_at + age:
            await self.unsubscribe()
            if not self._unacknowledged:
                await self.channel.close()

    async def acknowledge(self, tags: Collection[int]) -> None:
        """One frame covers all that no unfinished delivery is older than."""
        done = set(tags)
        oldest = list(takewhile(done.__contains__, self._unacknowledged))
        if oldest:
            await self.channel.basic_ack(oldest[-1], multiple=True, wait=False)
        for tag in done.difference(oldest):
            await self.channel.basic_ack(tag, wait=False)
        # Only now: another call's frame could otherwise cover these first, and a second ack closes the channel.
        for tag in done:
            del self._unacknowledged[tag]

    async def reject(self, tag: int, *, requeue: bool) -> None:
        await self.channel.basic_reject(tag, requeue=requeue, wait=False)
        del self._unacknowledged[tag]

    def receive(self, tag: int, body: bytes, returns: int) -> None:
        self._unacknowledged[tag] = None
        self.arrived.append(Parcel(self, tag, body, returns))
        if len(self.arrived) >= self._expected:
            self._expected = 0
            self._complete.set()
            self._on_change()

    def _cancelled(self, _: object) -> None:
        """The queue was deleted, so this channel should be retired at once."""
        self._created_at = -math.inf
        self._on_change()

    def _closed(self, closing: asyncio.Future[object]) -> None:
        self.error = "" if closing.cancelled() else str(closing.exception() or "")
        self.arrived.clear()
        self._complete.set()
        self._on_change()


async def _sifted_out(message: DeliveredMessage) -> None:
    """Never called: the sieve takes deliveries before the library sees them."""
