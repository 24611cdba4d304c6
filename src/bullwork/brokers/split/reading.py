"""Reads many values of the ledger in calls of a bounded size, and decodes simple values without ever raising."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import msgspec

from bullwork.brokers.contracts import Ledger
from bullwork.brokers.contracts.batches import next_count
from bullwork.support.stored import readable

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
    count = 4
    while some := names[len(found) : len(found) + count]:
        values = await ledger.get(group, *[key for name in some for key in keys_of(name)])
        width = len(values) // len(some)
        found += [values[start : start + width] for start in range(0, len(values), width)]
        count = next_count(count, max([len(value or b"") for value in values]))
    return found
