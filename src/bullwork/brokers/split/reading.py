"""Reads values of the ledger: many in calls of a bounded size, and plain ones whatever they hold.

A value's size is not known before it is read, so each call goes by the largest item of the one before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Ledger
from bullwork.support.stored import readable

_FIRST_COUNT = 4
_GROWTH = 8

_read_texts = msgspec.json.Decoder(list[str]).decode


def read_time(stored: bytes | str | None) -> float:
    return readable(float, stored) or 0.0


def read_texts(stored: bytes | None) -> list[str]:
    return readable(_read_texts, stored) or []


async def read_each(
    ledger: Ledger, group: str, names: Sequence[str], keys_of: Callable[[str], Sequence[str]]
) -> list[list[bytes | None]]:
    """For each name, the values of its keys, which are read in one step. All names have equally many keys."""
    found: list[list[bytes | None]] = []
    count = _FIRST_COUNT
    while some := names[len(found) : len(found) + count]:
        values = await ledger.get(group, *[key for name in some for key in keys_of(name)])
        width = len(values) // len(some)
        found += [values[start : start + width] for start in range(0, len(values), width)]
        count = next_count(count, max([len(value or b"") for value in values]))
    return found


class Scan:
    """One walk through a group."""

    def __init__(self, ledger: Ledger, group: str) -> None:
        self._ledger = ledger
        self._group = group
        self._cursor: str | None = None
        self._count = _FIRST_COUNT
        self.is_over = False

    async def next_page(self) -> list[tuple[str, bytes]]:
        page = await self._ledger.scan(self._group, self._cursor, self._count)
        self._cursor, self.is_over = page.cursor, page.cursor is None
        self._count = next_count(self._count, max([len(value) for _, value in page.items], default=0))
        return page.items


def next_count(count: int, largest: int) -> int:
    return max(min(count * _GROWTH, MAX_BATCH, MAX_BATCH_BYTES // (largest or 1)), 1)
