"""Finding a job by its id, which needs a store."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import msgspec

from bullwork.brokers.contracts.batches import Page
from bullwork.brokers.contracts.histories import Append
from bullwork.model.message import Message, Record, State

#: A job keeps its newest log lines.
MAX_LOG_LINES = 1000


class Report(msgspec.Struct):
    """The progress and log lines of a running handler since its last report."""

    message: Message
    progress: bytes | None
    lines: list[str]


class Brief(msgspec.Struct, gc=False):
    """As much of a job as a search needs to rule it out."""

    id: str
    task: str
    data: bytes
    #: Holds the type and the message of its final or latest error, each as plain text. It may hold more.
    error: str = ""


class Result(msgspec.Struct, gc=False):
    """All that a reader of results needs of a job that has succeeded, or has yet to finish."""

    task: str
    #: None while the job is unfinished.
    value: bytes | None


class Watch(asyncio.Event):
    """Set whenever the watched job may have finished."""

    #: The outcome as it was announced, for a job that is deleted as it finishes.
    announced: Record | None = None
    #: Lets one waiter follow many watches.
    on_set: Callable[[], object] | None = None

    def set(self) -> None:
        super().set()
        if self.on_set is not None:
            self.on_set()


class Jobs(ABC):
    """Each job's state and result, by id."""

    #: How many calls of `append` or `histories` are worth having in flight at once.
    depth = 1

    @abstractmethod
    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]: ...

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        """A cheaper `get`, for at most `MAX_BATCH` ids. It may leave any job out, and must leave out those that failed,
        were revoked, or will be deleted as they finish."""
        return {}

    async def results_at_once(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        """`results` for a sync caller who has a timeout, and whose read nothing could cut short. It returns nothing
        rather than wait more than a moment for the store."""
        return {}

    @property
    def keeps_announcements(self) -> bool:
        """Whether a `get` of one job that has been deleted may still find its outcome, and set `Watch.announced`."""
        return False

    @abstractmethod
    def watch(self, queue: str, id: str) -> AbstractContextManager[Watch]:
        """Needs a loop. Enter it before reading the job, and no finish is missed."""

    @abstractmethod
    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        """Waiting jobs in the order they will run; others newest first. Does a bounded amount of work.

        If `tasks` has any names, only jobs that are stored under one of them are listed.
        """

    @abstractmethod
    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        """At most `limit` jobs, and no further one once it has `MAX_BATCH_BYTES`. A walk gives each job that keeps
        its state and its time exactly once, whatever becomes of the others.

        Without `Feature.LISTING` they come in no order, and a state of None stands for all states.
        """

    async def revoke(self, queue: str, id: str, only_in: State | None = None) -> State | None:
        """Ends a waiting job as revoked, or marks a started one. Returns the state it had.

        If that is not the state `only_in`, it changes nothing.
        """
        return (await self.revoke_many(queue, (id,), only_in))[0]

    @abstractmethod
    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        """`revoke` for each id. A store that pays for each commit does them in one."""

    @abstractmethod
    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        """Moves those that are `scheduled` or `retry` to the front of the queue, the first id foremost."""

    @abstractmethod
    async def report(self, reports: Sequence[Report]) -> None:
        """Stores progress and log lines of deliveries that still own their job."""

    @abstractmethod
    async def longest_running(self, queue: str, limit: int) -> list[str]:
        """The ids of the started jobs that were claimed first, in that order."""

    @abstractmethod
    async def is_held(self, queue: str, id: str) -> bool:
        """Whether the job waits in a line."""

    @abstractmethod
    async def logs(self, queue: str, id: str) -> list[str]: ...

    @abstractmethod
    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        """Adds entries to histories, in order. For each: the length of its history afterwards, or a `Refusal`."""

    @abstractmethod
    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        """For each id and count, the values of its history after that many. It stops once it has `MAX_BATCH_BYTES`."""

    @abstractmethod
    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        """Finished jobs with a follow-up that nobody has cleared for `older_than` seconds.

        A job joins this list in the same step as its final state, and does not expire while on it.
        """

    @abstractmethod
    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        """Takes each id off the list, unless its job has since ended in another state."""

    @abstractmethod
    async def sweep(self, queue: str, ttl: float) -> bool:
        """Deletes one slice of the finished jobs whose time is up, other than dead letters. True if there may be more.

        A job is kept for the `result_ttl` of the process that ended it. `ttl` is for jobs that have none recorded.
        """
