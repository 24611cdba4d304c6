"""What bullwork asks of storage. Brokers store; every decision is the caller's. Not a stable API.

Each coroutine here may be called from any thread or event loop, and under `bridge.run_blocking`, unless it
says that it needs a loop. Each ends in bounded time, raising `BrokerUnavailable` if it must. Each is safe
to repeat after a lost reply.
"""

from __future__ import annotations

import asyncio
import enum
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from bullwork.errors import BrokerRefused, Unsupported
from bullwork.message import Message, Options, Outcome, Record, State

T = TypeVar("T")

#: Callers pass at most this many jobs to one `enqueue` or `exchange`.
MAX_BATCH = 1000
#: A job keeps its newest log lines.
MAX_LOG_LINES = 1000


class Feature(enum.Enum):
    """Something that not every set-up can do. The value says what, and how to get it."""

    LIFO = "LIFO order", "Use Redis or SQLite as the broker."
    PRIORITY = "Job priority", "Use an urgent queue ahead of the others, or Redis or SQLite as the broker."
    LISTING = "Listing jobs", "Use Redis or SQLite as the broker."
    NUMBERED = "A numbered id", "Give App a store with results='redis://...' or 'sqlite:///...'."
    RESULTS = "Reading a result", "Give App a store with results='redis://...' or 'sqlite:///...'."
    STORE = "This", "Give App a store with results='redis://...' or 'sqlite:///...'."
    TIMED_LEASES = "A lease that lapses while its worker stays connected", "Use Redis or SQLite as the broker."
    BULL = "An option of Bull's", "Use Redis as the broker."


class Page(msgspec.Struct, Generic[T]):
    items: list[T]
    #: Pass it back for the next page; None after the last. A page that is not the last may be empty.
    cursor: str | None = None


class QueueStatus(msgspec.Struct):
    name: str
    #: Jobs by state. A state that the broker cannot count is left out.
    counts: dict[State, int]
    dead_letters: int = 0
    paused: bool = False
    #: Since when the longest-waiting ready job has been ready, in seconds since the epoch.
    waiting_since: float | None = None


class Exchange(msgspec.Struct):
    deliveries: list[Message]
    #: Outcomes that were not stored because their delivery no longer owns the job.
    refused: Sequence[Outcome] = ()


class Renewal(msgspec.Struct):
    lost: list[Message] = []
    revoked: list[Message] = []


class Report(msgspec.Struct):
    """What a running handler has said since its last report."""

    message: Message
    progress: bytes | None
    lines: list[str]


class Subscriber(msgspec.Struct, frozen=True):
    """Who consumes what."""

    queues: tuple[str, ...]
    #: Unique to one run of one worker, without a colon. Every token it is given starts `<holder>:`.
    holder: str
    lease: float
    concurrency: int = 1
    #: Settings that only the broker acts on, such as Bull's queue limiter.
    native: Mapping[str, object] | None = None


class Consumer(ABC):
    """One worker's side of the broker. `exchange`, `wait` and `close` run on the worker's loop, and
    `renew` and `recover` on the background loop."""

    #: How many exchanges are worth having in flight at once.
    depth = 1

    @abstractmethod
    async def open(self) -> list[str]:
        """Checks that the queues can be used. Returns warnings for the operator."""

    @abstractmethod
    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        """Stores the outcomes, then leases up to `want` due jobs, from earlier queues first. Never waits.

        An outcome counts only while its token owns the job. A token owns it until the job is settled or
        recovered, even past the lease. Repeating an outcome that was stored changes and refuses nothing.
        """

    @abstractmethod
    async def wait(self, timeout: float) -> None:
        """Returns when a job may have become claimable, or after `timeout`. Safe to cancel. It may
        overlap an exchange."""

    @abstractmethod
    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        """Extends the leases, and says which are lost and which have a stored revoke."""

    @abstractmethod
    async def recover(self, grace: float) -> int:
        """Puts back, at the front and with one more redelivery, jobs whose lease was already seen expired
        `grace` seconds ago. That spares owners who could not renew during an outage. Returns how many
        expired leases it is still watching."""

    @abstractmethod
    async def close(self) -> None: ...


