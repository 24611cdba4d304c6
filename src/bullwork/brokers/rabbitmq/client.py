"""A process's shared connections: declaring, publishing, counting and browsing."""

from __future__ import annotations

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from pika.exceptions import AMQPError, ChannelClosedByBroker

from bullwork.brokers.contracts import MAX_BATCH, StoreClock
from bullwork.brokers.rabbitmq import layout
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.connection import LOCKED, NOT_FOUND, Channel
from bullwork.brokers.rabbitmq.layout import Layout, Outgoing, Spec
from bullwork.brokers.rabbitmq.link import TIMEOUT, Link
from bullwork.brokers.rabbitmq.queue_reader import QueueReader
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message
from bullwork.support.bridge import PerLoop, on_io_loop

T = TypeVar("T")

_BROWSE_TIMEOUT = 120.0
_PUBLISH_TRIES = 7


class _Links:
    def __init__(self, address: Address) -> None:
        # Under a memory or disk alarm RabbitMQ stops reading from any connection that publishes.
        self.publishing, self.querying = Link(address, heartbeat=30), Link(address)
        self.declared: set[str] = set()
        self.declaring = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self.browsing, self.reading_clock = asyncio.Lock(), asyncio.Lock()

    async def close(self) -> None:
        await asyncio.gather(self.publishing.close(), self.querying.close())


async def _on_link(link: Callable[[], Link], work: Coroutine[Any, Any, T], timeout: float) -> T:
    # A caller may give up before the background loop has begun. Whichever thread takes the work starts or closes it.
    untaken = [work]

    async def call() -> T:
        try:
            taken = untaken.pop()
        except IndexError:
            raise asyncio.CancelledError from None
        return await link().call(taken, timeout)

    try:
        return await on_io_loop(call())
    finally:
        with suppress(IndexError):
            untaken.pop().close()


