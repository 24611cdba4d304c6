"""The ledger on Redis: a hash for each group. In a cluster they share a slot, so a batch is one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from bullwork.brokers.contracts import Ledger, Page, Reading, Write
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.layout import milliseconds
from bullwork.brokers.redis.scripts import binary, text


class RedisLedger(Ledger):
    def __init__(self, client: Client) -> None:
        self._client = client

    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        reads = [(self._key(group), list(keys)) for group, keys in requests]
        (seconds, microseconds), values, _ = await self._client.run("ledger", self._client.shared, reads, ())
        return Reading(int(seconds) + int(microseconds) / 1e6, values)

    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        packed = [self._packed(write) for write in writes]
        _, _, sizes = await self._client.run("ledger", self._client.shared, (), packed)
        return [None if size < 0 else size for size in sizes]

    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        key = self._key(group)
        following, pairs = await self._client.call(key, ("HSCAN", key, cursor or 0, "COUNT", limit))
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
