"""Broadcasts between processes."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager


class Inbox:
    """What a subscription has received. A slow reader loses the oldest."""

    def __init__(self) -> None:
        self._payloads: deque[bytes] = deque(maxlen=10_000)
        self._arrived = asyncio.Event()

    def put(self, payload: bytes) -> None:
        self._payloads.append(payload)
        self._arrived.set()

    async def get(self) -> bytes:
        while not self._payloads:
            self._arrived.clear()
            await self._arrived.wait()
        return self._payloads.popleft()


class Bus(ABC):
    """Lossy broadcast, for events and control. A message may be lost, so correctness must never depend on one."""

    @abstractmethod
    async def publish(self, channel: str, payload: bytes) -> None: ...

    @abstractmethod
    async def has_listeners(self, channel: str) -> bool:
        """May say True when unsure."""

    async def notify(self, channels: Sequence[str]) -> None:
        """Publishes `1` on each channel. A store that pays for each round trip does them all in one."""
        for channel in channels:
            if await self.has_listeners(channel):
                await self.publish(channel, b"1")

    @abstractmethod
    def subscribe(self, channel: str) -> AbstractAsyncContextManager[Inbox]:
        """Needs a loop. It is listening once it has been entered, and reconnects by itself from then on."""
