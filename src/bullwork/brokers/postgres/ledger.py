"""The ledger on PostgreSQL."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import msgspec

from bullwork.brokers.contracts import Ledger, Page, Reading, Write
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.statements import unescaped


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    """A write, as functions/ledger.sql takes it."""

    group: str
    puts: dict[str, bytes] | None = None
    deletes: list[str] | None = None
    expect: Mapping[str, bytes | None] | None = None
    keep_existing: bool = False
    ttl: float | str | None = None


def change_of(prefix: str, write: Write) -> Change:
    return Change(
        prefix + write.group,
        {key: value for key, value in write.changes.items() if value is not None} or None,
        [key for key, value in write.changes.items() if value is None] or None,
        dict(write.expect) or None,
        write.keep_existing,
        "Infinity" if write.ttl == math.inf else write.ttl,
    )


class PostgresLedger(Ledger):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._prefix = client.prefix

    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        wanted = [(self._prefix + group, list(keys)) for group, keys in requests]
        [(now, found)] = await self._client.call("read_ledger", wanted)
        values = iter(found)
        return Reading(now, [list(itertools.islice(values, len(keys))) for _, keys in wanted])

    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        # This is not left to sweeps, since a store that only serves another broker is never swept.
        await self._client.delete_expired()
        return list(await self._client.value("write_ledger", [change_of(self._prefix, write) for write in writes]))

    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        rows = await self._client.call("scan_group", self._prefix + group, cursor or "", limit + 1)
        found = [(unescaped(key), value) for key, value in rows]
        return Page(found[:limit], found[limit][0] if len(found) > limit else None)

    async def size(self, group: str) -> int:
        return int(await self._client.value("group_size", self._prefix + group))

    async def drop(self, group: str) -> None:
        await self._client.call("drop_group", self._prefix + group)
