"""A worker's side of Redis: settling and claiming a batch is one script."""

from __future__ import annotations

import asyncio
import copy
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Consumer, Exchange, Renewal, StoreClock, Subscriber
from bullwork.brokers.redis.bull import layout, repeat
from bullwork.brokers.redis.bull.options import read_limiter
from bullwork.brokers.redis.calls import declared_keys, run_on_queue
from bullwork.brokers.redis.claim_order import PendingClaim
from bullwork.brokers.redis.client import server_settings
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.leases import Leases
from bullwork.brokers.redis.outcomes import Batch, size
from bullwork.brokers.redis.registry import Registry
from bullwork.brokers.redis.waiting import IdleWaiter
from bullwork.brokers.slicing import slices_by_size
from bullwork.errors import BrokerUnavailable, BullworkError
from bullwork.model.message import Message
from bullwork.model.transitions import Finish, Outcome
from bullwork.support.bridge import PerLoop, cancel_and_wait


class RedisConsumer(Consumer):
    # Redis works on one batch while the worker runs the other.
    depth = 2

    def __init__(
        self,
        client: Client,
        registry: Registry,
        clock: StoreClock,
        promise: str,
        subscriptions: PerLoop[Subscriptions],
        subscriber: Subscriber,
    ) -> None:
        self._client = client
        self._registry = registry
        self._clock = clock
        self._promise = promise
        self._subscriptions = subscriptions
        self._subscriber = subscriber
        self._lease = layout.milliseconds(subscriber.lease)
        self._bases = {queue: client.base(queue) for queue in subscriber.queues}
        # Neighbours in the order that one script can reach: all of them, except in a cluster.
        by_slot = itertools.groupby(subscriber.queues, lambda queue: client.topology.slot(self._bases[queue]))
        self._groups = [list(queues) for _, queues in by_slot]
        self._keys = {
            queues[0]: declared_keys("exchange", [self._bases[queue] for queue in queues]) for queues in self._groups
        }
        self._leases = Leases(client, self._bases, self._groups, subscriber.lease)
        self._tasks: list[asyncio.Task[None]] = []
        self._claims = itertools.count()
        self._latest_claims: dict[str, PendingClaim] = {}
        self._waiter: IdleWaiter | None = None
        limiter = (subscriber.native or {}).get("bull_limiter")
        self._limiter = limiter is not None and read_limiter(limiter)
        #: Claimed repeatable jobs, each with its fields and the time of its claim, until Redis has their successors.
        self._repeats: dict[tuple[str, str], tuple[Message, Any, float]] = {}

    async def open(self) -> list[str]:
        for queue in self._bases:
            await self._registry.register(queue)
        self._idle_waiter()
        self._tasks = self._tasks or [asyncio.create_task(self._leases.renew_slow_claims())]
        return await server_settings.warnings(self._client, [*self._group_bases(), self._client.shared])

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        if self._repeats:
            # No repeatable job is settled before the next one exists: if we die, its redelivery adds that.
            await self._add_occurrences()
        # The worker bounds a batch by its values. The tracebacks and effects that go with them can be as large.
        has_more = any([each.error or each.message.history or each.message.options.follow_up for each in outcomes])  # noqa: C419
        if len(self._groups) == 1 and not has_more:
            return await self._exchange(self._groups[0], outcomes, want)
        await self._register_following(outcomes)
        # Outcomes go first, so that an error never drops jobs that were already claimed. The last slice of the first
        # group goes with its claim.
        results: list[Exchange] = []
        own: list[Outcome] = []
        for queues in self._groups:
            batches = list(slices_by_size([each for each in outcomes if each.message.queue in queues], size))
            if batches and queues is self._groups[0]:
                own = batches.pop()
            results += [await self._exchange(queues, some, 0) for some in batches]
        deliveries: list[Message] = []
        more = False
        for queues in self._groups:
            if own or (len(deliveries) < want and not more):
                try:
                    results.append(result := await self._exchange(queues, own, want - len(deliveries)))
                except BrokerUnavailable:
                    if deliveries:
                        break
                    raise
                deliveries += result.deliveries
                more = result.more or sum([len(each.data) for each in deliveries]) >= MAX_BATCH_BYTES
                own = []
        return Exchange(
            deliveries,
            [outcome for result in results for outcome in result.refused],
            more,
            [outcome for result in results for outcome in result.revoked],
            [outcome for result in results for outcome in result.owed],
            {group: rule for result in results for group, rule in result.rules.items()},
        )

    async def _register_following(self, outcomes: Sequence[Outcome]) -> None:
        effects = [each.effects for each in outcomes if isinstance(each, Finish) and each.effects]
        for queue in {job.queue for each in effects for job in each.jobs} - self._registry.known:
            # The follow-up is then owed, and its own enqueue reports the error.
            with suppress(BullworkError):
                await self._registry.register(queue)

    async def _exchange(self, queues: list[str], outcomes: Sequence[Outcome], want: int) -> Exchange:
        batch = Batch(self._client, self._bases, self._registry.known, outcomes)
        token = f"{self._subscriber.holder}:{next(self._claims):x}"
        bases = [self._bases[queue] for queue in queues]
        packed = (batch.successes, batch.holds, batch.others)
        request = (
            token,
            self._lease,
            want,
            bases,
            *packed,
            self._limiter,
            self._promise,
            batch.effects.packed,
            batch.effects.job_kinds,
        )
        pending = self._latest_claims[bases[0]] = PendingClaim(self._latest_claims.get(bases[0]))
        if want:
            self._leases.claiming[token] = queues
        try:
            reply = await self._client.run("exchange", bases[0], *request, keys=self._keys[queues[0]])
            claims, due_in, served_at, more, notes = reply
            if claims:
                await pending.wait(served_at)
        finally:
            pending.end()
            self._leases.claiming.pop(token, None)
        deliveries: list[Message] = []
        for index, ids, fields, turns in claims:
            jobs = list(zip(*[iter(fields)] * layout.CLAIMED_FIELDS, strict=True))
            claimed = list(
                map(layout.read_message, itertools.repeat(queues[index]), ids, jobs, itertools.repeat(token))
            )
            for at, held, is_last in turns:
                claimed[at].turn, claimed[at].eta = layout.read_turn(held, is_last), served_at // 1000 / 1000
            if b"repeat:" in b"".join(ids):
                await self._continue_schedules(claimed, jobs)
            deliveries += claimed
        if want:
            self._idle_waiter().claimed(len(deliveries), None if due_in < 0 else due_in / 1000)
        result = Exchange(deliveries, more=bool(more))
        if notes or batch.left_out:
            batch.read_notes(notes, result)
        return result

    async def _continue_schedules(self, deliveries: list[Message], stored: list[Any]) -> None:
        for message, job in zip(deliveries, stored, strict=True):
            if message.id.startswith("repeat:"):
                # A copy, because the worker changes the counters of the one that it runs.
                self._repeats[self._bases[message.queue], message.id] = (
                    copy.copy(message),
                    job,
                    self._clock.estimate(),
                )
        # The claimed jobs must reach the worker in any case. The next exchange tries again.
        # An OSError is a time zone's file that cannot be opened just now.
        with suppress(BrokerUnavailable, OSError):
            await self._add_occurrences()

    async def _add_occurrences(self) -> None:
        for (base, id), claimed in list(self._repeats.items()):
            if occurrence := repeat.next_occurrence(*claimed):
                await run_on_queue(self._client, "repeat", base, occurrence)
            self._repeats.pop((base, id), None)

    async def wait(self, timeout: float) -> None:
        await self._idle_waiter().wait(timeout)

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        return await self._leases.renew(deliveries)

    async def recover(self, grace: float) -> int:
        return await self._leases.recover(grace)

    async def close(self) -> None:
        waiter, tasks, self._waiter, self._tasks = self._waiter, self._tasks, None, []
        await cancel_and_wait(*tasks)
        if waiter is not None:
            await waiter.close()

    def _idle_waiter(self) -> IdleWaiter:
        if self._waiter is None:
            self._waiter = IdleWaiter(self._client, self._subscriptions.get(), self._subscriber.queues)
        return self._waiter

    def _group_bases(self) -> list[str]:
        return [self._bases[queues[0]] for queues in self._groups]
