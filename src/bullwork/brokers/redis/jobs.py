"""Jobs by id, on Redis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import msgspec

from bullwork.bridge import PerLoop
from bullwork.brokers.contracts import MAX_BATCH, MAX_LOG_LINES, Jobs, Page, Report, Watch
from bullwork.brokers.redis import layout
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.subscriptions import Subscriptions
from bullwork.errors import InvalidOption
from bullwork.message import REVOKED_ERROR, ErrorInfo, Message, Reason, Record, State


class _Announcement(msgspec.Struct):
    id: str | int = msgspec.field(name="jobId")
    val: msgspec.Raw = msgspec.Raw(b"null")


_read_announcement = msgspec.json.Decoder(_Announcement).decode


class _QueueWatches:
    """One loop's watches on one queue. Bull announces all of a queue's outcomes on two channels."""

    def __init__(self, queue: str) -> None:
        self.by_id: dict[str, list[Watch]] = {}
        self.queue = queue

    def hear(self, state: State, payload: bytes | None) -> None:
        if payload is None:
            for watches in self.by_id.values():
                for watch in watches:
                    watch.set()
            return
        try:
            announcement = _read_announcement(payload)
            for watch in self.by_id.get(str(announcement.id), ()):
                watch.set()
                watch.announced = self._record(announcement, state)
        except (ValueError, RecursionError):
            return

    def _record(self, announcement: _Announcement, state: State) -> Record:
        val = msgspec.json.decode(announcement.val, type=str | None)
        message = Message(str(announcement.id), "", self.queue, b"{}", 0)
        if state is State.SUCCESS:
            return Record(message, state, (val or "null").encode())
        return Record(message, state, error=ErrorInfo("Error", val or ""))


class RedisJobs(Jobs):
    def __init__(self, client: Client, subscriptions: PerLoop[Subscriptions]) -> None:
        self._client = client
        self._subscriptions = subscriptions
        self._watches: dict[tuple[Subscriptions, str], tuple[_QueueWatches, ExitStack]] = {}

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        base = self._client.base(queue)
        found: list[Record | None] = []
        for start in range(0, len(ids), MAX_BATCH):
            stored = await self._client.run("get", base, base, ids[start : start + MAX_BATCH])
            found += [job and layout.read_record(queue, job) for job in stored]
        return found

    @contextmanager
    def watch(self, queue: str, id: str) -> Iterator[Watch]:
        subscriptions, watch = self._subscriptions.get(), Watch()
        key = (subscriptions, queue)
        if key not in self._watches:
            watches, listening = self._watches[key] = _QueueWatches(queue), ExitStack()
            for channel, state in (("completed", State.SUCCESS), ("failed", State.FAILURE)):
                name = self._client.base(queue) + channel
                listening.enter_context(subscriptions.listening(name, partial(watches.hear, state)))
        watches, listening = self._watches[key]
        watches.by_id.setdefault(id, []).append(watch)
        try:
            yield watch
        finally:
            watches.by_id[id].remove(watch)
            if not watches.by_id[id]:
                del watches.by_id[id]
            if not watches.by_id:
                del self._watches[key]
                listening.close()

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
        return bool(await self._client.run("sweep", base, base, layout.milliseconds(ttl)))


async def read_page(
    client: Client, queue: str, kind: str, cursor: str | None, limit: int, task: str | None
) -> Page[Record]:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 15):
        raise InvalidOption(f"{cursor!r} is not a cursor. Use the one that the last page gave.")
    base = client.base(queue)
    following, stored = await client.run("page", base, base, kind, int(cursor or 0), limit, task or False)
    return Page([layout.read_record(queue, job) for job in stored], following and following.decode())
