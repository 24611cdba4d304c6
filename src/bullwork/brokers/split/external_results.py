"""Wraps a broker so that its jobs point to their values in a separate store. Other calls are passed through."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from bullwork.brokers.contracts import (
    Append,
    Brief,
    Broker,
    Consumer,
    Exchange,
    Jobs,
    Page,
    QueueStatus,
    Renewal,
    Report,
    Result,
    StoreClock,
    Subscriber,
    Wake,
    Watch,
)
from bullwork.brokers.contracts.endings import Endings
from bullwork.brokers.split.receipts import Receipts
from bullwork.brokers.split.settling import owed
from bullwork.brokers.split.values import Values
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message, Options, Record, State
from bullwork.model.transitions import Outcome


class ExternalResultsConsumer(Consumer):
    def __init__(self, inner: Consumer, values: Values, store: Broker) -> None:
        self._store = store
        self._inner = inner
        self._values = values
        self.depth = inner.depth

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        for_broker = await self._values.put(outcomes)
        result = await self._inner.exchange(for_broker, want)
        lost = {id(outcome) for outcome in result.refused}
        refused = [own for own, sent in zip(outcomes, for_broker, strict=True) if id(sent) in lost] if lost else []
        if refused:
            with suppress(BrokerUnavailable):
                await self._values.take_back(refused)
        deliveries = result.deliveries
        while again := [message for message in deliveries if message.redeliveries]:
            try:
                if not (done := await self._values.adopt(again)):
                    break
                finished = {id(outcome.message) for outcome in done}
                more = await self._inner.exchange(await self._values.put(done), len(done))
                deliveries = [each for each in deliveries if id(each) not in finished] + more.deliveries
            except BrokerUnavailable:
                # They may have finished already, so they must not run. Their leases will run out.
                deliveries = [message for message in deliveries if not message.redeliveries]
        return Exchange(deliveries, refused, result.more, result.revoked, owed(outcomes, refused), result.rules)

    async def open(self) -> list[str]:
        return list(dict.fromkeys([*await self._inner.open(), *await self._store.warnings()]))

    async def wait(self, timeout: float) -> None:
        await self._inner.wait(timeout)

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        return await self._inner.renew(deliveries)

    async def recover(self, grace: float) -> int:
        return await self._inner.recover(grace)

    async def close(self) -> None:
        await self._inner.close()


class ExternalResultsBroker(Broker):
    def __init__(self, inner: Broker, values: Values, store: Broker) -> None:
        self._inner = inner
        self._values = values
        self._store = store

    @property
    def result_ttl(self) -> float | None:
        return self._inner.result_ttl

    @result_ttl.setter
    def result_ttl(self, seconds: float | None) -> None:
        self._inner.result_ttl = seconds

    def consumer(self, subscriber: Subscriber) -> Consumer:
        return ExternalResultsConsumer(self._inner.consumer(subscriber), self._values, self._store)

    async def close(self) -> None:
        await self._inner.close()
        await self._store.close()

    def check(self, options: Options) -> None:
        self._inner.check(options)

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        return await self._inner.enqueue(messages)

    async def take_numbers(self, queue: str, count: int) -> int:
        return await self._inner.take_numbers(queue, count)

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        await self._inner.reset_leases(queues, holder, lease, planned=planned)

    async def wake(self, wakes: Sequence[Wake]) -> None:
        await self._inner.wake(wakes)

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        await self._inner.reopen_lines(queue, group, rule)

    async def queues(self, *, discover: bool = False) -> list[str]:
        return await self._inner.queues(discover=discover)

    async def search_queues(self) -> None:
        await self._inner.search_queues()

    async def status(self, queue: str) -> QueueStatus:
        return await self._inner.status(queue)

    async def statuses(self, queues: Sequence[str]) -> list[QueueStatus]:
        return await self._inner.statuses(queues)

    async def queues_holding(self, queues: Sequence[str], ids: Sequence[str]) -> list[str]:
        return await self._inner.queues_holding(queues, ids)

    async def set_paused(self, queue: str, paused: bool) -> None:
        await self._inner.set_paused(queue, paused)

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        return await self._inner.purge(queue, enqueued_by)

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        return await self._inner.dead_letters(queue, cursor, limit)

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._inner.replay(queue, ids, seen)

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._inner.delete(queue, ids, seen)


class ExternalResultsJobs(Jobs):
    def __init__(self, inner: Jobs, values: Values, receipts: Receipts, clock: StoreClock) -> None:
        self._inner = inner
        self._values = values
        self._receipts = receipts
        self._clock = clock

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        return await self._values.filled(queue, await self._inner.get(queue, ids))

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        return await self._values.filled_results(queue, await self._inner.results(queue, ids))

    @property
    def keeps_announcements(self) -> bool:
        return self._inner.keeps_announcements

    @contextmanager
    def watch(self, queue: str, id: str) -> Iterator[Watch]:
        async def forward(inner: Watch) -> None:
            while await inner.wait():
                inner.clear()
                with suppress(BrokerUnavailable):
                    [watch.announced] = await self._values.filled(queue, [inner.announced])
                watch.set()

        with self._inner.watch(queue, id) as inner:
            watch = Watch()
            task = asyncio.create_task(forward(inner))
            try:
                yield watch
            finally:
                task.cancel()

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        page = await self._inner.page(queue, state, cursor, limit, tasks)
        return Page([record for record in await self._values.filled(queue, page.items) if record], page.cursor)

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        records = await self._inner.follow_ups(queue, older_than, limit)
        if len(records) < limit:
            listed = {record.message.id for record in records}
            records += [
                each for each in await self._owed_again(queue, limit - len(records)) if each.message.id not in listed
            ]
        return await self._values.filled_or_failed(queue, records)

    async def sweep(self, queue: str, ttl: float) -> bool:
        return await self._inner.sweep(queue, ttl) or await self._values.sweep(self._inner, queue, ttl)

    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        return await self._inner.scan(queue, state, cursor, limit)

    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        return await self._inner.revoke_many(queue, ids, only_in)

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        return await self._inner.run_now(queue, ids)

    async def report(self, reports: Sequence[Report]) -> None:
        await self._inner.report(reports)

    async def longest_running(self, queue: str, limit: int) -> list[str]:
        return await self._inner.longest_running(queue, limit)

    async def is_held(self, queue: str, id: str) -> bool:
        return await self._inner.is_held(queue, id)

    async def logs(self, queue: str, id: str) -> list[str]:
        return await self._inner.logs(queue, id)

    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        """A history stays with the broker, which alone can check a token and wake a job in the same step."""
        return await self._inner.append(queue, appends)

    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        return await self._inner.histories(queue, wanted)

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        await self._receipts.leave(queue, [id for id, _ in ended], await self._clock.now())
        # A job whose value is lost was reported as failed, though the broker has it as a success.
        if failed := [id for id, state in ended if state is State.FAILURE]:
            records = await self._inner.get(queue, failed)
            pairs = zip(records, await self._values.filled(queue, records), strict=True)
            lost = {record.message.id for record, filled in pairs if record and not filled}
            ended = [(id, State.SUCCESS if id in lost else state) for id, state in ended]
        await self._inner.clear_follow_ups(queue, ended)

    async def _owed_again(self, queue: str, limit: int) -> list[Record]:
        now = await self._clock.now()
        if not (ids := await self._receipts.owed_again(queue, limit, now)):
            return []
        ended = [record for record in await self._inner.get(queue, ids) if record and record.state.is_final]
        # The others have expired, or were replayed and will be listed when they end.
        if others := set(ids).difference(record.message.id for record in ended):
            await self._receipts.leave(queue, list(others), now)
        return ended
