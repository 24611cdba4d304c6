"""Enqueuing, claiming and settling jobs, which every set-up must be able to do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import msgspec

from bullwork.brokers.contracts.batches import Page
from bullwork.brokers.contracts.clock import StoreClock
from bullwork.brokers.contracts.endings import Endings
from bullwork.brokers.contracts.lines import Wake
from bullwork.brokers.contracts.transactions import Transaction, UserConnection
from bullwork.errors import BrokerRefused, Unsupported
from bullwork.model.effects import Write
from bullwork.model.message import Message, Options, Record, State
from bullwork.model.transitions import Finish, Outcome


class QueueStatus(msgspec.Struct):
    """How many jobs a queue holds, and whether it is paused."""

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
    #: The claim stopped early to bound its work. So more jobs may be ready, although it has fewer than were wanted.
    more: bool = False
    #: Outcomes that would have made their job wait again, and were not stored because the job has been revoked. The
    #: delivery still owns the job, and must settle it again.
    revoked: Sequence[Outcome] = ()
    #: Endings that were stored without their effects, which the worker must now carry out.
    owed: Sequence[Finish] = ()
    #: After a claim: for each queue and group that has lines, the rule that its jobs were held by.
    rules: Mapping[tuple[str, str], str] = {}


class Renewal(msgspec.Struct):
    lost: list[Message] = []
    revoked: list[Message] = []


class Subscriber(msgspec.Struct, frozen=True):
    """Describes the worker that a consumer serves."""

    queues: tuple[str, ...]
    #: Unique to one run of one worker, without a colon. Every token it is given starts `<holder>:`.
    holder: str
    lease: float
    concurrency: int = 1
    #: Settings that only the broker acts on, such as Bull's queue limiter.
    native: Mapping[str, object] | None = None
    #: The worker stops when a claim finds nothing. A claim must then never miss a ready job, whatever that costs.
    burst: bool = False
    #: For a transport: a separate store decides who owns a job, so a job outlives the connection that brought it.
    has_store: bool = False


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

        A claim takes no further job once it holds `MAX_BATCH_BYTES`.

        An outcome counts only while its token owns the job. A token owns it until the job is settled or
        recovered, even past the lease. Repeating an outcome that was stored changes and refuses nothing.
        """

    @abstractmethod
    async def wait(self, timeout: float) -> None:
        """Returns when a job may have become claimable, or after `timeout`. Safe to cancel. It may
        overlap an exchange."""

    def claim_early(self, want: int, on_answer: Callable[[], None]) -> bool:
        """Has the store make the next claim as soon as a job is ready, which saves a round trip. False if it will not.

        It is for a worker that holds no jobs, and that also calls `wait`. The next `exchange` returns the claim's jobs,
        even with a `want` of 0. If the store has not made the claim by then, that exchange takes its place.
        `on_answer` is called when there is a reason to make that exchange.
        """
        return False

    @abstractmethod
    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        """Extends the leases, and says which are lost and which have a stored revoke."""

    @abstractmethod
    async def recover(self, grace: float) -> int:
        """Returns jobs whose leases have expired to the front of their queues, and counts a redelivery for each.

        It takes a job only if an earlier call saw its lease expired at least `grace` seconds ago. That spares owners
        who could not renew during an outage. Returns how many expired leases are still within their grace.
        """

    @abstractmethod
    async def close(self) -> None: ...


