"""Compare-and-set on one group of the ledger."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from bullwork.brokers.contracts import EVEN_IF_FULL, Ledger, Write

encode = msgspec.json.Encoder().encode


class Transaction:
    """Reads keys of a group, and then stores all of `changes`, unless a key that they depend on has changed."""

    def __init__(self, ledger: Ledger, group: str) -> None:
        self._ledger = ledger
        self._group = group
        #: The store's clock at the latest read.
        self.now = 0.0
        self.read: dict[str, bytes | None] = {}
        self.changes: dict[str, bytes | None] = {}
        #: Writes to other groups. They are made in the same step, even if `changes` are refused.
        self.indexes: list[Write] = []
        #: Whether a full store may refuse the write, which it may only do to new jobs.
        self.needs_room = False
        self._expect: dict[str, bytes | None] = {}

    async def fetch(self, keys: Iterable[str]) -> None:
        """Adds to `read`. No key is read twice."""
        if wanted := [key for key in keys if key not in self.read]:
            reading = await self._ledger.read([(self._group, wanted)])
            self.read.update(zip(wanted, reading.values[0], strict=True))
            self.now = reading.now

    def value(self, key: str) -> bytes | None:
        """Returns the key's value, and makes the write depend on no other writer having changed it."""
        self._expect[key] = self.read[key]
        return self.changes.get(key, self.read[key])

    async def write(self) -> bool:
        if not (self.changes or self.indexes):
            return True
        writes = [*self.indexes, Write(self._group, self.changes, self._expect)]
        return (await self._ledger.write(writes if self.needs_room else [EVEN_IF_FULL, *writes]))[-1] is not None
