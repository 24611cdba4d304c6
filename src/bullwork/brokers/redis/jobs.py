"""Jobs by id, on Redis."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

from bullwork.brokers.contracts import MAX_BATCH, MAX_LOG_LINES, Jobs, Page, Report, Watch
from bullwork.brokers.redis import layout
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.watches import Watches
from bullwork.errors import InvalidOption
from bullwork.message import REVOKED_ERROR, Reason, Record, State


class RedisJobs(Jobs):
    def __init__(self, client: Client, watches: Watches) -> None:
        self._client = client
        self._watches = watches

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        base = self._client.base(queue)
        found: list[Record | None] = []
        for start in range(0, len(ids), MAX_BATCH):
            stored = await self._client.run("get", base, base, ids[start : start + MAX_BATCH])
            found += [job and layout.read_record(queue, job) for job in stored]
        if len(ids) == 1:
            await self._watches.was_read(queue, ids[0], found[0])
        return found

    def watch(self, queue: str, id: str) -> AbstractContextManager[Watch]:
        return self._watches.watch(queue, id)

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, task: str | None = None
    ) -> Page[Record]:
        return await read_page(self._client, queue, state.value, cursor, limit, task)

    async def revoke(self, queue: str, id: str) -> State | None:
        base = self._client.base(queue)
        ending = layout.failed_ending(State.REVOKED, REVOKED_ERROR, Reason.REVOKED)
        before = await self._client.run("revoke", base, base, id, ending)
        return State(before.decode()) if before else None

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        base = self._client.base(queue)
        # The last slice goes first, since each lands in front of the one before.
        starts = reversed(range(0, len(ids), MAX_BATCH))
        return sum([await self._client.run("run_now", base, base, ids[at : at + MAX_BATCH]) for at in starts])

    async def report(self, reports: Sequence[Report]) -> None:
        for queue in {report.message.queue for report in reports}:
            base = self._client.base(queue)
            packed = [
                (each.message.id, each.message.token, each.progress.decode() if each.progress else False,
                 each.lines[-MAX_LOG_LINES:])
                for each in reports
                if each.message.queue == queue
            ]  # fmt: skip
            await self._client.run("report", base, base, MAX_LOG_LINES, packed)

    async def logs(self, queue: str, id: str) -> list[str]:
        key = f"{self._client.base(queue)}{id}:logs"
        lines = await self._client.call(key, ("LRANGE", key, -MAX_LOG_LINES, -1))
        return [line.decode("utf-8", "replace") for line in lines]

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        base = self._client.base(queue)
        stored = await self._client.run("follow_ups", base, base, (), layout.milliseconds(older_than), limit)
        return [layout.read_record(queue, job) for job in stored]

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        base = self._client.base(queue)
        await self._client.run("follow_ups", base, base, ended, 0, 0)

    async def sweep(self, queue: str, ttl: float) -> bool:
        base = self._client.base(queue)
        return bool(await self._client.run("sweep", base, base, layout.milliseconds(ttl), True))


async def read_page(
    client: Client, queue: str, kind: str, cursor: str | None, limit: int, task: str | None
) -> Page[Record]:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 15):
        raise InvalidOption(f"{cursor!r} is not a cursor. Use the one that the last page gave.")
    base = client.base(queue)
    following, stored = await client.run("page", base, base, kind, int(cursor or 0), limit, task or False)
    return Page([layout.read_record(queue, job) for job in stored], following and following.decode())
