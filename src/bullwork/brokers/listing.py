"""Pages of a list that can only be read whole."""

from __future__ import annotations

import bisect
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import msgspec

from bullwork.brokers.contracts import Page
from bullwork.errors import bad_cursor

T = TypeVar("T")
#: A time, an id, and the item.
Dated = tuple[float, str, T]

_FRESH_FOR = 30.0


class Listing(Generic[T]):
    """Lists the newest first. The list is kept between pages, so that a walk through them reads it only once. A cursor
    still works in any other process, which reads the list for itself."""

    def __init__(self) -> None:
        self._kept: tuple[str, float, list[Dated[T]]] | None = None

    async def page(
        self, name: str, read: Callable[[], Awaitable[list[Dated[T]]]], cursor: str | None, limit: int
    ) -> Page[T]:
        try:
            after = msgspec.json.decode(cursor, type=tuple[float, str]) if cursor else None
        except msgspec.DecodeError:
            raise bad_cursor(cursor) from None
        kept = self._kept
        if not (after and kept and kept[0] == name and time.monotonic() < kept[1]):
            kept = (name, time.monotonic() + _FRESH_FOR, sorted(await read(), key=_place))
        items = kept[2]
        end = bisect.bisect_left(items, after, key=_place) if after else len(items)
        start = max(end - limit, 0)
        self._kept = kept if start else None
        following = msgspec.json.encode(_place(items[start])).decode() if start else None
        return Page([item for _, _, item in reversed(items[start:end])], following)


def _place(dated: Dated[T]) -> tuple[float, str]:
    return dated[0], dated[1]
