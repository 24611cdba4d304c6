"""Cuts many items into slices, in order, each small enough for one call to a store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES

T = TypeVar("T")
V = TypeVar("V")


def slices(items: Sequence[T], count: int = MAX_BATCH) -> Iterator[Sequence[T]]:
    return (items[start : start + count] for start in range(0, len(items), count))


def slices_by_size(items: Iterable[T], size: Callable[[T], int], count: int = MAX_BATCH) -> Iterator[list[T]]:
    """A slice takes no further item once it is full, in number or in bytes."""
    some: list[T] = []
    total = 0
    for item in items:
        some.append(item)
        total += size(item)
        if total >= MAX_BATCH_BYTES or len(some) == count:
            yield some
            some, total = [], 0
    if some:
        yield some


def grouped(pairs: Iterable[tuple[T, V]]) -> dict[T, list[V]]:
    """Groups the items by their keys, as for calls that go to one queue at a time."""
    groups = defaultdict[T, list[V]](list)
    for key, item in pairs:
        groups[key].append(item)
    return groups
