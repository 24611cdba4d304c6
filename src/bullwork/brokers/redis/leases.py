"""Keeping one worker's leases, and taking back those that others have let lapse."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress

from bullwork.brokers.contracts import Renewal
from bullwork.brokers.redis.bull import layout
from bullwork.brokers.redis.calls import declared_keys, queues_with_any, run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.slicing import slices
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message


async def reset(client: Client, queues: Sequence[str], prefix: str, lease: float, planned: bool = False) -> None:
    """As `Broker.reset_leases`, for the tokens that start with `prefix`."""
    terms = (prefix, layout.milliseconds(lease), planned)
    for base in map(client.base, await queues_with_any(client, queues, ["active"])):
        offset = 0
        while offset >= 0:
            offset = await run_on_queue(client, "reset_leases", base, offset, *terms)


class Leases:
    """Each of the `groups` is a list of queues that one script can reach."""

    def __init__(self, client: Client, bases: Mapping[str, str], groups: list[list[str]], lease: float) -> None:
        self._client = client
        self._bases = bases
        self._groups = groups
        self._seconds = lease
        self._lease = layout.milliseconds(lease)
        #: The queues of each claim that is in flight, by its token.
        self.claiming: dict[str, list[str]] = {}

    async def renew_slow_claims(self) -> None:
        """Runs until cancelled. A lease starts when Redis makes the claim, but the worker can renew only the jobs
        that it has received. This covers the time that a large reply takes to arrive."""
        while True:
            earlier = list(self.claiming)
            await asyncio.sleep(self._seconds / 5)
            for token in earlier:
                if queues := self.claiming.get(token):
                    with suppress(BrokerUnavailable):
                        await reset(self._client, queues, token, self._seconds)

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        renewal = Renewal()
        queues = {message.queue for message in deliveries}
        if len(self._groups) == 1 or not queues:
            for queue in queues:
                await self._renew(queue, deliveries, renewal)
            return renewal
        # A slot that is down or migrating must not cost the other queues their leases. Its own renewal keeps
        # trying in the background, so that it comes before any recovery once the slot is back.
        tasks = [asyncio.create_task(self._renew(queue, deliveries, renewal)) for queue in queues]
        for task in tasks:
            task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        done, late = await asyncio.wait(tasks, timeout=max(self._seconds / 6, 0.25))
        for task in done:
            task.result()
        if late:
            raise BrokerUnavailable(f"Part of the cluster at {self._client.address.label} is down or migrating.")
        return renewal

    async def _renew(self, queue: str, deliveries: Sequence[Message], renewal: Renewal) -> None:
        own, base = [message for message in deliveries if message.queue == queue], self._bases[queue]
        for batch in slices(own):
            ids, tokens = [message.id for message in batch], [message.token for message in batch]
            answers = await run_on_queue(self._client, "renew", base, self._lease, ids, tokens)
            renewal.lost += [message for message, answer in zip(batch, answers, strict=True) if answer == 0]
            renewal.revoked += [message for message, answer in zip(batch, answers, strict=True) if answer == 2]

    async def recover(self, grace: float) -> int:
        graces = (layout.milliseconds(grace), self._lease)
        watching = 0
        # Lua cannot pass a command more than some 8,000 keys.
        for queues in (some for group in self._groups for some in slices(group)):
            bases = [self._bases[queue] for queue in queues]
            for index in await self._client.run("busy", bases[0], bases, graces[0], keys=declared_keys("busy", bases)):
                base, offset = bases[index], 0
                while offset >= 0:
                    offset, suspects = await run_on_queue(self._client, "recover", base, offset, *graces)
                    watching += suspects
        return watching
