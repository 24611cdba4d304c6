"""The ledger on Redis: a hash for each group. In a cluster they share a slot, so a batch is one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from bullwork.brokers.contracts import Ledger, Page, Reading, Write
from bullwork.brokers.redis.calls import slices
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.layout import milliseconds
from bullwork.brokers.redis.scripts import binary, text


class RedisLedger(Ledger):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        reads = [(self._key(group), list(keys)) for group, keys in requests]
        groups = list({key for key, _ in reads})
        while True:
            time, values, _, left_out = await self._client.run("ledger", self._client.shared, reads, (), keys=groups)
            if not left_out or await self._read_large_values(reads, values):
                return Reading(int(time[0]) + int(time[1]) / 1e6, values)

    async def _read_large_values(self, reads: list[tuple[str, list[str]]], values: list[list[Any]]) -> bool:
        """Fills in the values of which the script gave only the length. False if one has since been deleted, since
        the others may then be out of date."""
        for (key, fields), found in zip(reads, values, strict=True):
            large = [index for index, value in enumerate(found) if isinstance(value, int)]
            for some in slices(large, found.__getitem__):
                stored = await self._client.call(key, ("HMGET", key, *(fields[index] for index in some)))
                if None in stored:
                    return False
                for index, value in zip(some, stored, strict=True):
                    found[index] = value
        return True

    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        packed = [self._packed(write) for write in writes]
        groups = list({write["key"] for write in packed})
        _, _, sizes, _ = await self._client.run("ledger", self._client.shared, (), packed, keys=groups)
        return [None if size < 0 else size for size in sizes]

    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        key = self._key(group)
        following, pairs = await self._client.run(
            "ledger_scan", self._client.shared, key, cursor or "0", limit, keys=(key,)
        )
        entries = list(zip(map(text, pairs[::2]), pairs[1::2], strict=True))
        return Page(entries, None if following == b"0" else following.decode())

    async def drop(self, group: str) -> None:
        await self._client.call(self._key(group), ("UNLINK", self._key(group)))

    def _key(self, group: str) -> str:
        return f"{self._client.shared}{group}:ledger"

    def _packed(self, write: Write) -> dict[str, Any]:
        changes = write.changes.items()
        return {
            "key": self._key(write.group),
            "expect": [
                part for key, value in write.expect.items() for part in (key, value is not None and binary(value))
            ],
            "puts": [part for key, value in changes if value is not None for part in (key, binary(value))],
            "deletes": [key for key, value in changes if value is None],
            "keep_existing": write.keep_existing,
            "ttl": write.ttl is not None and (-1 if write.ttl == math.inf else milliseconds(write.ttl)),
        }
