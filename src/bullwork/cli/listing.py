"""Reads a listing page by page, up to the limit that the user gave."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import click

from bullwork.client.page import ListPage

T = TypeVar("T")

limit_option = click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, 100_000_000),
    metavar="N",
    default=50,
    help="At most this many; 0 for all.  [default: 50]",
)


def page_size(limit: int, largest: int) -> int:
    """Asking for one more than the limit shows whether any were left out."""
    return min(limit + 1, largest) if limit else largest


def all_pages(read_page: Callable[..., ListPage[T]]) -> Iterator[T]:
    yield from (page := read_page(cursor=None))
    while page.cursor is not None:
        yield from (page := read_page(cursor=page.cursor))


class Listing(Generic[T]):
    """Yields the first `limit` items, or all of them if the limit is 0."""

    def __init__(self, items: Iterable[T], limit: int) -> None:
        self._items = items
        self.limit = limit
        self.is_empty = True
        self.was_cut_short = False

    def __iter__(self) -> Iterator[T]:
        for count, item in enumerate(self._items, 1):
            if count > self.limit > 0:
                self.was_cut_short = True
                return
            self.is_empty = False
            yield item
