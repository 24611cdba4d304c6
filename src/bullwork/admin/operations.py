"""What the command line and the dashboard ask of an app, beyond the handles on its jobs, queues and workers."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from bullwork.brokers.contracts import Feature, KeyBacklog, QueueStatus
from bullwork.brokers.slicing import slices
from bullwork.client.info import JobInfo
from bullwork.client.queue import Queue, top_keys
from bullwork.client.runtime import Runtime
from bullwork.errors import JobConflict, did_you_mean
from bullwork.model.message import WAITING_STATES
from bullwork.support.bridge import on_some_loop

_READS_AT_ONCE = 8


class Backlog(msgspec.Struct, frozen=True):
    """A queue as it was when someone was asked whether to purge it."""

    waiting: int
    dead_letters: int
    #: In seconds since the epoch, on the store's clock.
    at: Annotated[float, msgspec.Meta(gt=0, lt=1e11)]


class Admin:
    def __init__(self, app: Runtime) -> None:
        self._app = app

    @property
    def label(self) -> str:
        """Where the app keeps its jobs, with no password."""
        return self._app.backend.label

    @property
    def has_store(self) -> bool:
        return Feature.STORE in self._app.backend.features

    @property
    def can_list_jobs(self) -> bool:
        return Feature.LISTING in self._app.backend.features

    def require_results(self, what: str) -> None:
        self._app.backend.require(Feature.RESULTS, what)

    async def queue_names(self, *, discover: bool = False) -> list[str]:
        """`discover` first searches a bounded part of the store for the queues of other clients."""
        return sorted(await self._app.backend.broker.queues(discover=discover))

    async def queue_hint(self, name: str) -> str | None:
        """None if the app or the store knows the queue. Otherwise a suggestion, which is empty if none is near."""
        app = self._app
        known = {app.default_queue, *map(app.queue_of, app.tasks.values())}
        for discover in (False, True):
            if name not in known:
                known.update(await self.queue_names(discover=discover))
        # On a large store that search may have missed a queue that only another client has used.
        if name in known or (self.can_list_jobs and any((await Queue(app, name).acounts()).values())):
            return None
        return did_you_mean(name, known)

    async def statuses(self, queues: Sequence[str]) -> list[QueueStatus]:
        async def read() -> list[list[QueueStatus]]:
            # A few reads at once, for a broker that has to ask about each queue in turn.
            parts = slices(queues, len(queues) // _READS_AT_ONCE + 1)
            return await asyncio.gather(*map(self._app.backend.broker.statuses, parts))

        return [status for some in await on_some_loop(read()) for status in some]

    async def top_keys(self, queue: str, limit: int) -> list[KeyBacklog]:
        """The keys with the most jobs, followed by any others whose jobs have waited longest."""
        largest, oldest = await top_keys(self._app, queue, limit)
        return largest + [each for each in oldest if each not in largest]

    async def logs(self, job: JobInfo) -> list[str]:
        """`Job.logs` would first read the job again, and that can be 16 MiB."""
        return await self._app.backend.need_jobs("Reading a job's log").logs(job.queue, job.id)

    async def backlog(self, queue: str) -> Backlog:
        broker = self._app.backend.broker
        status = await broker.status(queue)
        waiting = sum(status.counts.get(state, 0) for state in WAITING_STATES)
        return Backlog(waiting, status.dead_letters, await broker.clock.now())

    async def purge(self, queue: str, seen: Backlog) -> int:
        """Purges the jobs that were counted, and spares those that have been enqueued since."""
        now = await self.backlog(queue)
        if now.waiting > seen.waiting and not self.has_store:
            growth = f"from {seen.waiting:,} to {now.waiting:,} waiting jobs"
            raise JobConflict(f"Nothing was purged, because the queue has grown {growth}.")
        # A replayed job keeps the time of its first enqueue, so the purge would take it. The number of waiting jobs
        # may not show a replay, because workers take jobs meanwhile, but the number of dead letters does.
        if now.dead_letters < seen.dead_letters:
            raise JobConflict("Nothing was purged, because dead letters have been replayed or deleted in the meantime.")
        enqueued_by = datetime.fromtimestamp(seen.at, UTC) if self.has_store else None
        return await Queue(self._app, queue).apurge(enqueued_by=enqueued_by)
