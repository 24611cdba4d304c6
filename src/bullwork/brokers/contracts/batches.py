"""The sizes and pages that all the contracts share."""

from __future__ import annotations

from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

#: Callers pass at most this many jobs to one `enqueue` or `exchange`.
MAX_BATCH = 1000
#: A batch takes no further job once it holds this many bytes, so that no call keeps the store busy for long.
MAX_BATCH_BYTES = 4 * 1024 * 1024


def next_count(count: int, largest: int) -> int:
    """How many values to read next, given that the largest of the last `count` values had `largest` bytes. Sizes are
    not known beforehand, so reads start small and grow."""
    return max(min(8 * count, MAX_BATCH, MAX_BATCH_BYTES // (largest or 1)), 1)


class Page(msgspec.Struct, Generic[T]):
    items: list[T]
    #: Pass it back for the next page; None after the last. A page that is not the last may be empty.
    cursor: str | None = None