class Broker(ABC):
    """Holds the jobs that have yet to finish, and the dead letters."""

    #: The app's `result_ttl`, for a broker whose producers must expire results because foreign workers do not.
    result_ttl: float | None = None

    def check(self, options: Options) -> None:  # noqa: B027
        """Raises if the broker cannot honour these options. Does no I/O."""

    @abstractmethod
    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        """Stores jobs of one queue, in order. An id that the queue already has changes nothing.

        A job whose dedupe key is taken is not stored; the result maps its id to that of the key's job.
        """

    @abstractmethod
    async def take_numbers(self, queue: str, count: int) -> int:
        """Raises the queue's counter by `count`, and returns its new value."""

    @abstractmethod
    def consumer(self, subscriber: Subscriber) -> Consumer: ...

    @abstractmethod
    async def hold(self, queues: Sequence[str], holder: str, lease: float) -> None:
        """Renews every lease of a holder, on its behalf. A lease of 0 recovers its jobs at once."""

    async def stand_by(self) -> Mapping[str, str]:
        """Prepares this process to `hold` for workers that it will start. They need the result in their
        environment. It lasts until `close`."""
        return {}

    @abstractmethod
    async def queues(self, *, discover: bool = False) -> list[str]:
        """The queues that bullwork has used. `discover` also searches for those of other clients."""

    @abstractmethod
    async def status(self, queue: str) -> QueueStatus: ...

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool) -> None: ...

    @abstractmethod
    async def purge(self, queue: str) -> int:
        """Deletes the waiting jobs, in slices. One with a follow-up is revoked instead."""

    @abstractmethod
    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        """The dead letters whose home is this queue."""

    @abstractmethod
    async def replay(self, queue: str, ids: Sequence[str]) -> int:
        """Makes those that are dead letters pending again, with counters and history reset."""

    @abstractmethod
    async def delete(self, queue: str, ids: Sequence[str]) -> int:
        """Deletes those that are dead letters."""

    @abstractmethod
    async def close(self) -> None:
        """Drops connections. A later call opens them again."""


class TooLarge(BrokerRefused):
    """A courier's server will never take one of the messages. Those before it may have been stored."""


class Courier(Broker):
    """A broker that only carries messages, and cannot find one by its id. So `enqueue` stores an id again,
    and a lease lasts as long as the consumer's connection. A separate store makes up for both."""

    @abstractmethod
    async def prepare(self, queue: str) -> None:
        """Raises if it is already known that the queue would not take a message now."""

    @abstractmethod
    async def send(self, messages: Sequence[Message], *, front: bool) -> None:
        """As `enqueue`. With `front`, those that are due go ahead of all that were sent without it."""

    @abstractmethod
    async def is_paused(self, queue: str) -> bool: ...


class Watch(asyncio.Event):
    """Set whenever the watched job may have finished."""

    #: The outcome as it was announced, for a job that is deleted as it finishes.
    announced: Record | None = None


class Jobs(ABC):
    """Each job's state and result, by id."""

    @abstractmethod
    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]: ...

    @abstractmethod
    def watch(self, queue: str, id: str) -> AbstractContextManager[Watch]:
        """Needs a loop. Enter it before reading the job, and no finish is missed."""

    @abstractmethod
    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, task: str | None = None
    ) -> Page[Record]:
        """Waiting jobs in the order they will run; others newest first. Does a bounded amount of work."""

    @abstractmethod
    async def revoke(self, queue: str, id: str) -> State | None:
        """Ends a waiting job as revoked, or marks a started one. Returns the state it had."""

    async def revoke_many(self, queue: str, ids: Sequence[str]) -> list[State | None]:
        """`revoke` for each id. A store that pays for each commit does them in one."""
        return [await self.revoke(queue, id) for id in ids]

    @abstractmethod
    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        """Moves those that are `scheduled` or `retry` to the front of the queue, the first id foremost."""

    @abstractmethod
    async def report(self, reports: Sequence[Report]) -> None:
        """Stores progress and log lines of deliveries that still own their job."""

    @abstractmethod
    async def logs(self, queue: str, id: str) -> list[str]: ...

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
        """Deletes one slice of the jobs that finished over `ttl` seconds ago, other than dead letters.
        True if there may be more."""


