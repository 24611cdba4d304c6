"""Searches the jobs of many queues and states, a bounded amount at a time.

The store hands out slices of brief jobs, in an order that it can resume. Only those that may match are read whole.
"""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, TypedDict, TypeVar

import msgspec

from bullwork.admin.matching import Criteria, blank_secrets
from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Brief, Feature
from bullwork.brokers.contracts.batches import next_count
from bullwork.client.info import JobInfo, job_info
from bullwork.client.queue import JobPage, parse_state
from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption, bad_cursor
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import Record, State
from bullwork.support import checks
from bullwork.support.bridge import is_blocking

T = TypeVar("T")
Redact = Callable[[JobInfo], JobInfo]

# The states are searched in the order of a job's life, so a job that moves on during the search is still found.
_ORDER = (State.SCHEDULED, State.RETRY, State.PENDING, State.STARTED, State.FAILURE, State.REVOKED, State.SUCCESS)
# Asking about a queue with no jobs takes about as long as looking at this many.
_COST_OF_A_CALL = 25


class SearchKeywords(TypedDict, total=False):
    #: Part of a task's name. A task, or a list of tasks or names, means exactly those.
    task: str | TaskDefinition | Iterable[str | TaskDefinition] | None
    queue: str | Iterable[str] | None
    state: str | Iterable[str] | None
    #: Arguments by name, at any depth. A bare value may be that of any argument.
    data: Any
    #: Part of the type or message of the job's error.
    error: str | None
    workflow: str | None
    #: Only jobs that were enqueued, ran or ended at this time or later.
    since: datetime | None
    #: Only jobs that have been retried, whatever came of it.
    retried: bool
    #: A page ends at this many matches, or once about `scan_limit` jobs have been looked at.
    limit: int
    scan_limit: int
    cursor: str | None
    #: Returns a job with its secrets hidden. A job is found only if it still matches in that form.
    redact: Redact | None
    #: Takes an argument's name, and returns True if `redact` hides its value. The search then skips that value.
    is_secret: Callable[[str], bool] | None


class FoundJobs(JobPage):
    """One page of a search. It may be short or empty without being the last."""

    def __init__(self, jobs: Iterable[JobInfo], cursor: str | None, scanned: int, is_full: bool) -> None:
        super().__init__(jobs, cursor)
        #: How many jobs were looked at for this page.
        self.scanned = scanned
        #: True if the page holds `limit` jobs, or as many large jobs as fit on a page.
        self.is_full = is_full


async def find_jobs(app: Runtime, text: str | None, options: SearchKeywords) -> FoundJobs:
    checks.keywords("find_jobs()", options, {"text", *SearchKeywords.__optional_keys__})
    workflow = await _workflow_id(app, options.get("workflow"))
    criteria = Criteria(
        text,
        task=options.get("task"),
        known_tasks=app.tasks,
        data=options.get("data"),
        error=options.get("error"),
        workflow=workflow,
        since=options.get("since"),
        retried=options.get("retried", False),
    )
    search = _Search(app, criteria, options)
    return await search.page(options.get("queue"), options.get("cursor"), options.get("scan_limit", 200_000))


class _Position(msgspec.Struct, array_like=True):
    """The point at which a search continues. A cursor is one of these, encoded."""

    #: None where the store hands out all states together.
    state: State | None
    queue: str
    #: The store's own cursor.
    after: str | None = None

    @classmethod
    def of(cls, cursor: str) -> _Position:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=cls)
        except (ValueError, TypeError):
            raise bad_cursor(cursor) from None

    def as_cursor(self) -> str:
        return base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()


