"""A worker's side of Redis: settling and claiming a batch is one script."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.redis.bull import layout
from bullwork.brokers.redis.bull.options import read_limiter
from bullwork.brokers.redis.calls import declared_keys
from bullwork.brokers.redis.claim_order import PendingClaim
from bullwork.brokers.redis.client import server_settings
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import script_command
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.early_claim import EarlyClaim, latest_claim_key
from bullwork.brokers.redis.leases import Leases
from bullwork.brokers.redis.occurrences import Occurrences
from bullwork.brokers.redis.outcomes import Batch, size
from bullwork.brokers.redis.registry import Registry
from bullwork.brokers.redis.waiting import MOST_BLOCKED_QUEUES, IdleWaiter
from bullwork.brokers.slicing import slices_by_size
from bullwork.errors import BrokerUnavailable, BullworkError
from bullwork.model.message import Message
from bullwork.model.transitions import Finish, Outcome
from bullwork.support.bridge import PerLoop, cancel_and_wait

# Each queue's block gets a copy of every early claim, so with many queues they cost more than they save.
_MOST_QUEUES_CLAIMED_EARLY = 5
# A job that takes longer may have blocked the loop, and so kept key tracking's reports from being read.
_QUICK_JOB = 0.02


class RedisConsumer(Consumer):
    # Redis works on one batch while the worker runs the other.
    depth = 2

    def __init__(
        self,
        client: Client,
        registry: Registry,
        promise: str,
        subscriptions: PerLoop[Subscriptions],
        subscriber: Subscriber,
    ) -> None:
        self._client = client
        self._registry = registry
        self._promise = promise
        self._subscriptions = subscriptions
        self._subscriber = subscriber
        self._lease = layout.milliseconds(subscriber.lease)
        self._bases = {queue: client.base(queue) for queue in subscriber.queues}
        self._places = {queue: place for place, queue in enumerate(subscriber.queues)}
        self._slots = {queue: client.topology.slot(base) for queue, base in self._bases.items()}
        self._groups = self._grouped(subscriber.queues)
        # A burst worker stops when a claim finds nothing, so each of its claims must look at every queue.
        self._may_skip_queues = len(subscriber.queues) > MOST_BLOCKED_QUEUES and not subscriber.burst
        self._may_claim_early = len(self._groups) == 1 and len(self._bases) <= _MOST_QUEUES_CLAIMED_EARLY
        self._has_backlog = True
        self._took_last_jobs = False
        self._claimed_at = 0.0
        self._early_claim: EarlyClaim | None = None
        self._leases = Leases(client, self._bases, self._groups, subscriber.lease)
        self._tasks: list[asyncio.Task[None]] = []
        self._claims = itertools.count()
        self._latest_claims: dict[int, PendingClaim] = {}
        self._waiter: IdleWaiter | None = None
        limiter = (subscriber.native or {}).get("bull_limiter")
        self._limiter = limiter is not None and read_limiter(limiter)
        self._occurrences = Occurrences(client)

    async def open(self) -> list[str]:
        for queue in self._bases:
            await self._registry.register(queue)
        self._idle_waiter()
        self._tasks = self._tasks or [asyncio.create_task(self._leases.renew_slow_claims())]
        bases = [self._bases[queues[0]] for queues in self._groups]
        return await server_settings.warnings(self._client, [*bases, self._client.shared])

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        if self._early_claim is not None and not outcomes:
            return await self._collect_early_claim(self._early_claim, want)
        if self._occurrences.owed:
            await self._occurrences.add_owed()
        groups = self._groups_worth_a_look(outcomes) if self._may_skip_queues else self._groups
        # The worker limits a batch by the size of its results, but tracebacks and effects can be just as large.
        may_be_large = any([each.error or each.message.history or each.message.options.follow_up for each in outcomes])  # noqa: C419
        if len(groups) == 1 and not may_be_large:
            result = await self._exchange(groups[0], outcomes, want)
        else:
            result = await self._exchange_in_parts(groups, outcomes, want)
        if want and self._may_skip_queues:
            self._claimed_at = time.monotonic()
            # With one slot, even a lone job fills a claim. That alone is no sign of a backlog.
            is_emptied = len(result.deliveries) < want or (self._took_last_jobs and len(groups) == 1)
            self._has_backlog = result.more or not is_emptied
        return result

    def claim_early(self, want: int, on_answer: Callable[[], None]) -> bool:
        if not self._may_claim_early or self._early_claim or self._occurrences.owed:
            return False
        queues, number = self._groups[0], next(self._claims)
        base, values, keys = self._early_request(number, want, is_copy=True)
        keep_leases = partial(self._leases.claiming.__setitem__, self._token(number), queues)
        self._early_claim = EarlyClaim(number, script_command("exchange", base, values, keys), keep_leases, on_answer)
        self._idle_waiter().blocks.add_claim(self._early_claim)
        return True

    async def _collect_early_claim(self, claim: EarlyClaim, want: int) -> Exchange:
        """Returns the jobs of the copy that ran, or else sends the claim directly, which stops every copy.

        After an error the claim is kept, since a copy may still run. The next exchange tries again.
        """
        queues, token, reply = self._groups[0], self._token(claim.number), claim.reply
        # A copy of a closed claim is answered without telling the caller, so its reply may be older than the caller
        # thinks. The caller must then claim again.
        may_be_old, claim.is_open = not claim.is_open, False
        try:
            if reply is None and (want or claim.copies):
                self._leases.claiming[token] = queues
                base, values, keys = self._early_request(claim.number, want, is_copy=False)
                reply = await self._client.run("exchange", base, *values, keys=keys)
                if reply is None:  # A copy came first.
                    reply, may_be_old = await claim.wait_for_reply(), True
        finally:
            self._leases.claiming.pop(token, None)
        self._early_claim = None
        if reply is None:
            return Exchange([], more=True)
        result = await self._read_reply(queues, token, self._batch(()), reply, is_claim=True)
        result.more = result.more or may_be_old
        _, _, served_at, _, _ = reply
        if result.deliveries and self._client.clock.estimate() - served_at / 1e6 > self._subscriber.lease / 3:
            with suppress(BrokerUnavailable):
                result.deliveries, result.more = await self._still_held(result.deliveries), True
        return result

    async def _still_held(self, deliveries: list[Message]) -> list[Message]:
        """For jobs that were claimed while this process was frozen or cut off. By now another worker may have them, or
        they may have been revoked."""
        renewal = await self._leases.renew(deliveries)
        for message in renewal.revoked:
            message.revoked = True
        lost = set(map(id, renewal.lost))
        return [message for message in deliveries if id(message) not in lost]

    def _early_request(self, number: int, want: int, *, is_copy: bool) -> tuple[str, tuple[Any, ...], list[bytes]]:
        bases = list(self._bases.values())
        key = latest_claim_key(bases[0], self._subscriber.holder)
        values = (*self._script_input(self._token(number), want, bases, self._batch(())), (key, number, is_copy))
        return bases[0], values, [*declared_keys("exchange", bases), key.encode()]

    def _grouped(self, queues: Sequence[str]) -> list[list[str]]:
        """Splits the queues into runs of neighbours that one script can reach. Outside a cluster that is one run."""
        return [list(group) for _, group in itertools.groupby(queues, self._slots.__getitem__)]

    def _groups_worth_a_look(self, outcomes: Sequence[Outcome]) -> list[list[str]]:
        """Leaves out the queues that are known to be empty, but only just after key tracking has reported a job or a
        quick job has ended. That knowledge lags a little, so it is never used while there is a backlog."""
        waiter = self._waiter
        if waiter is None or self._has_backlog:
            return self._groups
        if not (time.monotonic() < self._claimed_at + _QUICK_JOB if outcomes else waiter.is_woken_by_list):
            return self._groups
        queues = waiter.queues_in_use | {outcome.message.queue for outcome in outcomes}
        return self._grouped(sorted(queues, key=self._places.__getitem__)) or self._groups

    async def _exchange_in_parts(self, groups: list[list[str]], outcomes: Sequence[Outcome], want: int) -> Exchange:
        await self._register_following(outcomes)
        # Outcomes go first, so that an error never drops jobs that were already claimed. The last slice of the first
        # group goes with its claim.
        results: list[Exchange] = []
        own: list[Outcome] = []
        for queues in groups:
            batches = list(slices_by_size([each for each in outcomes if each.message.queue in queues], size))
            if batches and queues is groups[0]:
                own = batches.pop()
            results += [await self._exchange(queues, some, 0) for some in batches]
        deliveries: list[Message] = []
        more = False
        for queues in groups:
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
            # If this fails, the worker enqueues the following jobs itself afterwards, and reports the error then.
            with suppress(BullworkError):
                await self._registry.register(queue)

    async def _exchange(self, queues: list[str], outcomes: Sequence[Outcome], want: int) -> Exchange:
        batch, token, slot = self._batch(outcomes), self._token(next(self._claims)), self._slots[queues[0]]
        bases = [self._bases[queue] for queue in queues]
        values = self._script_input(token, want, bases, batch)
        pending = self._latest_claims[slot] = PendingClaim(self._latest_claims.get(slot))
        if want:
            self._leases.claiming[token] = queues
        try:
            reply = await self._client.run("exchange", bases[0], *values, keys=declared_keys("exchange", bases))
            claims, _, served_at, _, _ = reply
            if claims:
                await pending.wait(served_at)
        finally:
            pending.end()
            self._leases.claiming.pop(token, None)
        return await self._read_reply(queues, token, batch, reply, is_claim=want > 0)

    def _token(self, number: int) -> str:
        return f"{self._subscriber.holder}:{number:x}"

    def _batch(self, outcomes: Sequence[Outcome]) -> Batch:
        return Batch(self._client, self._bases, self._registry.known, outcomes)

    def _script_input(self, token: str, want: int, bases: list[str], batch: Batch) -> tuple[Any, ...]:
        outcomes, effects = (batch.successes, batch.holds, batch.others), batch.effects
        return (
            token,
            self._lease,
            want,
            bases,
            *outcomes,
            self._limiter,
            self._promise,
            effects.packed,
            effects.job_kinds,
            self._may_skip_queues,
        )

    async def _read_reply(self, queues: list[str], token: str, batch: Batch, reply: Any, *, is_claim: bool) -> Exchange:
        claims, due_in, served_at, more, notes = reply
        deliveries: list[Message] = []
        for index, ids, fields, turns in claims:
            jobs = list(zip(*[iter(fields)] * layout.CLAIMED_FIELDS, strict=True))
            claimed = list(
                map(layout.read_message, itertools.repeat(queues[index]), ids, jobs, itertools.repeat(token))
            )
            for at, held, is_last in turns:
                claimed[at].turn, claimed[at].eta = layout.read_turn(held, is_last), served_at // 1000 / 1000
            if b"repeat:" in b"".join(ids):
                await self._occurrences.follow(claimed, jobs)
            deliveries += claimed
        if is_claim:
            self._idle_waiter().claimed(len(deliveries), None if due_in < 0 else due_in / 1000)
        result, self._took_last_jobs = Exchange(deliveries, more=more > 0), more < 0
        if notes or batch.left_out:
            batch.read_notes(notes, result)
        return result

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
