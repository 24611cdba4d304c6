"""The broker contract on PostgreSQL."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import msgspec

from bullwork.brokers.contracts import (
    MAX_BATCH,
    Broker,
    Consumer,
    Page,
    QueueStatus,
    Subscriber,
    Transaction,
    UserConnection,
    Wake,
    Write,
)
from bullwork.brokers.contracts.endings import Endings
from bullwork.brokers.postgres import reading
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.consumer import PostgresConsumer
from bullwork.brokers.postgres.enqueuing import batch_of, document, read_answer
from bullwork.brokers.postgres.names import PREFIX_LENGTH
from bullwork.brokers.postgres.transaction import PostgresTransaction
from bullwork.brokers.slicing import slices
from bullwork.brokers.sql import ranks
from bullwork.brokers.sql.rows import Ending
from bullwork.model.message import PURGED_ERROR, WAITING_STATES, Message, Reason, Record, State

_PURGED = msgspec.json.encode(Ending(PURGED_ERROR, Reason.PURGED))
_read_existing = msgspec.json.Decoder(dict[str, str]).decode
_read_counts = msgspec.json.Decoder(dict[State, int]).decode


class PostgresBroker(Broker):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._checked_addresses: dict[Hashable, str] = {}
        self.clock = client.clock

    async def warnings(self) -> list[str]:
        return [f"{self._client.label} {warning}" for warning in await self._client.column("warnings")]

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        batch = batch_of(self._client.queue(messages[0].queue), messages)
        return _read_existing(await self._client.value("add_jobs", batch))

    async def enqueue_with(self, writes: Sequence[Write], jobs: Sequence[Message]) -> bool:
        await self._client.delete_expired()
        return read_answer(await self._client.value("store", document(self._client.namespace, jobs, writes))).stored

    async def take_numbers(self, queue: str, count: int) -> int:
        return int(await self._client.value("take_numbers", self._number(queue), count))

    async def join(self, connection: UserConnection) -> Transaction:
        return PostgresTransaction(connection, self, self._client, self._checked_addresses)

    def consumer(self, subscriber: Subscriber) -> Consumer:
        return PostgresConsumer(self._client, self, subscriber)

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        await self._client.call("hold_leases", [*map(self._number, queues)], f"{holder}:", lease, planned)

    async def wake(self, wakes: Sequence[Wake]) -> None:
        def encoded(wake: Wake) -> dict[str, object]:
            queue = self._client.queue(wake.queue)
            line = {"queue": queue.number, "name": queue.line(wake.line), "group": queue.line_group(wake.line.group)}
            return {**line, "count": wake.count, "delay": wake.delay}

        await self._client.call("wake", [*map(encoded, wakes)])

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        after = stored_group = self._client.queue(queue).line_group(group)
        while after is not None:
            after = await self._client.value("reopen_lines", self._number(queue), stored_group, after, rule)

    async def queues(self, *, discover: bool = False) -> list[str]:
        return await self._client.column("listed_queues", self._client.namespace)

    async def queues_holding(self, queues: Sequence[str], ids: Sequence[str]) -> list[str]:
        prefixes = {self._client.queue(name).prefix: name for name in queues}
        found = set()
        for keys in slices([prefix + id for prefix in prefixes for id in ids], 10 * MAX_BATCH):
            found |= {key[:PREFIX_LENGTH] for key in await self._client.column("existing", keys)}
        return [name for prefix, name in prefixes.items() if prefix in found]

    async def status(self, queue: str) -> QueueStatus:
        return (await self.statuses([queue]))[0]

    async def statuses(self, queues: Sequence[str]) -> list[QueueStatus]:
        rows = await self._client.call("statuses", [*map(self._number, queues)])
        return [
            QueueStatus(name, _read_counts(counts), *rest) for name, (counts, *rest) in zip(queues, rows, strict=True)
        ]

    async def set_paused(self, queue: str, paused: bool) -> None:
        await self._client.call("list_queues", self._client.namespace, [queue])
        await self._client.call("set_paused", self._number(queue), paused)

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        # Counting first lets a purge end even while producers keep adding.
        counts, total, left, kept = (await self.status(queue)).counts, 0, 0, ranks.kept_for(self.result_ttl)
        for state in reversed(WAITING_STATES):
            # What is left of the count carries over to the next state, since jobs may have moved there. A blocked job,
            # for example, becomes pending when the job ahead of it is purged.
            left += counts[state]
            while left > 0 and (
                removed := await self._client.value(
                    "purge", self._number(queue), state, min(left, MAX_BATCH), kept, _PURGED, enqueued_by
                )
            ):
                left, total = left - removed, total + removed
        return total

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        return await reading.page(self._client, queue, State.FAILURE, cursor, limit, only_dead=True)

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters("replay", queue, ids, seen)

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters("delete_dead_letters", queue, ids, seen)

    async def close(self) -> None:
        await self._client.close()

    async def _on_dead_letters(self, function: str, queue: str, ids: Sequence[str], seen: Endings | None) -> int:
        stored, total = self._client.queue(queue), 0
        for some in slices(ids):
            keys = [stored.prefix + id for id in some]
            times = None if seen is None else {stored.prefix + id: seen[id] for id in some}
            total += await self._client.value(function, stored.number, keys, times)
        return total

    def _number(self, queue: str) -> int:
        return self._client.queue(queue).number
