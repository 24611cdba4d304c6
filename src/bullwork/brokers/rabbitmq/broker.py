"""The broker contract on RabbitMQ."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from bullwork.brokers.contracts import Consumer, Feature, Page, QueueStatus, StoreClock, Subscriber, Transport
from bullwork.brokers.contracts.endings import Endings, is_as_seen
from bullwork.brokers.listing import Dated, Listing
from bullwork.brokers.rabbitmq import layout, pauses
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.consumer import RabbitConsumer
from bullwork.brokers.rabbitmq.heartbeat_proxy import HeartbeatProxy
from bullwork.brokers.rabbitmq.layout import Outgoing, RegistryEntry, Spec
from bullwork.brokers.rabbitmq.queue_reader import Delivery
from bullwork.errors import BrokerUnavailable, Unsupported
from bullwork.model.message import Message, Record, State
from bullwork.support import bridge

# The registry's messages are replaced with copies after they have been read this often.
_REWRITE_AFTER = 100
# A message of up to this many bytes is assumed to fit any server's `max_message_size`.
_SURELY_FITS = 16 * 1024


class RabbitBroker(Transport):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._layout = client.layout
        self._dead_letters = Listing[Record]()
        self._proxy: HeartbeatProxy | None = None
        self._largest_taken = _SURELY_FITS

    @property
    def clock(self) -> StoreClock:
        return self._client.clock

    @clock.setter
    def clock(self, clock: StoreClock) -> None:
        self._client.clock = clock

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        await self.send(messages, front=False)
        return {}

    async def prepare(self, queue: str) -> None:
        await self._client.run_publish(self._prepare(queue))

    async def check_size(self, message: Message) -> None:
        """AMQP does not reveal the limit, so this sends as many bytes to no queue. RabbitMQ checks the size first."""

        async def send_nowhere() -> None:
            await self._client.check_unblocked()
            async with self._client.publishing.borrowed() as channel:
                await channel.publish([Outgoing(self._layout.scratch(), bytes(size))])

        if (size := len(layout.encode(message))) > self._largest_taken:
            await self._client.run_publish(send_nowhere())
            self._largest_taken = max(self._largest_taken, size)

    async def send(self, messages: Sequence[Message], *, front: bool) -> None:
        async def work() -> None:
            # A delay queue leads to the main queue, which must be there by the time the delay ends.
            await self._client.declare(self._client.publishing, self._layout.main(messages[0].queue))
            await self._client.publish(outgoing)

        if any(message.eta for message in messages):
            await self.clock.now()
        outgoing = self._client.addressed(messages, front=front)
        await self._client.run_publish(work())

    async def take_numbers(self, queue: str, count: int) -> int:
        raise Unsupported("{} is not possible on RabbitMQ alone. {}".format(*Feature.NUMBERED.value))

    def consumer(self, subscriber: Subscriber) -> Consumer:
        return RabbitConsumer(self._client, subscriber)

    async def stand_by(self) -> Mapping[str, str]:
        self._proxy = self._proxy or HeartbeatProxy(self._client.address)
        return await bridge.on_io_loop(self._proxy.start())

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        """Ignores `planned`. RabbitMQ counts a redelivery whenever a connection ends, so a worker requeues first."""
        if self._proxy is not None:
            await bridge.on_io_loop(self._proxy.reset_leases(holder, lease))

    async def queues(self, *, discover: bool = False) -> list[str]:
        return list({entry.queue for entry in await self._client.run_query(self._registered(), browsing=True)})

    async def is_paused(self, queue: str) -> bool:
        return await bridge.on_io_loop(pauses.is_paused(self._client, queue))

    async def status(self, queue: str) -> QueueStatus:
        async def work() -> QueueStatus:
            if (delay_queues := await self._delay_queues(queue)) is None:
                return QueueStatus(queue, {State.PENDING: 0, State.SCHEDULED: 0})
            dead, pending = self._layout.dead(queue), await self._count_ready(queue)
            scheduled = sum([await client.certain_count(spec) for spec in delay_queues])
            # Dead letters that another process is reading are not counted.
            async with client.sole_reader(dead):
                dead_letters = await client.certain_count(dead)
            counts = {State.PENDING: pending, State.SCHEDULED: scheduled}
            return QueueStatus(queue, counts, dead_letters, await pauses.is_paused(client, queue))

        client = self._client
        return await client.run_query(work(), browsing=True)

    async def has_ready(self, queue: str) -> bool:
        return await self._client.run_query(self._count_ready(queue)) > 0

    async def set_paused(self, queue: str, paused: bool) -> None:
        async def pause() -> None:
            await self._prepare(queue)
            await self._client.publish([Outgoing(self._layout.pause(queue), b"paused")])

        await (
            self._client.run_publish(pause()) if paused else self._client.run_query(pauses.resume(self._client, queue))
        )
        await bridge.sleep(pauses.PAUSE_CACHE)

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        async def work() -> int:
            if (delay_queues := await self._delay_queues(queue)) is None:
                return 0
            # The delay queues go first, so that no message escapes by falling due meanwhile.
            specs = [*delay_queues, self._layout.front(queue), self._layout.main(queue)]
            return sum([await self._client.empty(spec) for spec in specs])

        if enqueued_by is not None:
            raise Unsupported(f"Purging only older jobs is not possible on RabbitMQ alone. {Feature.STORE.value[1]}")
        return await self._client.run_query(work(), browsing=True)

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        async def read() -> list[Dated[Record]]:
            async with self._client.browse(self._layout.dead(queue)) as reader:
                records = [layout.decode_dead(queue, each.body, each.headers) for each in reader.arrived]
            return list({each.message.id: (each.finished_at or 0, each.message.id, each) for each in records}.values())

        return await self._dead_letters.page(
            queue, lambda: self._client.run_query(read(), browsing=True), cursor, limit
        )

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return (
            await self._client.run_query(self._remove_dead(queue, ids, seen, replay=True), browsing=True) if ids else 0
        )

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return (
            await self._client.run_query(self._remove_dead(queue, ids, seen, replay=False), browsing=True) if ids else 0
        )

    async def close(self) -> None:
        proxy, self._proxy = self._proxy, None
        if proxy is not None:
            await bridge.on_io_loop(proxy.close())
        await self._client.close()

    async def _prepare(self, queue: str) -> None:
        await self._client.check_unblocked()
        await self._client.declare(self._client.publishing, self._layout.main(queue))

    async def _registered(self) -> set[RegistryEntry]:
        entries = set()
        async with self._client.browse(self._layout.registry) as reader:
            for delivery in reader.arrived:
                with suppress(msgspec.DecodeError):
                    entries.add(msgspec.json.decode(delivery.body, type=RegistryEntry))
            # A quorum queue keeps its log from its oldest message on, and each reading adds to that log.
            if any(delivery.returns >= _REWRITE_AFTER for delivery in reader.arrived):
                with suppress(BrokerUnavailable):
                    bodies = {delivery.body for delivery in reader.arrived}
                    copies = [Outgoing(self._layout.registry, body) for body in bodies]
                    await self._client.run_publish(self._client.publish(copies))
                    reader.acknowledge([delivery.tag for delivery in reader.arrived])
                    reader.arrived.clear()
        return entries

    async def _delay_queues(self, queue: str) -> list[Spec] | None:
        """Returns None if the queue has never been used."""
        levels = [entry.delay_level for entry in await self._registered() if entry.queue == queue]
        return [self._layout.delay(queue, level) for level in levels if level is not None] if levels else None

    async def _count_ready(self, queue: str) -> int:
        front = self._layout.front(queue)
        return sum([await self._client.certain_count(spec, front) for spec in (front, self._layout.main(queue))])

    async def _remove_dead(self, queue: str, ids: Sequence[str], seen: Endings | None, *, replay: bool) -> int:
        async with self._client.browse(self._layout.dead(queue)) as reader:
            latest: dict[str, float | None] = {}
            arrived_ids = []
            for delivery in reader.arrived:
                record = layout.decode_dead(queue, delivery.body, delivery.headers)
                arrived_ids.append(record.message.id)
                latest[record.message.id] = record.finished_at
            # A worker that crashed just after it had published a dead letter leaves two with one id.
            copies: dict[str, list[Delivery]] = {
                id: [] for id in ids if id in latest and is_as_seen(seen, id, latest[id])
            }
            others = deque[Delivery]()
            for id, delivery in zip(arrived_ids, reader.arrived, strict=True):
                copies.get(id, others).append(delivery)
            reader.arrived = others
            found = list(copies.values())
            moved = [deliveries.pop() for deliveries in found] if replay else []
            reader.acknowledge([delivery.tag for deliveries in found for delivery in deliveries])
            for delivery in moved:
                # RabbitMQ moves a rejected dead letter to the main queue by itself, so our crash cannot duplicate it.
                reader.reject(delivery.tag)
            await reader.count()
        return len(found)
