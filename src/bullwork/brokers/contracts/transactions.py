"""Enqueuing inside a transaction of the user's, on the database that holds the queue.

Nothing here commits, rolls back or repeats the user's work, and the driver's own errors pass through unchanged, so that
the caller's retry logic still recognises them. With no transaction open, a call does what an INSERT would do there.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from bullwork.model.effects import Write
from bullwork.model.message import Message

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")


class UserConnection:
    """A connection or session of any library. It has the method that its `database` calls for."""

    #: "postgresql", "sqlite", or the library's name for another kind.
    database: str
    #: Usually the same for connections to one PostgreSQL database. It may serve as a cache key, but is no proof.
    address: Hashable = None

    async def query(self, sql: str, argument: str) -> Any:
        """On PostgreSQL: the first value that `sql` selects, or None. It has one `$1`, and no `%` or `:`."""
        raise NotImplementedError

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """On SQLite. `work` gets a stand-in with only `execute`, `executemany` and `in_transaction`."""
        raise NotImplementedError


class Transaction(ABC):
    """The broker, reached through a user's connection. Each call stores all that it is given or nothing."""

    @abstractmethod
    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        """As `Broker.enqueue`."""

    @abstractmethod
    async def take_numbers(self, queue: str, count: int) -> int:
        """As `Broker.take_numbers`. A rollback need not give them back."""

    @abstractmethod
    async def write(self, writes: Sequence[Write], jobs: Sequence[Message] = ()) -> bool:
        """Stores ledger entries, and jobs of any queues that have no dedupe key. False if an `expect` failed.

        The writes delete nothing. A write with `keep_existing` adds a key that only this caller uses to a group that
        others write too, and it must not make them wait for the transaction.
        """