class Broker(ABC):
    """Holds the jobs that have yet to finish, and the dead letters."""

    #: How long a job is kept if this process ends it. The store records that with the ending, for any later sweep.
    result_ttl: float | None = None
    #: The clock that all the times in a message go by.
    clock = StoreClock()

    def check(self, options: Options) -> None:  # noqa: B027
        """Raises if the broker cannot honour these options. Does no I/O."""

    async def warnings(self) -> list[str]:
        """What the operator should know about how this server keeps data, also where it is only the separate store."""
        return []

    @abstractmethod
    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        """Stores jobs of one queue, in order. An id that the queue already has changes nothing.

        A job whose dedupe key is taken is not stored; the result maps its id to that of the key's job.

        A job with `debounce` is merged into the key's job instead, if the two have one `debounce.likeness` and that
        job has not run: it was never claimed, or is held with no counters and no history. The key's job then takes
        the call's data and options, and is delayed until the time that `debounce.postponed` gives. One that is ready or
        held stays where it is if that time has passed, or if it has a turn. Without such a job, the new one is stored,
        and takes the key over.
        """

    async def enqueue_with(self, writes: Sequence[Write], jobs: Sequence[Message]) -> bool:
        """Stores ledger entries and jobs in one step, on the terms of `Transaction.write`. It needs `Feature.EFFECTS`.

        Returns False if one step cannot reach everything, or if an `expect` failed. After a lost reply, that failure
        may be due to this call's own first attempt.
        """
        return False

    @abstractmethod
    async def take_numbers(self, queue: str, count: int) -> int:
        """Raises the queue's counter by `count`, and returns its new value."""

    async def join(self, connection: UserConnection) -> Transaction | None:
        """Returns an object that enqueues in the connection's transaction. That never stores a job in a database other
        than this broker's. A stand-in for tests returns None, and the caller then uses the ordinary `enqueue`."""
        raise Unsupported("This broker cannot enqueue through connection=.")

    @abstractmethod
    def consumer(self, subscriber: Subscriber) -> Consumer: ...

    @abstractmethod
    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        """Renews every lease of a holder on its behalf, as a supervisor does for its workers. A lease of 0 recovers the
        holder's jobs at once, and that counts no redelivery if the holder's end was `planned`."""

    async def wake(self, wakes: Sequence[Wake]) -> None:
        """Sets lines' credits and deadlines, as lines.py describes, and tells the consumers if a line becomes due."""
        raise Unsupported("Holding jobs needs a store.")

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        """Brings the deadline of each of the group's lines forward to now, in slices, and then records the rule."""
        raise Unsupported("Holding jobs needs a store.")

    async def stand_by(self) -> Mapping[str, str]:
        """Prepares this process to reset leases for workers that it will start. They need the result in their
        environment. It lasts until `close`."""
        return {}

    @abstractmethod
    async def queues(self, *, discover: bool = False) -> list[str]:
        """The queues that are known. `discover` first searches a bounded part of the store for those of other
        clients, and they are known from then on."""

    async def search_queues(self) -> None:  # noqa: B027
        """Makes all the queues of other clients known, however long the search of the whole store takes."""

    async def queues_holding(self, queues: Sequence[str], ids: Sequence[str]) -> list[str]:
        """Those of the queues that may have a job with one of the ids. It spares asking each queue in turn."""
        return list(queues)

    @abstractmethod
    async def status(self, queue: str) -> QueueStatus: ...

    async def statuses(self, queues: Sequence[str]) -> list[QueueStatus]:
        """`status` of each queue. A store that pays for each round trip reads many in one."""
        return [await self.status(queue) for queue in queues]

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool) -> None: ...

    @abstractmethod
    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        """Deletes the waiting jobs, in slices. One that has a follow-up, or waits for a child, is revoked instead
        and joins the follow-up list.

        Jobs that were enqueued after `enqueued_by` stay, in their order. That needs a store.
        """

    @abstractmethod
    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        """The dead letters that came from this queue."""

    @abstractmethod
    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        """Makes those that are dead letters pending again, with counters and attempts reset.

        A durable job that has ever waited gets an empty `wait` in place of None, so that it still does not expire.

        `seen` gives the time at which the caller saw each job end. A job that ended at another time is left alone, and
        that check is part of the same step.
        """

    @abstractmethod
    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        """Deletes those that are dead letters. `seen` is as for `replay`."""

    @abstractmethod
    async def close(self) -> None:
        """Drops connections. A later call opens them again."""


class TooLarge(BrokerRefused):
    """One of the messages is too large for a transport's server. Those before it may have been stored."""


class Transport(Broker):
    """A broker that only carries messages, and cannot find one by its id. So `enqueue` does not notice a repeated id,
    and a lease lasts as long as the consumer's connection. A separate store makes up for both."""

    @abstractmethod
    async def prepare(self, queue: str) -> None:
        """Raises if it is already known that the queue would not take a message now."""

    @abstractmethod
    async def check_size(self, message: Message) -> None:
        """Raises `TooLarge` if `send` would. The message reaches no queue."""

    @abstractmethod
    async def send(self, messages: Sequence[Message], *, front: bool) -> None:
        """As `enqueue`. With `front`, those that are due go ahead of all that were sent without it."""

    @abstractmethod
    async def has_ready(self, queue: str) -> bool:
        """Whether any message is due and undelivered. It must answer even if the delayed ones cannot be reached."""

    @abstractmethod
    async def is_paused(self, queue: str) -> bool: ...
