"""Jobs by id, on Redis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from bullwork.brokers.contracts import MAX_BATCH, MAX_LOG_LINES, Append, Brief, Jobs, Page, Report, Result, Watch
from bullwork.brokers.redis import scanning
from bullwork.brokers.redis.bull import javascript, layout
from bullwork.brokers.redis.calls import declared_keys, run_on_ids, run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import binary, script_command
from bullwork.brokers.redis.expiry import Expiry
from bullwork.brokers.redis.watches import Watches
from bullwork.brokers.slicing import slices, slices_by_size
from bullwork.errors import bad_cursor
from bullwork.model.message import REVOKED_ERROR, Reason, Record, State


class RedisJobs(Jobs):
    depth = 2

    def __init__(self, client: Client, watches: Watches, expiry: Expiry) -> None:
        self._client = client
        self._watches = watches
        self._expiry = expiry

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        base = self._client.base(queue)
        found: list[Record | None] = []
        while len(found) < len(ids):
            stored = await run_on_queue(self._client, "get", base, ids[len(found) : len(found) + MAX_BATCH])
            found += [job and layout.read_record(queue, job) for job in stored]
        if len(ids) == 1:
            await self._watches.was_read(queue, ids[0], found[0])
        return found

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        reply: list[bytes | None] = []
        while len(reply) < 2 * len(ids):
            reply += await run_on_queue(self._client, "results", self._client.base(queue), ids[len(reply) // 2 :])
        return _read_results(ids, reply)

    async def results_at_once(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        base = self._client.base(queue)
        reply = self._client.try_at_once(script_command("results", base, (base, ids), declared_keys("results", [base])))
        return _read_results(ids, reply or [])

    @property
    def keeps_announcements(self) -> bool:
        return self._watches.has_kept

    def watch(self, queue: str, id: str) -> AbstractContextManager[Watch]:
        return self._watches.watch(queue, id)

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        return await read_page(self._client, queue, state.value, cursor, limit, tasks)

    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        assert state is not None
        return await scanning.scan(self._client, queue, state, cursor, limit)

    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        return [await self._revoke(queue, id, only_in) for id in ids]

    async def _revoke(self, queue: str, id: str, only_in: State | None) -> State | None:
        base = self._client.base(queue)
        ending = layout.failed_ending(State.REVOKED, REVOKED_ERROR, Reason.REVOKED)
        before = await run_on_queue(self._client, "revoke", base, id, ending, self._expiry.promise, only_in or False)
        return State(before.decode()) if before else None

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        # The ids are sent in reverse, since each call puts its jobs in front of those of the call before.
        return await run_on_ids(self._client, "run_now", queue, list(dict.fromkeys(ids))[::-1])

    async def report(self, reports: Sequence[Report]) -> None:
        for queue in {report.message.queue for report in reports}:
            base = self._client.base(queue)
            packed = [part for each in reports if each.message.queue == queue for part in _parts_of(each)]
            for some in slices_by_size(packed, lambda part: len(part[2] or "") + sum(map(_cost_of_line, part[3]))):
                await run_on_queue(self._client, "report", base, MAX_LOG_LINES, some)

    async def longest_running(self, queue: str, limit: int) -> list[str]:
        key = f"{self._client.base(queue)}active"
        return [
            id.decode("utf-8", "replace") for id in reversed(await self._client.call(key, ("LRANGE", key, -limit, -1)))
        ]

    async def is_held(self, queue: str, id: str) -> bool:
        return bool(await run_on_queue(self._client, "is_held", self._client.base(queue), id))

    async def logs(self, queue: str, id: str) -> list[str]:
        key = f"{self._client.base(queue)}{id}:logs"
        lines = await self._client.call(key, ("LRANGE", key, -MAX_LOG_LINES, -1))
        return [line.decode("utf-8", "replace") for line in lines]

    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        flat: list[object] = []
        for each in appends:
            flat += each.id, each.key, binary(each.value), each.token, each.wakes, each.limit is not None and each.limit
        answers: list[int] = await run_on_queue(self._client, "append", self._client.base(queue), flat)
        return answers

    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        found: list[list[bytes]] = await run_on_queue(self._client, "histories", self._client.base(queue), wanted)
        return found

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        base = self._client.base(queue)
        stored = await run_on_queue(self._client, "follow_ups", base, (), layout.milliseconds(older_than), limit)
        return [layout.read_record(queue, job) for job in stored]

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        base = self._client.base(queue)
        for some in slices(ended):
            await run_on_queue(self._client, "follow_ups", base, some, 0, 0)

    async def sweep(self, queue: str, ttl: float) -> bool:
        return await self._expiry.sweep(queue, ttl)


def _read_results(ids: Sequence[str], reply: list[bytes | None]) -> dict[str, Result]:
    """From what results.lua returns for the first of these ids."""
    names, values = reply[::2], reply[1::2]
    tasks = {name: name.decode("utf-8", "replace") for name in set(names) if name}
    return {
        id: Result(tasks[name], value and javascript.well_formed(value))
        for id, name, value in zip(ids, names, values, strict=False)
        if name
    }


def _parts_of(report: Report) -> list[tuple[str, str, str | Literal[False], list[str]]]:
    """The input of report.lua. A large report is split into several."""
    id, token = report.message.id, report.message.token
    first, *others = list(slices_by_size(report.lines[-MAX_LOG_LINES:], _cost_of_line)) or [[]]
    progress: str | Literal[False] = report.progress.decode() if report.progress else False
    return [(id, token, progress, first), *((id, token, False, lines) for lines in others)]


def _cost_of_line(line: str) -> int:
    """In bytes. Even an empty line takes Redis as long to store as a hundred bytes do."""
    return len(line) + 100


async def read_page(
    client: Client, queue: str, kind: str, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
) -> Page[Record]:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 15):
        raise bad_cursor(cursor)
    base = client.base(queue)
    following, stored = await run_on_queue(
        client, "page", base, kind, int(cursor or 0), limit, dict.fromkeys(tasks, True)
    )
    return Page([layout.read_record(queue, job) for job in stored], following and following.decode())
