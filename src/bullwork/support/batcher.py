"""Collects items on an event loop, and handles together all that arrived while the last batch was handled."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batcher(Generic[T]):
    """Its owner calls `handle_next` in a loop. A batch whose handling fails is dropped, unless it is put back."""

    def __init__(
        self, handle: Callable[[list[T]], Awaitable[object]], *, linger: float = 0.0, capacity: int = sys.maxsize
    ) -> None:
        self._capacity = capacity
        self._handle = handle
        self._linger = linger
        self._items: list[T] = []
        self._has_items = asyncio.Event()
        self._handling = 0

    @property
    def waiting(self) -> int:
        return len(self._items)

    def is_busy(self) -> bool:
        return bool(self._items or self._handling)

    def add(self, *items: T) -> None:
        """The items are dropped if `capacity` others are waiting already."""
        if not self._items and items:
            self._has_items.set()
        if len(self._items) < self._capacity:
            self._items += items

    def put_back(self, items: Iterable[T]) -> None:
        """Puts the items ahead of those that were added since."""
        self._items[:0] = items
        if self._items:
            self._has_items.set()

    async def handle_next(self) -> None:
        """Waits for an item, and then `linger` seconds for more."""
        await self._has_items.wait()
        if self._linger:
            await asyncio.sleep(self._linger)
        await self.flush()

    async def flush(self) -> None:
        batch, self._items = self._items, []
        self._has_items.clear()
        if batch:
            self._handling += 1
            try:
                await self._handle(batch)
            finally:
                self._handling -= 1