class _Search:
    """Reads one page. A job that matches only in its redacted parts has no effect on where the page ends, because that
    would reveal the match."""

    def __init__(self, app: Runtime, criteria: Criteria, options: SearchKeywords) -> None:
        state = options.get("state")
        self._app = app
        self._jobs = app.backend.need_jobs("Searching for jobs")
        self._criteria = criteria
        self._states = set(State) if state is None else set(map(parse_state, _listed("state", state)))
        self._limit = checks.count("limit", options.get("limit", 100), least=1, most=MAX_BATCH)
        self._redact, self._is_secret = options.get("redact"), options.get("is_secret")
        self._found: dict[tuple[str, str], JobInfo] = {}
        self._bytes = 0

    async def page(self, queue: str | Iterable[str] | None, cursor: str | None, scan_limit: int) -> FoundJobs:
        left = checks.count("scan_limit", scan_limit, least=1)
        start = _Position.of(cursor) if cursor else None
        positions = self._positions(await self._queues(queue, is_first=start is None), start)
        position, size, scanned = next(positions, None), self._limit, 0
        while position and left > 0 and not self._is_full():
            size = min(size, left)
            some = await self._jobs.scan(position.queue, position.state, position.after, size)
            if (fitting := await self._take(position.queue, some.items)) < len(some.items):
                # A cursor exists only for the end of a slice, so the slice must end where the page does.
                size = fitting
                continue
            scanned += len(some.items)
            left -= max(size if some.cursor else len(some.items), _COST_OF_A_CALL)
            position = _Position(position.state, position.queue, some.cursor) if some.cursor else next(positions, None)
            size = min(4 * size, MAX_BATCH)
        return FoundJobs(self._found.values(), position.as_cursor() if position else None, scanned, self._is_full())

    def _is_full(self) -> bool:
        return len(self._found) >= self._limit or self._bytes >= MAX_BATCH_BYTES

    async def _queues(self, queue: str | Iterable[str] | None, *, is_first: bool) -> list[str]:
        if queue is not None:
            return sorted(set(map(checks.queue_name, _listed("queue", queue))))
        broker = self._app.backend.broker
        if is_first:
            await broker.search_queues()
        return sorted(await broker.queues())

    def _positions(self, queues: list[str], start: _Position | None) -> Iterator[_Position]:
        is_one_pass = Feature.LISTING not in self._app.backend.features and self._states == set(State)
        states: list[State | None] = [None] if is_one_pass else [each for each in _ORDER if each in self._states]
        if start and start.state not in states:
            raise InvalidOption("That cursor is from a search of other states. Repeat the search that gave it.")
        for state in states[states.index(start.state) if start else 0 :]:
            for queue in queues:
                if not start or state is not start.state or queue > start.queue:
                    yield _Position(state, queue)
                elif queue == start.queue:
                    yield start

    async def _take(self, queue: str, briefs: list[Brief]) -> int:
        """Puts the matches on the page if all of them fit. Returns how many of the first jobs there is room for."""
        if not briefs:
            return 0
        indexes = await _off_the_loop(self._candidates, briefs)
        matches: dict[tuple[str, str], JobInfo] = {}
        room, size, count = self._limit - len(self._found), self._bytes, 8
        while some := indexes[:count]:
            del indexes[:count]
            records = await self._jobs.get(queue, [briefs[at].id for at in some])
            for at, record, job in zip(some, records, await _off_the_loop(self._matching, records), strict=True):
                if job is None:
                    continue
                if len(matches) == room or size >= MAX_BATCH_BYTES:
                    return at
                matches[queue, job.id], size = job, size + _size_of(record)
            count = min(next_count(count, max(map(_size_of, records))), max(room + 1 - len(matches), 50))
        self._found.update(matches)
        self._bytes = size
        return len(briefs)

    def _candidates(self, briefs: list[Brief]) -> list[int]:
        if self._is_secret and self._criteria.reads_contents:
            blank_secrets(briefs, self._is_secret)
        return [at for at, job in enumerate(briefs) if self._criteria.may_match(job)]

    def _matching(self, records: list[Record | None]) -> list[JobInfo | None]:
        return [self._if_matching(record) if record else None for record in records]

    def _if_matching(self, record: Record) -> JobInfo | None:
        job = job_info(self._app, record)
        if job.state not in self._states or not self._criteria.matches_job(job):
            return None
        if self._redact and self._criteria.reads_contents and not self._criteria.matches_job(self._redact(job)):
            return None
        return job


async def _workflow_id(app: Runtime, workflow: str | None) -> str | None:
    """The id that a workflow's jobs carry, also if it was started under an id of the user's."""
    if workflow is None:
        return None
    from bullwork.workflow import names, store

    given = checks.name("A workflow id", workflow)
    return given if given.startswith(store.PREFIXES) else await names.find(app, given) or store.PREFIX


def _listed(option: str, given: str | Iterable[str]) -> Iterable[str]:
    return given.split(",") if isinstance(given, str) else checks.several(option, given)


def _size_of(record: Record | None) -> int:
    return len(record.message.data) + len(record.value or b"") if record else 0


async def _off_the_loop(work: Callable[..., T], *arguments: object) -> T:
    """Matching large jobs would hold up the caller's loop, which may be a web app's."""
    return work(*arguments) if is_blocking() else await asyncio.to_thread(work, *arguments)
