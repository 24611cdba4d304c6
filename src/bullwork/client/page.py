"""One page of a listing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


class ListPage(list[T]):
    def __init__(self, items: Iterable[T], cursor: str | None) -> None:
        super().__init__(items)
        #: Pass this back to get the next page. It is None after the last page.
        self.cursor = cursor
