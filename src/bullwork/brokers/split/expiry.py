"""Finds what is due to be deleted. The ledger has no order, so an index has one group for each minute."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, Ledger, Write
from bullwork.brokers.split.reading import read_texts, read_time

_SPAN = 60


def index_writes(index: str, keys: Sequence[str], at: float) -> list[Write]:
    """Returns the writes that list the keys under this time. Commit them with the change that they are about."""
    minute, unique = int(at // _SPAN), os.urandom(6).hex()
    return [
        Write(index, {str(minute): unique.encode()}),
        Write(f"{index}@{minute}", {f"{at:.3f}@{unique}": msgspec.json.encode(keys)}),
    ]


async def sweep(ledger: Ledger, index: str, before: float, expire: Callable[[list[str]], Awaitable[object]]) -> bool:
    """Passes a slice of the keys listed before that time to `expire`, and unlists them. True if more may be due."""
    minutes = await ledger.items(index)
    for minute in sorted(minutes, key=int):
        if int(minute) * _SPAN > before:
            break
        group, keys, batches = f"{index}@{minute}", list[str](), list[str]()
        async for page in ledger.pages(group, 200):
            for batch, stored in page:
                if len(keys) < MAX_BATCH and read_time(batch.partition("@")[0]) < before:
                    keys += read_texts(stored)
                    batches.append(batch)
            if len(keys) >= MAX_BATCH:
                break
        if keys:
            await expire(list(dict.fromkeys(keys)))
        [left] = await ledger.write([Write(group, dict.fromkeys(batches))])
        if not left:
            # Each addition rewrites the minute's value, so this cannot drop a minute that has just had one.
            await ledger.write([Write(index, {minute: None}, {minute: minutes[minute]})])
        if len(keys) >= MAX_BATCH:
            return True
    return False
