"""Moves a worker's messages to other queues. It acknowledges each only after its copy has been confirmed.

It never makes the worker wait for a server that is blocking publishers, since only workers can end such an alarm.
Until then the messages stay unacknowledged, so a crash loses none.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Sequence

from bullwork.brokers.contracts import MAX_BATCH, TooLarge
from bullwork.brokers.rabbitmq import layout
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.layout import Outgoing
from bullwork.brokers.rabbitmq.queue_reader import Delivery
from bullwork.brokers.slicing import grouped
from bullwork.errors import BrokerUnavailable

#: A message as it came, its job's queue, and what is published in its place.
Move = tuple[Delivery, str, Outgoing]

log = logging.getLogger("bullwork.worker")

_MOST_WAITING = 10 * MAX_BATCH


class Forwarder:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._waiting: list[Move] = []
        self._task: asyncio.Task[None] | None = None
        self._warned_of: asyncio.Task[None] | None = None
        self._error: BrokerUnavailable | None = None

    def check_room(self) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            raise self._error or self._client.publishing.blocked_error()

    async def forward(self, moves: Iterable[Move]) -> None:
        self._waiting += moves
        if self._waiting and (self._task is None or self._task.done()):
            self._error, self._task = None, asyncio.create_task(self._run())
        while self._task and not (self._task.done() or self._error or self._client.publishing.is_blocked):
            await asyncio.wait([self._task], timeout=0.1)
        if self._waiting and self._warned_of is not self._task:
            self._warned_of, error = self._task, self._error or self._client.publishing.blocked_error()
            log.warning("Retries, delays and dead letters are waiting to be sent: %s", error)

    def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        tags = grouped((delivery.reader, delivery.tag) for delivery in deliveries)
        for reader, own in tags.items():
            # If the channel has just closed, they are delivered again, as when an acknowledgement is lost.
            if not reader.channel.is_closed:
                reader.acknowledge(own)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        while True:
            # RabbitMQ has already taken back those whose channel has closed.
            self._waiting = [move for move in self._waiting if not move[0].reader.channel.is_closed]
            if not (batch := self._waiting[:MAX_BATCH]):
                return
            try:
                publishing = self._client.publish([onward for _, _, onward in batch])
                await self._client.publishing.call(publishing, outlast_alarm=True)
            except TooLarge as error:
                index = max(range(len(batch)), key=lambda index: len(batch[index][2].body))
                delivery, queue, refused = batch[index]
                if refused.body is not delivery.body:
                    self._waiting[index] = (
                        delivery,
                        queue,
                        self._client.layout.outgrown(queue, refused, delivery.body),
                    )
                else:
                    # The limit has been lowered since it was sent. The worker must not wait for that to change.
                    self._error = error
                    await asyncio.sleep(0.5)
            except BrokerUnavailable as error:
                self._error = error
                await asyncio.sleep(0.5)
                self._waiting[: len(batch)] = map(self._readdressed, batch)
            else:
                self._error = None
                del self._waiting[: len(batch)]
                self.acknowledge([delivery for delivery, _, _ in batch])

    def _readdressed(self, move: Move) -> Move:
        """A delayed message has less time left by now, and its delay queue may be the one that does not answer."""
        delivery, queue, onward = move
        if onward.spec.is_delay_queue:
            [onward] = self._client.addressed([layout.decode(queue, onward.body)], front=True)
        return delivery, queue, onward
