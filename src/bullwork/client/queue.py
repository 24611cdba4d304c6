"""A handle on one queue."""

from __future__ import annotations

import heapq
import time
from collections.abc import Collection
from datetime import datetime
from typing import Literal

from bullwork.brokers.contracts import MAX_BATCH, Feature, KeyBacklog, QueueStatus
from bullwork.client import events, running
from bullwork.client.info import JobInfo, job_info
from bullwork.client.page import ListPage
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption, did_you_mean
from bullwork.model.definition import stored_names
from bullwork.model.message import State
from bullwork.support import checks
from bullwork.support.bridge import run_blocking


class JobPage(ListPage[JobInfo]):
    """One page of jobs. Pass `cursor` back for the next; it is None after the last."""


class Queue:
    """A handle on one queue, as `app.queue(name)` returns it. A queue does not have to be created before it is used."""

    def __init__(self, app: Runtime, name: str) -> None:
        self._app = app
        self.name = name

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    def counts(self) -> dict[State, int]:
        """Returns how many jobs are in each state. You can look a state up by its name, as in `"pending"`."""
        return run_blocking(self.acounts())

    async def acounts(self) -> dict[State, int]:
        return (await self.astatus()).counts

    def status(self) -> QueueStatus:
        """Returns a snapshot with the queue's `counts`, its number of `dead_letters` and whether it is `paused`.

        Its `waiting_since` says when the longest-waiting job became ready, in seconds since the epoch.
        """
        return run_blocking(self.astatus())

    async def astatus(self) -> QueueStatus:
        return await self._app.backend.broker.status(self.name)

    def jobs(
        self, state: State | str, *, task: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> JobPage:
        """Returns one page of snapshots of the jobs in a state, or with `task`, of one task's jobs in that state.

        Waiting jobs come in the order in which they will run, and others newest first. Each call does a bounded amount
        of work, so a page can be short or empty without being the last. Pass its `cursor` back until that is None.
        Raises InvalidOption for an unknown state or cursor, and Unsupported on RabbitMQ.
        """
        return run_blocking(self.ajobs(state, task=task, limit=limit, cursor=cursor))

    async def ajobs(
        self, state: State | str, *, task: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> JobPage:
        backend = self._app.backend
        backend.require(Feature.LISTING)
        limit = checks.count("limit", limit, least=1, most=MAX_BATCH)
        tasks = stored_names(task, self._app.tasks)
        page = await backend.need_jobs("Listing jobs").page(self.name, parse_state(state), cursor, limit, tasks)
        return JobPage((job_info(self._app, record) for record in page.items), page.cursor)

    def longest_running(self, *, limit: int = 10) -> list[JobInfo]:
        """Returns snapshots of the jobs that have been running for longest, oldest first.

        If the jobs are very large, there may be fewer than `limit` of them.
        """
        return run_blocking(self.alongest_running(limit=limit))

    async def alongest_running(self, *, limit: int = 10) -> list[JobInfo]:
        limit = checks.count("limit", limit, least=1, most=MAX_BATCH)
        return [
            job_info(self._app, each) for each in await running.longest_running(self._app.backend, self.name, limit)
        ]

    def keys(self, *, by: Literal["size", "age"] = "size", limit: int = 10) -> list[KeyBacklog]:
        """Returns the fair keys and order keys that have the most waiting jobs.

        With `by="age"`, it returns those whose jobs have waited longest instead.
        """
        return run_blocking(self.akeys(by=by, limit=limit))

    async def akeys(self, *, by: Literal["size", "age"] = "size", limit: int = 10) -> list[KeyBacklog]:
        if by not in ("size", "age"):
            raise InvalidOption(f"by must be 'size' or 'age', not {by!r}.")
        limit = checks.count("limit", limit, least=1, most=MAX_BATCH)
        largest, oldest = await top_keys(self._app, self.name, limit)
        return largest if by == "size" else oldest

    def dead_letters(self, *, limit: int = 100, cursor: str | None = None) -> JobPage:
        """Returns one page of snapshots of this queue's dead letters. Pass its `cursor` back until that is None."""
        return run_blocking(self.adead_letters(limit=limit, cursor=cursor))

    async def adead_letters(self, *, limit: int = 100, cursor: str | None = None) -> JobPage:
        limit = checks.count("limit", limit, least=1, most=MAX_BATCH)
        page = await self._app.backend.broker.dead_letters(self.name, cursor, limit)
        return JobPage((job_info(self._app, record) for record in page.items), page.cursor)

    def pause(self) -> None:
        """Stops all workers from starting this queue's jobs until it is resumed. Running jobs finish."""
        run_blocking(self.apause())

    async def apause(self) -> None:
        await self._set_paused(True)

    def resume(self) -> None:
        """Lets workers start the jobs of a paused queue again."""
        run_blocking(self.aresume())

    async def aresume(self) -> None:
        await self._set_paused(False)

    def purge(self, *, enqueued_by: datetime | None = None) -> int:
        """Deletes the jobs that are `pending`, `scheduled` or `retry`, and returns how many.

        With `enqueued_by`, the jobs that were enqueued after that time stay. Running jobs are not affected.
        """
        return run_blocking(self.apurge(enqueued_by=enqueued_by))

    async def apurge(self, *, enqueued_by: datetime | None = None) -> int:
        latest = None if enqueued_by is None else checks.moment("enqueued_by", enqueued_by)
        await self._app.job_owner.before_ending(self.name)
        count = await self._app.backend.broker.purge(self.name, latest)
        await self._app.job_owner.purged(self.name)
        return count

    async def _set_paused(self, paused: bool) -> None:
        await self._app.backend.broker.set_paused(self.name, paused)
        event = events.Event("queue_paused" if paused else "queue_resumed", time.time(), queue=self.name)
        await events.announce(self._app.backend, [event])


async def top_keys(app: Runtime, queue: str, limit: int) -> tuple[list[KeyBacklog], list[KeyBacklog]]:
    """Returns the keys with the most waiting jobs, and those with the oldest.

    A queue that has never had a key is not searched.
    """
    if (keys := app.backend.keys) is None or await keys.rules([queue]) == [[]]:
        return [], []
    found = await keys.backlogs(queue, limit)
    return (
        heapq.nsmallest(limit, found, key=lambda each: (-each.waiting, each.waiting_since, each.key, each.kind)),
        heapq.nsmallest(limit, found, key=lambda each: (each.waiting_since, -each.waiting, each.key, each.kind)),
    )


def parse_state(state: State | str, offered: Collection[State] = tuple(State)) -> State:
    """Raises InvalidOption for an unknown state. The message then lists the states in `offered`."""
    try:
        return State(str(state).strip().lower())
    except ValueError:
        hint = did_you_mean(str(state), map(str, offered))
        raise InvalidOption(f"{state!r} is not a state.{hint} The states are: {', '.join(offered)}.") from None
