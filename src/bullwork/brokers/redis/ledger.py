"""The ledger on Redis: a hash for each group, and for an ordered one also a sorted set of its fields.

In a cluster, a group whose name starts with a hash tag is in that tag's slot, and all the others share one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from bullwork.brokers.contracts import ORDERED, Ledger, Page, Reading, Write
from bullwork.brokers.redis.bull.layout import milliseconds
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import binary, text
from bullwork.brokers.slicing import grouped, slices, slices_by_size

# Lua cannot pass more than about 8,000 arguments to a command.
_MOST_ARGUMENTS = 2000
# The index in Lua's KEYS of the first group. The key before it only routes the call.
_FIRST_KEY = 2


class RedisLedger(Ledger):
    def __init__(self, client: Client) -> None:
        self._client = client
        self.is_partitioned = client.address.mode == "cluster"

    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        routes = [self._route(group) for group, _ in requests]
        by_route = grouped(zip(routes, requests, strict=True)) or {self._client.shared: []}
        readings = {route: await self._read(route, reads) for route, reads in by_route.items()}
        values = {route: iter(reading.values) for route, reading in readings.items()}
        return Reading(max(each.now for each in readings.values()), [next(values[route]) for route in routes])

    async def _read(self, route: str, requests: list[tuple[str, Sequence[str]]]) -> Reading:
        keys = [group_key(self._client, group) for group, _ in requests]
        reads: list[object] = []
        for index, (_, fields) in enumerate(requests, _FIRST_KEY):
            for field in fields:
                reads += index, field
        while True:
            time, found, _, left_out = await self._client.run("ledger", route, reads, (), keys=keys)
            rest = iter(found)
            values = [list(itertools.islice(rest, len(fields))) for _, fields in requests]
            if not left_out or await self._read_large_values(keys, requests, values):
                return Reading(int(time[0]) + int(time[1]) / 1e6, values)

    async def _read_large_values(
        self, keys: list[str], requests: list[tuple[str, Sequence[str]]], values: list[list[Any]]
    ) -> bool:
        """Fills in the values of which the script gave only the length. False if one has since been deleted, since
        the others may then be out of date."""
        for key, (_, fields), found in zip(keys, requests, values, strict=True):
            large = [index for index, value in enumerate(found) if isinstance(value, int)]
            for some in slices_by_size(large, found.__getitem__):
                stored = await self._client.call(key, ("HMGET", key, *(fields[index] for index in some)))
                if None in stored:
                    return False
                for index, value in zip(some, stored, strict=True):
                    found[index] = value
        return True

    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        sizes: list[int] = []
        for route, neighbours in itertools.groupby(writes, lambda write: self._route(write.group)):
            packed = [pack_writes(self._client, [each], []) for each in neighbours]
            keys = [key for group in {each[0] for each in packed} for key in _keys_of(group)]
            sizes += (await self._client.run("ledger", route, (), packed, keys=keys))[2]
        return [None if size < 0 else size for size in sizes]

    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        key, route = group_key(self._client, group), self._route(group)
        if group.endswith(ORDERED):
            keys = _keys_of(key)
            following, pairs = await self._client.run("ledger_range", route, *keys, cursor or "", limit, keys=keys)
        else:
            following, pairs = await self._client.run("ledger_scan", route, key, cursor or "0", limit, keys=(key,))
            following = None if following == b"0" else following
        entries = list(zip(map(text, pairs[::2]), pairs[1::2], strict=True))
        return Page(entries, text(following) if following else None)

    async def drop(self, group: str) -> None:
        key = group_key(self._client, group)
        await self._client.call(key, ("UNLINK", *_keys_of(key)))

    def _route(self, group: str) -> str:
        """The start of a key in the group's slot. Groups with the same route can be reached in one call."""
        client = self._client
        if self.is_partitioned and (tag := _own_tag(group)):
            return f"{client.namespace}:@bullwork:{tag}"
        return client.shared


def _own_tag(group: str) -> str:
    return group[: group.find("}") + 1] if group.startswith("{") and not group.startswith("{}") else ""


def group_key(client: Client, group: str) -> str:
    if "{" in group and _own_tag(group):
        return f"{client.namespace}:@bullwork:{group}:ledger"
    return f"{client.shared}{group}:ledger"


def _keys_of(key: str) -> tuple[str, ...]:
    """A group's hash, and then its sorted set if it has one."""
    return (key, f"{key}:order") if key.endswith(f"{ORDERED}:ledger") else (key,)


def pack_writes(client: Client, writes: Sequence[Write], packed: list[Any]) -> list[Any]:
    """Appends to `packed` the values that the writes expect and the commands that apply them, for writes.lua."""
    commands: list[object] = []
    for write in writes:
        group = len(packed) + 1
        packed += group_key(client, write.group), len(write.expect)
        for key, value in write.expect.items():
            packed += key, value is not None and binary(value)
        if len(changes := write.changes) == 1:
            # The usual case, and a third of the cost of the general one.
            [(key, value)] = changes.items()
            put = "HSETNX" if write.keep_existing else "HSET"
            commands += (3, "HDEL", group, key) if value is None else (4, put, group, key, binary(value))
        elif changes:
            commands += _changing(group, write)
        if write.group.endswith(ORDERED):
            commands += _ordering(len(packed) + 1, write)
            packed += _keys_of(packed[group - 1])[1], 0
        if write.ttl == math.inf:
            commands += 2, "PERSIST", group
        elif write.ttl is not None:
            # As text, since Redis is slow to print a number from Lua.
            commands += 3, "PEXPIRE", group, str(milliseconds(write.ttl))
    packed += False, *commands, False
    return packed


def _changing(group: int, write: Write) -> Iterator[object]:
    """Deletes go first: at maxmemory Redis then lets the script run on."""
    deletes = [key for key, value in write.changes.items() if value is None]
    puts = [each for key, value in write.changes.items() if value is not None for each in (key, binary(value))]
    put, most = ("HSETNX", 2) if write.keep_existing else ("HSET", _MOST_ARGUMENTS)
    for name, parts in (("HDEL", slices(deletes, _MOST_ARGUMENTS)), (put, slices(puts, most))):
        for some in parts:
            yield from (len(some) + 2, name, group, *some)


def _ordering(index: int, write: Write) -> Iterator[object]:
    deletes = [key for key, value in write.changes.items() if value is None]
    puts = [each for key, value in write.changes.items() if value is not None for each in ("0", key)]
    for name, arguments in (("ZREM", deletes), ("ZADD", puts)):
        for some in slices(arguments, _MOST_ARGUMENTS):
            yield from (len(some) + 2, name, index, *some)
