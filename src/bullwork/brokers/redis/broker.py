"""The broker contract on Redis, in Bull's layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH, Broker, Consumer, Page, QueueStatus, Subscriber, Wake, Write
from bullwork.brokers.contracts.endings import Endings
from bullwork.brokers.redis import leases
from bullwork.brokers.redis.bull import layout, repeat
from bullwork.brokers.redis.bull.options import check_native, is_deleted_on_finish
from bullwork.brokers.redis.calls import ask_queues, declared_keys, queues_with_any, run_on_ids, run_on_queue
from bullwork.brokers.redis.client import server_settings
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.consumer import RedisConsumer
from bullwork.brokers.redis.early_claim import latest_claim_key
from bullwork.brokers.redis.effects import PackedEffects
from bullwork.brokers.redis.expiry import Expiry
from bullwork.brokers.redis.jobs import RedisJobs, read_page
from bullwork.brokers.redis.ledger import group_key
from bullwork.brokers.redis.registry import Registry
from bullwork.brokers.redis.watches import Watches
from bullwork.brokers.slicing import grouped, slices
from bullwork.model.effects import Effects
from bullwork.model.message import PURGED_ERROR, WAITING_STATES, Message, Options, Reason, Record, State, new_id
from bullwork.support.bridge import PerLoop


class RedisBroker(Broker):
    def __init__(self, client: Client, subscriptions: PerLoop[Subscriptions], watches: Watches) -> None:
        self._client = client
        self._subscriptions = subscriptions
        self.clock = client.clock
        self._registry = Registry(client)
        self._watches = watches
        self._expiry = Expiry(client, self._registry, lambda: self.result_ttl)
        self.jobs = RedisJobs(client, watches, self._expiry)

    def check(self, options: Options) -> None:
        check_native(options)

    async def warnings(self) -> list[str]:
        return await server_settings.warnings(self._client, [self._client.shared])

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        queue = messages[0].queue
        if queue not in self._registry.known:
            await self._registry.register(queue)
        base = self._client.base(queue)
        # Neighbouring jobs that differ only in id and data form one run, whose other fields are sent once.
        runs: list[dict[str, Any]] = []
        first, may_be_deleted, has_native = None, False, False
        for message in messages:
            if not (
                first
                and (message.options is first.options or message.options == first.options)
                and (message.enqueued_at == first.enqueued_at or _in_one_millisecond(message, first))
                and message.eta == first.eta
                and message.task == first.task
            ):
                if message.options.native:
                    if "repeat" in message.options.native:
                        occurrence = repeat.first_occurrence(messages)
                        await run_on_queue(self._client, "repeat", base, occurrence)
                        return {message.id: occurrence["id"]}
                    has_native = True
                first, run = message, layout.add_run(message)
                may_be_deleted = may_be_deleted or first.options.discard or first.options.native is not None
                ids, datas = run["ids"], run["datas"] = [], []
                runs.append(run)
            ids.append(message.id)
            datas.append(message.data.decode("utf-8", "surrogateescape"))
        if has_native and (short_lived := [message for message in messages if is_deleted_on_finish(message.options)]):
            await self._watches.keep(short_lived)
        # These are the ids from the queue's counter. A generated id can be all digits too, but it is longer.
        numbers = [int(id) for run in runs for id in filter(str.isdecimal, run["ids"]) if len(id) < 19]
        counting = (len(messages) - len(numbers), str(max(numbers)) if numbers else False)
        is_new, *pairs = await run_on_queue(self._client, "add", base, may_be_deleted and new_id(), *counting, runs)
        if is_new:
            # The queue is new to the server, which may have been emptied since we registered it.
            await self._registry.register(queue)
        await self._expiry.after_enqueue(base)
        return dict(zip(map(text, pairs[::2]), map(text, pairs[1::2]), strict=True)) if pairs else {}

    async def enqueue_with(self, writes: Sequence[Write], jobs: Sequence[Message]) -> bool:
        client, queues = self._client, {job.queue for job in jobs}
        for queue in queues - self._registry.known:
            await self._registry.register(queue)
        effects, bases = PackedEffects(client, self._registry.known), list(map(client.base, queues))
        if effects.add(Effects(writes, jobs)) is None:
            return False
        keys = (*declared_keys("add_with_writes", bases), *(group_key(client, each.group).encode() for each in writes))
        is_stored, has_new_queue = await client.run(
            "add_with_writes", client.shared, effects.packed, effects.job_kinds, keys=keys
        )
        for queue in queues:
            if has_new_queue:
                await self._registry.register(queue)
            await self._expiry.after_enqueue(client.base(queue))
        return bool(is_stored)

    async def take_numbers(self, queue: str, count: int) -> int:
        base = self._client.base(queue)
        # This comes first, since it refuses a queue that belongs to BullMQ, whose counter we must not raise.
        if queue not in self._registry.known:
            await self._registry.register(queue)
        last = int(await run_on_queue(self._client, "take_numbers", base, count))
        if last == count:
            # The server may have been emptied. The add that follows cannot notice that, since the counter now exists.
            await self._registry.register(queue)
        return last

    def consumer(self, subscriber: Subscriber) -> Consumer:
        self._expiry.served.update(subscriber.queues)
        return RedisConsumer(self._client, self._registry, self._expiry.promise, self._subscriptions, subscriber)

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        if queues and not lease:
            # A process that the dead worker forked may keep its connections open, with an early claim still waiting.
            key = latest_claim_key(self._client.base(queues[0]), holder)
            await self._client.call(key, ("DEL", key))
        await leases.reset(self._client, queues, f"{holder}:", lease, planned)

    async def wake(self, wakes: Sequence[Wake]) -> None:
        for queue, own in grouped((wake.queue, wake) for wake in wakes).items():
            base = self._client.base(queue)
            for some in slices(own):
                names, counts = [layout.line_name(wake.line) for wake in some], [wake.count for wake in some]
                delays = [layout.milliseconds(wake.delay) for wake in some]
                await run_on_queue(self._client, "wake", base, names, counts, delays)

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        base, cursor = self._client.base(queue), "0"
        while (cursor := text(await run_on_queue(self._client, "reopen", base, cursor, group, rule))) != "0":
            pass

    async def queues(self, *, discover: bool = False) -> list[str]:
        return await self._registry.queues(discover=discover)

    async def search_queues(self) -> None:
        await self._registry.search_all()

    async def queues_holding(self, queues: Sequence[str], ids: Sequence[str]) -> list[str]:
        return list(queues) if len(queues) == 1 else await queues_with_any(self._client, queues, ids)

    async def status(self, queue: str) -> QueueStatus:
        return (await self.statuses([queue]))[0]

    async def statuses(self, queues: Sequence[str]) -> list[QueueStatus]:
        return list(map(_read_status, queues, await ask_queues(self._client, "status", queues)))

    async def set_paused(self, queue: str, paused: bool) -> None:
        await self._registry.register(queue)
        base = self._client.base(queue)
        while await run_on_queue(self._client, "pause", base, paused):
            pass

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        await self._registry.require_ours(queue)
        # Counting first lets a purge end even while producers keep adding.
        counts = (await self.status(queue)).counts
        waiting, total, base = sum(counts[state] for state in WAITING_STATES), 0, self._client.base(queue)
        ending = layout.failed_ending(State.REVOKED, PURGED_ERROR, Reason.PURGED)
        terms = (ending, self._expiry.promise, enqueued_by is not None and enqueued_by * 1000)
        spared = total_before_pass = 0
        while total < waiting:
            limit = MAX_BATCH if spared else min(waiting - total, MAX_BATCH)
            taken, passed = await run_on_queue(self._client, "purge", base, limit, spared, *terms)
            total, spared = total + taken, spared + passed
            if not (taken or passed):
                if not spared or total == total_before_pass:
                    break
                # A pass skips the spared jobs by their count. If some left meanwhile, it skipped others instead.
                spared, total_before_pass = 0, total
        return total

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        return await read_page(self._client, queue, "dead", cursor, limit)

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters(queue, ids, seen, replay=True)

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters(queue, ids, seen, replay=False)

    async def close(self) -> None:
        await self._watches.close()
        await self._subscriptions.close()
        await self._client.close()

    async def _on_dead_letters(self, queue: str, ids: Sequence[str], seen: Endings | None, *, replay: bool) -> int:
        await self._registry.require_ours(queue)
        total = 0
        for some in slices(ids):
            times = seen is not None and [[id, seen[id] * 1000] for id in some]
            total += await run_on_ids(self._client, "dead", queue, some, replay, times)
        return total


def _in_one_millisecond(one: Message, other: Message) -> bool:
    """Bull stores no finer time, so the jobs of concurrent callers can share their fields."""
    return int(one.enqueued_at * 1000) == int(other.enqueued_at * 1000)


def _read_status(queue: str, reply: list[int]) -> QueueStatus:
    pending, delayed, retry, started, completed, failed, revoked, dropped, paused, since = reply
    # Our indexes can still list jobs that Node has removed.
    retry, revoked = min(retry, delayed), min(revoked, failed)
    sizes = (pending, delayed - retry, started, retry, completed, failed - revoked, revoked)
    dead_letters = max(failed - revoked - dropped, 0)
    return QueueStatus(queue, dict(zip(State, sizes, strict=True)), dead_letters, bool(paused), since / 1000 or None)
