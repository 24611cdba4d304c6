"""Shared state with compare-and-set, which needs a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import msgspec

from bullwork.brokers.contracts.batches import MAX_BATCH, Page, next_count
from bullwork.model.effects import Write

#: Put this first among writes that must work even in a full store, because workers need them to make room. It deletes
#: a key that does not exist, and Redis at its maxmemory lets a script go on if its first write is a deletion.
EVEN_IF_FULL = Write("room-1", {"-": None})
#: Ends the name of a group that is scanned in order. Such a group takes no `ttl`, and is not written by `Effects`.
ORDERED = ":ordered"


class Reading(msgspec.Struct):
    #: The store's clock, which every process agrees on.
    now: float
    values: list[list[bytes | None]]


class Ledger(ABC):
    """Named groups of keys and values, with compare-and-set. Limits, workflows, schedules, statistics and
    separate results are all written once, on top of it. A group without keys does not exist.

    After a lost reply, a write with `expect` may fail because its own first attempt was stored.
    """

    #: If true, groups whose names start with the same `{tag}` form a partition, which may be on a server of its own.
    #: `write` still keeps its order, but only consecutive writes to one partition, or to untagged groups, are one step.
    is_partitioned = False

    @abstractmethod
    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        """The values of each (group, keys)."""

    @abstractmethod
    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        """Applies the writes in order, in one step. For each: the group's size after it, or None if `expect`
        failed, which does not stop the others."""

    @abstractmethod
    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        """About `limit` entries, in no order. One may come twice.

        An `ORDERED` group gives at most `limit`, in the order of their keys' code points. Its cursor is the key to
        start at, which need not exist.
        """

    @abstractmethod
    async def drop(self, group: str) -> None: ...

    async def now(self) -> float:
        return (await self.read(())).now

    async def get(self, group: str, *keys: str) -> list[bytes | None]:
        return (await self.read([(group, keys)])).values[0]

    async def size(self, group: str) -> int:
        """How many keys the group has. A store whose writes take a lock must answer without it."""
        return (await self.write([Write(group)]))[0] or 0

    async def items(self, group: str) -> dict[str, bytes]:
        return {key: value async for page in self.pages(group, MAX_BATCH) for key, value in page}

    def pages(self, group: str, limit: int | None = None) -> Pages:
        """Without a `limit`, each page is sized by the values of the one before."""
        return Pages(self, group, limit)


class Pages:
    """One walk through a group, by `scan`. Unlike a generator, it needs no closing if it is left early."""

    def __init__(self, ledger: Ledger, group: str, limit: int | None) -> None:
        self._ledger, self._group, self._limit = ledger, group, limit
        self._cursor: str | None = None
        self._count = 4
        self.is_over = False

    def __aiter__(self) -> Pages:
        return self

    async def __anext__(self) -> list[tuple[str, bytes]]:
        if self.is_over:
            raise StopAsyncIteration
        page = await self._ledger.scan(self._group, self._cursor, self._limit or self._count)
        self._cursor, self.is_over = page.cursor, page.cursor is None
        self._count = next_count(self._count, max([len(value) for _, value in page.items], default=0))
        return page.items