class Client:
    """Of its coroutines, only `run_query`, `run_publish` and `close` may be called outside the background loop."""

    def __init__(self, address: Address, namespace: str) -> None:
        self.address = address
        self.layout = Layout(namespace)
        self.clock = StoreClock()
        self._links = PerLoop(lambda: _Links(address), _Links.close)
        #: For each delay queue to which a publish has failed, when that last happened.
        self._failed_at: dict[str, float] = {}

    @property
    def querying(self) -> Link:
        return self._links.get().querying

    @property
    def publishing(self) -> Link:
        return self._links.get().publishing

    @property
    def reading_clock(self) -> asyncio.Lock:
        return self._links.get().reading_clock

    async def run_query(self, work: Coroutine[Any, Any, T], *, browsing: bool = False) -> T:
        """Runs work that publishes nothing, on the connection that an alarm does not block."""
        return await _on_link(lambda: self.querying, work, _BROWSE_TIMEOUT if browsing else TIMEOUT)

    async def run_publish(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs work that publishes, on the connection that is kept for that."""
        return await _on_link(lambda: self.publishing, work, TIMEOUT)

    async def close(self) -> None:
        await self._links.close()

    async def check_unblocked(self) -> None:
        await self.publishing.connection()
        if self.publishing.is_blocked:
            raise self.publishing.blocked_error()

    async def declare(self, link: Link, spec: Spec, *, again: bool = False) -> None:
        links = self._links.get()
        if again:
            links.declared.discard(spec.name)
        if spec.name not in links.declared:
            async with link.locked(links.declaring[spec.name]):
                if spec.name not in links.declared:
                    await self._declare(link, spec)
                    links.declared.add(spec.name)

    async def _declare(self, link: Link, spec: Spec) -> None:
        is_new = await self.count(link, spec) is None
        if is_new and spec.entry is not None:
            # The queue is registered first, so that a crash cannot leave a queue that nobody can find.
            await self.publish([Outgoing(self.layout.registry, spec.entry)])
        async with link.borrowed() as channel:
            await channel.declare(spec.name, durable=True, arguments=spec.arguments)
            if is_new:
                # RabbitMQ 3.10 keeps its record of the newest quorum queue only in memory for a moment. If it is killed
                # then, the queue loses even its confirmed messages. Creating another queue writes that record out.
                scratch = self.layout.scratch()
                await channel.declare(scratch.name, durable=True, arguments=scratch.arguments)
                await channel.request(channel.pika.queue_delete, scratch.name)

    async def count(self, link: Link, spec: Spec) -> int | None:
        """The messages that are ready, or None if there is no such queue. 0 is only a hint: see `SLOW_COUNT`."""
        found = await self._look_up(link, spec)
        return None if found is None else found.message_count or 0

    async def _look_up(self, link: Link, spec: Spec) -> Any:
        try:
            async with link.borrowed() as channel:
                return await channel.declare(spec.name, passive=True)
        except ChannelClosedByBroker as error:
            if error.reply_code != NOT_FOUND:
                raise
            self._links.get().declared.discard(spec.name)
            return None

    async def certain_count(self, spec: Spec, put_back_in: Spec | None = None) -> int:
        """Counts the ready messages, and verifies a count of 0 by asking for a message.

        If one comes after all, it is given back. That would count as a redelivery of a job, so for ready jobs
        the caller names `put_back_in`, and the message is moved there instead.
        """
        if (found := await self._look_up(self.querying, spec)) is None:
            return 0
        # Only the leader knows of consumers, so their count shows that it has answered. Asking for a message while
        # there are consumers could also put a new message out of order.
        if found.message_count or found.consumer_count:
            return int(found.message_count)
        async with self.querying.borrowed() as channel:
            if (message := await channel.get(spec.name)) is None:
                return 0
            got, properties, body = message
            if put_back_in is not None:
                with suppress(BrokerUnavailable):
                    await self.run_publish(
                        self.publish([Outgoing(put_back_in, body, layout.own_headers(properties.headers))])
                    )
                    channel.pika.basic_ack(got.delivery_tag)
            await channel.close()
        return int(got.message_count) + 1

    async def empty(self, spec: Spec) -> int:
        await self.declare(self.querying, spec)
        async with self.querying.borrowed() as channel:
            return int((await channel.request(channel.pika.queue_purge, spec.name)).message_count)

    def addressed(self, messages: Sequence[Message], *, front: bool) -> list[Outgoing]:
        """Each message with the queue that it goes to next."""
        now, specs, outgoing = self.clock.estimate(), dict[tuple[str, int | None], Spec](), []
        for message in messages:
            queue = message.queue
            level = layout.delay_level(message.eta - now) if message.eta and message.eta > now else None
            if (spec := specs.get((queue, level))) is None:
                ready = self.layout.front if front else self.layout.main
                spec = specs[queue, level] = ready(queue) if level is None else self._delay_queue(queue, level)
            outgoing.append(Outgoing(spec, layout.encode(message)))
        return outgoing

    def _delay_queue(self, queue: str, level: int) -> Spec:
        """A queue that RabbitMQ was creating when it was killed can be left without a leader for good, and delay queues
        are created at any time. So after a failure this process uses a substitute, until that fails in its turn."""
        usual = self.layout.delay(queue, level)
        if (failed_at := self._failed_at.get(usual.name)) is None:
            return usual
        substitute = self.layout.delay(queue, layout.substitute_level(level))
        return substitute if self._failed_at.get(substitute.name, failed_at) <= failed_at else usual

    async def publish(self, outgoing: Sequence[Outgoing]) -> None:
        """Publishes the messages in order, and waits for RabbitMQ to confirm them."""
        await self.check_unblocked()
        try:
            await self._publish(outgoing)
        except BaseException:
            # A queue without a leader blocks the whole channel, so any of these may have been the cause.
            names = {each.spec.name for each in outgoing if each.spec.is_delay_queue}
            self._failed_at.update(dict.fromkeys(names, time.monotonic()))
            raise

    async def _publish(self, outgoing: Sequence[Outgoing]) -> None:
        """Sends a message again only if RabbitMQ has turned it down, since after a lost reply that would make two jobs.

        RabbitMQ returns a message whose queue was deleted, and refuses one whose queue another client is creating.
        """
        link = self.publishing
        for attempt in range(_PUBLISH_TRIES):
            for spec in {each.spec.name: each.spec for each in outgoing}.values():
                await self.declare(link, spec, again=attempt > 0)
            async with link.borrowed() as channel:
                outgoing = await channel.publish(outgoing)
            if not outgoing:
                return
            await asyncio.sleep(0.02 * 2**attempt)
        raise BrokerUnavailable(
            f"{self.address.label} refuses messages for {outgoing[0].spec.name!r}. A policy may limit the queue's "
            "length, or most of its replicas may be down."
        )

    @asynccontextmanager
    async def browse(self, spec: Spec) -> AsyncIterator[QueueReader]:
        """A reader that holds all of a queue's messages. Those that are not settled go back afterwards."""
        link = self.querying
        async with self.sole_reader(spec):
            reader = QueueReader(await link.channel(), spec.name)
            try:
                while (more := await reader.count() or await reader.fetch_one()) is not None:
                    if more:
                        await reader.fetch(min(more, MAX_BATCH))
                yield reader
                left = len(reader.arrived)
            finally:
                await reader.channel.close()
            # They return some time after the channel has closed, and the next reader must find them.
            for _ in range(200):
                if (await self.count(link, spec) or 0) >= left:
                    break
                await asyncio.sleep(0.005)

    @asynccontextmanager
    async def sole_reader(self, spec: Spec) -> AsyncIterator[None]:
        """Keeps other readers out, since each would see only a part.

        The lock is an exclusive queue, so it is released if its connection ends.
        """
        link, lock = self.querying, f"{spec.name}.lock"
        await self.declare(link, spec)
        async with link.locked(self._links.get().browsing):
            channel = await self._lock(link, lock)
            try:
                yield
            finally:
                with suppress(AMQPError):
                    await channel.request(channel.pika.queue_delete, lock)
                    await channel.close()

    async def _lock(self, link: Link, name: str) -> Channel:
        while True:
            channel = await link.channel()
            try:
                await channel.declare(name, exclusive=True)
            except ChannelClosedByBroker as error:
                if error.reply_code != LOCKED:
                    raise
                await asyncio.sleep(random.uniform(0.02, 0.1))
            else:
                return channel
