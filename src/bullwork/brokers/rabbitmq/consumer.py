"""A worker's side of RabbitMQ. A job is the worker's for as long as its channel stays open."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.prefetch_growth import PrefetchGrowth
from bullwork.brokers.rabbitmq import heartbeat_proxy, layout
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.forwarder import Forwarder, Move
from bullwork.brokers.rabbitmq.layout import Outgoing
from bullwork.brokers.rabbitmq.link import Link
from bullwork.brokers.rabbitmq.pauses import Pauses
from bullwork.brokers.rabbitmq.queue_reader import SLOW_COUNT, Delivery, QueueReader
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message
from bullwork.model.transitions import Delay, Finish, Outcome, Requeue
from bullwork.support.bridge import on_io_loop, wait_for_event

log = logging.getLogger("bullwork.worker")

Taken = tuple[Delivery, Message]

_PAUSED_POLL = 0.25
# A message that arrived during a wait is given back if the worker has not claimed it within this time.
_KEEP_UNCLAIMED = 0.5
# One claim moves at most this many batches of messages that are not due yet to their next delay queue.
_MOST_HOPS = 5
# If a queue is deleted and declared again under a subscription, RabbitMQ 3.10 can assign that subscription a
# message and never deliver it. Closing the channel frees the message.
_CHANNEL_AGE = 60.0
_ACK_TIMEOUT = re.compile(r"acknowledgement .* timed out.*?(\d+) ms", re.DOTALL)


class RabbitConsumer(Consumer):
    def __init__(self, client: Client, subscriber: Subscriber) -> None:
        self._client = client
        self._subscriber = subscriber
        self._has_store = subscriber.has_store
        # RabbitMQ gives up on a silent connection after two to three heartbeats.
        self._heartbeat = min(max(round(0.4 * subscriber.lease), 1), 3600)
        self._link = Link(client.address, self._heartbeat, heartbeat_proxy.route(client.address, subscriber.holder))
        self._forwarder = Forwarder(client)
        #: The AMQP queues in the order in which they are drained.
        self._sources = [
            (queue, spec)
            for queue in subscriber.queues
            for spec in (client.layout.front(queue), client.layout.main(queue))
        ]
        self._readers: dict[str, QueueReader] = {}
        #: For each token, the delivery, its job's id, and when it was claimed.
        self._held: dict[str, tuple[Delivery, str, float]] = {}
        self._tokens = itertools.count()
        self._prefetch = PrefetchGrowth()
        self._pauses = Pauses(client)
        #: The jobs that RabbitMQ took back for running too long, each with the timeout that it exceeded.
        self._overran: dict[str, float] = {}
        self._claiming = asyncio.Lock()
        self._changed = asyncio.Event()
        self._giving_back: asyncio.Task[None] | None = None

    async def open(self) -> list[str]:
        async def work() -> None:
            async with self._claiming:
                await self._open_readers()
            for queue in self._subscriber.queues:
                await self._client.declare(self._link, self._client.layout.pause(queue))
            # Claiming and settling use these too, and must work once handlers have used up the file descriptors.
            await self._client.querying.connection()
            await self._client.publishing.connection()

        await on_io_loop(self._link.call(work(), 30))
        await self._client.clock.now()
        return []

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        return await on_io_loop(self._exchange(outcomes, want))

    async def wait(self, timeout: float) -> None:
        await on_io_loop(self._wait(timeout))

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        held = [(message, self._held.get(message.token)) for message in deliveries]
        return Renewal([message for message, hold in held if hold and self._is_lost(*hold)])

    async def recover(self, grace: float) -> int:
        """RabbitMQ takes back a dead worker's jobs by itself. Asking it something shows whether it is there."""
        await self._link.call(self._client.count(self._link, self._sources[0][1]))
        return 0

    async def close(self) -> None:
        await on_io_loop(self._close())

    async def _exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        refused = await self._settle(outcomes) if outcomes else []
        try:
            deliveries, more = await self._deliveries(want) if want else ([], False)
            return Exchange(deliveries, refused, more)
        except BrokerUnavailable:
            if not outcomes:
                raise
            # The outcomes are settled, so the worker must not send them again. The next wait reports the error.
            return Exchange([], refused)

    async def _settle(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        dead = () if self._has_store else await self._dead_readers(outcomes)
        now, refused, done, moves = self._client.clock.estimate(), [], [], list[Move]()
        for outcome in outcomes:
            message = outcome.message
            if (hold := self._held.pop(message.token, None)) is None:
                continue
            if self._is_lost(*hold) or hold[0].reader in dead:
                refused.append(outcome)
            elif not isinstance(outcome, Finish):
                # A store needs the message's due time, to tell whether its job can have been deleted.
                eta = message.eta if self._has_store else None
                if isinstance(outcome, Delay):
                    eta = now + outcome.delay
                front = isinstance(outcome, Requeue) and outcome.front
                [onward] = self._client.addressed([replace(message, eta=eta)], front=front)
                moves.append((hold[0], message.queue, onward))
            elif outcome.dead_letter is not None:
                onward = Outgoing(self._client.layout.dead(message.queue), layout.encode(message, outcome, now))
                moves.append((hold[0], message.queue, onward))
            else:
                done.append(hold[0])
        self._forwarder.acknowledge(done)
        if moves:
            await self._forwarder.forward(moves)
        return refused

    async def _dead_readers(self, outcomes: Sequence[Outcome]) -> set[QueueReader]:
        """Checks those of the outcomes' channels that have been silent for a while, and returns the closed ones.

        A worker that was frozen or cut off may not know yet that RabbitMQ has given its jobs to another worker, and an
        acknowledgement has no reply that would tell it.
        """
        dead = set()
        for reader in {hold[0].reader for outcome in outcomes if (hold := self._held.get(outcome.message.token))}:
            if not 0 <= time.time() - reader.open_at < self._heartbeat:
                try:
                    await self._link.call(reader.count())
                except BrokerUnavailable:
                    dead.add(reader)
        return dead

    def _is_lost(self, delivery: Delivery, id: str, since: float) -> bool:
        if not (closed := delivery.reader.channel.closed).done():
            return False
        # With a store, a job outlives its channel.
        if not self._has_store and (timed_out := _ACK_TIMEOUT.search(str(closed.result()))):
            timeout = int(timed_out[1]) / 1000
            if time.monotonic() - since > timeout and id not in self._overran:
                self._overran = {**dict(list(self._overran.items())[-1000:]), id: timeout}
                log.error("Job %s was taken from this worker: %s.", id, _overran_text(timeout))
        return True

    async def _open_readers(self) -> None:
        for _, spec in self._sources:
            reader = self._readers.get(spec.name)
            if reader is None or reader.channel.is_closed:
                await self._client.declare(self._link, spec, again=reader is not None)
                self._readers[spec.name] = QueueReader(await self._link.channel(), spec.name, self._on_change)

    async def _deliveries(self, want: int) -> tuple[list[Message], bool]:
        """Also returns whether it stopped short, among messages that are not due or at `MAX_BATCH_BYTES`."""
        taken: list[Taken] = []
        for _ in range(_MOST_HOPS):
            early: list[Taken] = []
            try:
                self._forwarder.check_room()
                await self._link.call(self._claim(want, taken, early))
            except BrokerUnavailable:
                if not taken:
                    raise
                break
            finally:
                await self._send_back(early)
            self._prefetch.note([message for _, message in early], found_job=bool(taken))
            if not early or len(taken) == want:
                break
        holder, now, deliveries = self._subscriber.holder, time.monotonic(), []
        for delivery, message in taken:
            # RabbitMQ has already taken back those whose channel has closed.
            if not delivery.reader.channel.is_closed:
                message.token = f"{holder}:{next(self._tokens):x}"
                self._held[message.token] = (delivery, message.id, now)
                if self._overran and (timeout := self._overran.pop(message.id, None)):
                    message.options = replace(message.options, fault=_overran_text(timeout))
                deliveries.append(message)
        return deliveries, bool(early) or _size(taken) >= MAX_BATCH_BYTES

    async def _claim(self, want: int, taken: list[Taken], early: list[Taken]) -> None:
        async with self._claiming:
            await self._open_readers()
            await self._take(want, taken, early, certain=False)
            if self._subscriber.burst and not (taken or early):
                await self._take(want, taken, early, certain=True)
            if taken or early:
                await self._unsubscribe()

    async def _unsubscribe(self) -> None:
        """A subscription left by a wait would bring a message for each acknowledgement, even with no free slot."""
        await asyncio.gather(*(reader.unsubscribe() for reader in self._readers.values() if reader.is_subscribed))

    async def _take(self, want: int, taken: list[Taken], early: list[Taken], *, certain: bool) -> None:
        """Stops at a queue that gave messages that are not due, since it may have more behind them."""
        size = _size(taken)
        for queue, spec in self._sources:
            if early or len(taken) == want or size >= MAX_BATCH_BYTES:
                return
            reader = self._readers[spec.name]
            if not await self._fetch(queue, reader, want - len(taken), certain=certain):
                continue
            now = self._client.clock.estimate()
            while reader.arrived and len(taken) < want and size < MAX_BATCH_BYTES:
                each = _unpack_next(queue, reader)
                size += len(each[0].body)
                (early if (each[1].eta or 0) > now else taken).append(each)
            if reader.arrived:
                self._on_change()

    async def _fetch(self, queue: str, reader: QueueReader, room: int, *, certain: bool) -> bool:
        """Brings messages into the reader, and returns True if jobs may be taken from it.

        A quick count of 0 means that the queue is empty or has no leader. Unless the answer must be `certain`, such a
        queue is skipped. That loses nothing, because the next wait subscribes to it.
        """
        ready = await reader.count() if len(reader.arrived) < room else 0
        in_doubt = not (ready or reader.arrived) and (certain or reader.count_was_slow)
        if not (ready or reader.arrived or in_doubt):
            return False
        checking = self._pauses.is_paused(queue)
        if reader.arrived:
            # A job has arrived during a wait. Both requests make RabbitMQ write to disk, so they run concurrently.
            paused, _ = await asyncio.gather(checking, self._unsubscribe())
        else:
            paused = await checking
        if paused:
            return False
        began = time.monotonic()
        if in_doubt:
            ready = await reader.fetch_one() or 0
        if len(reader.arrived) < room:
            await reader.fill(min(len(reader.arrived) + ready, self._prefetch.widened(room)))
        # The queue may have been paused while its leader stalled.
        return time.monotonic() - began < SLOW_COUNT or not await self._pauses.is_paused(queue)

    async def _send_back(self, unwanted: Sequence[Taken]) -> None:
        """Sends each to the front, or to a delay queue if it is not due. A requeue would count as a redelivery."""
        if unwanted:
            onward = self._client.addressed([message for _, message in unwanted], front=True)
            pairs = zip(unwanted, onward, strict=True)
            await self._forwarder.forward([(delivery, message.queue, to) for (delivery, message), to in pairs])

    async def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            self._changed.clear()
            has_work, some_paused = await self._link.call(self._subscribe_to_each())
            left = deadline - time.monotonic()
            if has_work or left <= 0:
                return
            if await wait_for_event(self._changed, min(left, _PAUSED_POLL) if some_paused else left):
                return

    async def _subscribe_to_each(self) -> tuple[bool, bool]:
        """Subscribes for one message of each queue. Says whether one is here, and whether any queue is paused."""
        async with self._claiming:
            for reader in self._readers.values():
                await reader.retire(_CHANNEL_AGE)
            await self._open_readers()
            paused = {queue for queue in self._subscriber.queues if await self._pauses.seems_paused(queue)}
            running = [self._readers[spec.name] for queue, spec in self._sources if queue not in paused]
            for reader in running:
                if any(each.arrived for each in running):
                    return True, False
                await reader.subscribe(1)
            return False, bool(paused)

    def _on_change(self) -> None:
        self._changed.set()
        if self._readers and (self._giving_back is None or self._giving_back.done()):
            self._giving_back = asyncio.create_task(self._give_back_unclaimed())

    async def _give_back_unclaimed(self) -> None:
        """Messages that the worker has no slot for must not wait here while another worker is idle."""
        while waiting := {(reader, delivery.tag) for reader in self._readers.values() for delivery in reader.arrived}:
            await asyncio.sleep(_KEEP_UNCLAIMED)
            with suppress(BrokerUnavailable):
                await self._send_back(await self._link.call(self._unclaimed(waiting)))

    async def _unclaimed(self, only: set[tuple[QueueReader, int]] | None = None) -> list[Taken]:
        unclaimed = []
        async with self._claiming:
            for queue, spec in self._sources:
                reader = self._readers.get(spec.name)
                if reader and reader.arrived and (only is None or (reader, reader.arrived[0].tag) in only):
                    await reader.unsubscribe()
                    unclaimed += [_unpack_next(queue, reader) for _ in range(len(reader.arrived))]
        return unclaimed

    async def _close(self) -> None:
        try:
            with suppress(BrokerUnavailable, TimeoutError):
                if any(reader.arrived for reader in self._readers.values()):
                    async with asyncio.timeout(1):
                        await self._send_back(await self._link.call(self._unclaimed()))
        finally:
            self._readers = {}
            self._forwarder.close()
            if self._giving_back is not None:
                self._giving_back.cancel()
            await self._link.close()


def _size(taken: Sequence[Taken]) -> int:
    return sum([len(delivery.body) for delivery, _ in taken])


def _unpack_next(queue: str, reader: QueueReader) -> Taken:
    delivery = reader.arrived.popleft()
    message = layout.decode(queue, delivery.body, delivery.headers)
    message.redeliveries += delivery.returns
    return delivery, message


def _overran_text(timeout: float) -> str:
    return (
        f"it ran for longer than RabbitMQ's consumer_timeout of {timeout:g} s. Raise that setting, or give App a "
        "store with results=, which lets a job run for any time"
    )
