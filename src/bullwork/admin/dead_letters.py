"""Finds dead letters across queues, for listing, replay and deletion."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence

import msgspec

from bullwork.brokers.contracts import Backend
from bullwork.client.runtime import Runtime
from bullwork.model.message import Record
from bullwork.support import checks

_PAGE = 500


class Selection(msgspec.Struct, frozen=True):
    """Dead letters that match everything given. With nothing given, all of them."""

    ids: frozenset[str] | None
    task: str | None
    queue: str | None

    @classmethod
    def of(cls, id: str | Iterable[str] | None, task: str | None, queue: str | None) -> Selection:
        ids = None if id is None else id if isinstance(id, Iterable) and not isinstance(id, str) else [id]
        return cls(
            None if ids is None else frozenset(map(checks.wanted_id, ids)),
            None if task is None else checks.task_name(task),
            None if queue is None else checks.queue_name(queue),
        )

    async def records(self, backend: Backend, limit: int | None) -> list[Record]:
        """Newest first."""
        found: list[Record] = []
        for queue in await self._queues(backend):
            await self._collect(backend, queue, found.append, limit)
        found.sort(key=lambda record: record.finished_at or 0, reverse=True)
        return found[:limit]

    async def apply(self, backend: Backend, action: Callable[[str, Sequence[str]], Awaitable[int]]) -> int:
        """Chooses first and acts afterwards, so a replayed job that fails again is not replayed twice."""
        total = 0
        for queue in await self._queues(backend):
            total += await action(queue, await self._ids(backend, queue))
        return total

    async def delete(self, app: Runtime) -> int:
        async def delete_from(queue: str, ids: Sequence[str]) -> int:
            if ids:
                await app.job_owner.before_deleting(queue)
            count = await app.backend.broker.delete(queue, ids)
            if count:
                await app.job_owner.deleted(ids)
            return count

        return await self.apply(app.backend, delete_from)

    async def _ids(self, backend: Backend, queue: str) -> list[str]:
        """Oldest first."""
        if self.ids is not None and self.task is None:
            return sorted(self.ids)
        chosen: list[tuple[float, float, str]] = []

        def choose(record: Record) -> None:
            chosen.append((record.finished_at or 0, record.message.enqueued_at, record.message.id))

        await self._collect(backend, queue, choose, None)
        return [id for _, _, id in sorted(chosen)]

    async def _queues(self, backend: Backend) -> list[str]:
        if self.queue:
            return [self.queue]
        queues = await backend.broker.queues(discover=True)
        return queues if self.ids is None else await backend.broker.queues_holding(queues, sorted(self.ids))

    async def _collect(self, backend: Backend, queue: str, take: Callable[[Record], None], limit: int | None) -> None:
        seen: set[str] = set()
        cursor = None
        while limit is None or len(seen) < limit:
            page = await backend.broker.dead_letters(queue, cursor, _PAGE)
            for record in page.items:
                message = record.message
                wanted = (self.ids is None or message.id in self.ids) and self.task in (None, message.task)
                if wanted and message.id not in seen:
                    seen.add(message.id)
                    take(record)
            if (cursor := page.cursor) is None:
                return