class Write(msgspec.Struct):
    """One atomic change to one group of the ledger."""

    group: str
    #: None deletes the key.
    changes: Mapping[str, bytes | None] = {}
    #: Change nothing unless these keys hold these values. None means absent.
    expect: Mapping[str, bytes | None] = {}
    #: Leave keys that exist as they are.
    keep_existing: bool = False
    #: The whole group expires this many seconds from now. Infinity clears an expiry; None leaves it.
    ttl: float | None = None


class Reading(msgspec.Struct):
    #: The store's clock, which every process agrees on.
    now: float
    values: list[list[bytes | None]]


class Ledger(ABC):
    """Named groups of keys and values, with compare-and-set. Limits, workflows, schedules, statistics and
    separate results are all written once, on top of it. A group without keys does not exist.

    After a lost reply, a write with `expect` may report a conflict with its own first try.
    """

    @abstractmethod
    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        """The values of each (group, keys)."""

    @abstractmethod
    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        """Applies the writes in order, in one step. For each: the group's size after it, or None if `expect`
        failed, which does not stop the others."""

    @abstractmethod
    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        """About `limit` entries, in no order. One may come twice."""

    @abstractmethod
    async def drop(self, group: str) -> None: ...

    async def now(self) -> float:
        return (await self.read(())).now

    async def get(self, group: str, *keys: str) -> list[bytes | None]:
        return (await self.read([(group, keys)])).values[0]

    async def items(self, group: str) -> dict[str, bytes]:
        page = await self.scan(group, None, MAX_BATCH)
        found = dict(page.items)
        while page.cursor is not None:
            page = await self.scan(group, page.cursor, MAX_BATCH)
            found.update(page.items)
        return found


class Inbox:
    """What a subscription has received. A slow reader loses the oldest."""

    def __init__(self) -> None:
        self._payloads: deque[bytes] = deque(maxlen=10_000)
        self._arrived = asyncio.Event()

    def put(self, payload: bytes) -> None:
        self._payloads.append(payload)
        self._arrived.set()

    async def get(self) -> bytes:
        while not self._payloads:
            self._arrived.clear()
            await self._arrived.wait()
        return self._payloads.popleft()


class Bus(ABC):
    """Lossy broadcast, for events and control. Nothing correct may depend on it."""

    @abstractmethod
    async def publish(self, channel: str, payload: bytes) -> None: ...

    @abstractmethod
    async def has_listeners(self, channel: str) -> bool:
        """May say True when unsure."""

    @abstractmethod
    def subscribe(self, channel: str) -> AbstractAsyncContextManager[Inbox]:
        """Needs a loop. Listening once entered, and reconnects by itself from then on."""


@dataclass(frozen=True)
class Backend:
    """One set-up: a broker and whatever store goes with it."""

    #: Where it is, fit for a log: no password.
    label: str
    broker: Broker
    bus: Bus
    features: frozenset[Feature]
    #: Both are there exactly when the features include STORE.
    jobs: Jobs | None = None
    ledger: Ledger | None = None
    #: Other applications may be using the same server.
    shared: bool = False

    def require(self, feature: Feature, what: str | None = None) -> None:
        if feature not in self.features:
            subject, fix = feature.value
            raise Unsupported(f"{what or subject} is not possible with this set-up ({self.label}). {fix}")

    def need_jobs(self, what: str) -> Jobs:
        self.require(Feature.STORE, what)
        assert self.jobs is not None
        return self.jobs

    def need_ledger(self, what: str) -> Ledger:
        self.require(Feature.STORE, what)
        assert self.ledger is not None
        return self.ledger
