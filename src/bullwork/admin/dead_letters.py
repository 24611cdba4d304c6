"""Finds dead letters across queues, for listing, grouping, replay and deletion."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from typing import TypeAlias

from bullwork.admin.dead_groups import DeadLetterGroup, Grouping
from bullwork.admin.matching import Criteria
from bullwork.brokers.contracts.endings import Endings, is_as_seen
from bullwork.brokers.slicing import slices
from bullwork.client.info import JobInfo
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.model.definition import stored_names
from bullwork.model.message import NO_ERROR, ErrorInfo, Record
from bullwork.support import checks

_Seen: TypeAlias = JobInfo | DeadLetterGroup
#: An id selects a job whenever it last failed. A `JobInfo` or a group selects only the failure that it describes, and
#: not the same job if it has been replayed and has failed again.
Which: TypeAlias = str | Iterable[str] | _Seen | Iterable[_Seen] | None

_PAGE = 250


class Selection:
    """Dead letters that match everything given. With nothing given, all of them."""

    def __init__(
        self,
        app: Runtime,
        which: Which = None,
        *,
        task: str | None = None,
        queue: str | None = None,
        error: str | None = None,
    ) -> None:
        self._app = app
        self._ids, self._seen = _ids_or_endings(which)
        self._tasks = stored_names(task, app.tasks)
        self._queue = None if queue is None else checks.queue_name(queue)
        self._error = None if error is None else Criteria(error=error)
        # An empty text, as from a variable that was never set, must not stand for every dead letter.
        if self._error is not None and not self._error.reads_contents:
            raise InvalidOption("error must be some text to look for in the errors.")

    async def pages(self) -> AsyncIterator[tuple[int, list[Record]]]:
        """For each page that is read from the store, yields the size of the page and the dead letters that match."""
        for queue in await self._queues():
            async for page in self._pages_of(queue):
                yield len(page), [record for record in page if self._matches(record)]

    async def records(self, limit: int | None) -> list[Record]:
        """Newest first."""
        found = [record for queue in await self._queues() async for record in self._matching(queue, limit)]
        found.sort(key=lambda record: record.finished_at or 0, reverse=True)
        return found[:limit]

    async def groups(self) -> list[DeadLetterGroup]:
        grouping = Grouping(self._app)
        async for _, records in self.pages():
            for record in records:
                grouping.add(record, record.error or NO_ERROR)
        return grouping.groups()

    async def replay(self) -> int:
        return sum([await self._app.backend.broker.replay(*chosen) async for chosen in self._chosen()])

    async def delete(self) -> int:
        total, owner = 0, self._app.job_owner
        async for queue, ids, seen in self._chosen():
            if ids:
                await owner.before_deleting(queue)
            if count := await self._app.backend.broker.delete(queue, ids, seen):
                await owner.deleted(ids)
            total += count
        return total

    def matches_error(self, error: ErrorInfo) -> bool:
        return self._error is None or self._error.matches_error(str(error))

    async def _chosen(self) -> AsyncIterator[tuple[str, Sequence[str], Endings | None]]:
        """Yields each queue, the ids to act on with the oldest first, and the time at which each of those jobs failed.

        A queue's jobs are all chosen before any is acted on, and the store checks those times. A job that is replayed
        in the meantime and fails again is therefore left alone.
        """
        is_filtered = bool(self._tasks) or self._error is not None
        for queue in await self._queues():
            if self._ids is not None and not is_filtered:
                yield queue, sorted(self._ids), None
                continue
            if self._seen is not None and not is_filtered:
                endings = self._seen[queue]
            else:
                found = [
                    (each.finished_at or 0, each.message.enqueued_at, each.message.id)
                    async for each in self._matching(queue)
                ]
                endings = {id: finished_at for finished_at, _, id in sorted(found)}
            yield queue, sorted(endings, key=endings.__getitem__), endings

    async def _queues(self) -> list[str]:
        if self._seen is not None:
            return [queue for queue in self._seen if self._queue in (None, queue)]
        if self._queue:
            return [self._queue]
        broker = self._app.backend.broker
        queues = await broker.queues(discover=True)
        return queues if self._ids is None else await broker.queues_holding(queues, sorted(self._ids))

    async def _matching(self, queue: str, limit: int | None = None) -> AsyncIterator[Record]:
        count = 0
        async with aclosing(self._pages_of(queue)) as pages:
            async for page in pages:
                for record in filter(self._matches, page):
                    count += 1
                    yield record
                if limit is not None and count >= limit:
                    return

    async def _pages_of(self, queue: str) -> AsyncGenerator[list[Record], None]:
        if self._ids is not None and (jobs := self._app.backend.jobs) is not None:
            for some in slices(sorted(self._ids), _PAGE):
                yield [record for record in await jobs.get(queue, some) if record and record.dead_letter is not None]
            return
        # Jobs that fail meanwhile can push one that was read onto the next page.
        read: set[str] = set()
        cursor = None
        while True:
            page = await self._app.backend.broker.dead_letters(queue, cursor, _PAGE)
            fresh = [record for record in page.items if record.message.id not in read]
            read.update(record.message.id for record in fresh)
            yield fresh
            if (cursor := page.cursor) is None:
                return

    def _matches(self, record: Record) -> bool:
        id, seen = record.message.id, None if self._seen is None else self._seen[record.message.queue]
        return (
            (self._ids is None or id in self._ids)
            and (seen is None or (id in seen and is_as_seen(seen, id, record.finished_at)))
            and (not self._tasks or record.message.task in self._tasks)
            and self.matches_error(record.error or NO_ERROR)
        )


def _ids_or_endings(which: Which) -> tuple[frozenset[str] | None, dict[str, dict[str, float]] | None]:
    """Returns either plain ids, or for each queue the ids with the times at which those jobs failed."""
    if which is None:
        return None, None
    given = list[object](which) if isinstance(which, Iterable) and not isinstance(which, str) else [which]
    if not given or not all(isinstance(each, _Seen) for each in given):
        return frozenset(map(checks.wanted_id, given)), None
    endings = defaultdict[str, dict[str, float]](dict)
    for each in given:
        if isinstance(each, DeadLetterGroup):
            endings[each.queue].update(each.members)
        elif isinstance(each, JobInfo):
            endings[each.queue][each.id] = each.finished_at.timestamp() if each.finished_at else 0
    return None, endings
