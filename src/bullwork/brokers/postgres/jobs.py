"""Jobs by id, on PostgreSQL."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import msgspec

from bullwork.brokers.contracts import MAX_LOG_LINES, Append, Brief, Broker, Jobs, Page, Report, Result, Watch
from bullwork.brokers.postgres import histories, reading
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.statements import unescaped
from bullwork.brokers.postgres.watches import Watches
from bullwork.brokers.slicing import grouped, slices, slices_by_size
from bullwork.brokers.sql import ranks
from bullwork.brokers.sql.rows import Ending
from bullwork.model.message import REVOKED_ERROR, Reason, Record, State

# A sweep starts from *marks*, the times before which the previous sweep left no job. They are forgotten after this many
# seconds, since a job can end below a mark if the server's clock is set back.
_MARKS_LAST = 3600.0
_REVOKED = msgspec.json.encode(Ending(REVOKED_ERROR, Reason.REVOKED))


class PostgresJobs(Jobs):
    depth = 2

    def __init__(self, client: Client, broker: Broker) -> None:
        self._client = client
        self._broker = broker
        #: The marks of each queue, as `bullwork.sweep` returned them.
        self._marks: dict[str, str] = {}
        self._marks_until = 0.0
        self._watches = client.per_loop(partial(Watches, client))

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        return [record for some in slices(ids) for record in await reading.records(self._client, queue, some)]

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        prefix = self._client.queue(queue).prefix
        rows = await self._client.call("results", [prefix + id for id in ids])
        return {unescaped(id): Result(unescaped(task), value) for id, task, value in rows}

    def watch(self, queue: str, id: str) -> AbstractContextManager[Watch]:
        return self._watches.get().watch(self._client.queue(queue), id)

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        return await reading.page(self._client, queue, state, cursor, limit, tasks)

    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        assert state is not None
        return await reading.briefs(self._client, queue, state, cursor, limit)

    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        kept = ranks.kept_for(self._broker.result_ttl)
        states = await self._client.in_slices("revoke", queue, ids, kept, _REVOKED, only_in)
        return [state and State(state) for state in states]

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        # Each call puts its jobs at the front of the queue, so the last slice goes first.
        last_first = reversed(list(slices(list(dict.fromkeys(ids)))))
        return sum([(await self._client.in_slices("run_now", queue, some))[0] for some in last_first])

    async def report(self, reports: Sequence[Report]) -> None:
        for some in slices_by_size(reports, lambda each: len(each.progress or b"") + sum(map(len, each.lines))):
            encoded = [
                (self._key(each.message.queue, each.message.id), each.message.token, each.progress, each.lines)
                for each in some
            ]
            await self._client.call("report", encoded, MAX_LOG_LINES)

    async def longest_running(self, queue: str, limit: int) -> list[str]:
        ids = await self._client.column("longest_running", self._client.queue(queue).number, limit)
        return [unescaped(id) for id in ids]

    async def is_held(self, queue: str, id: str) -> bool:
        return bool(await self._client.value("is_held", self._key(queue, id)))

    async def logs(self, queue: str, id: str) -> list[str]:
        return [unescaped(line) for line in await self._client.column("log_lines", self._key(queue, id))]

    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        return await histories.append(self._client, queue, appends)

    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        return await histories.read(self._client, queue, wanted)

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        owed = await self._client.call("owed_follow_ups", self._client.queue(queue).number, older_than, limit)
        ids = [id for id, _ in next(slices_by_size(owed, lambda row: row[1]), ())]
        # One may have been replayed between the two calls.
        return [record for record in await self.get(queue, ids) if record is not None and record.state.is_final]

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        await self._client.call("clear_follow_ups", dict(grouped((self._key(queue, id), state) for id, state in ended)))

    async def sweep(self, queue: str, ttl: float) -> bool:
        if time.monotonic() > self._marks_until:
            self._marks, self._marks_until = {}, time.monotonic() + _MARKS_LAST
        key = self._client.queue(queue).number
        [(has_more, self._marks[queue])] = await self._client.call("sweep", key, self._marks.get(queue, "{}"))
        return await self._client.delete_expired() or bool(has_more)

    def _key(self, queue: str, id: str) -> str:
        return self._client.queue(queue).prefix + id
