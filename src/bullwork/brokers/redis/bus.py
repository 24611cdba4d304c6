"""Broadcasts on Redis channels."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from bullwork.brokers.contracts import Bus, Inbox
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.slicing import slices
from bullwork.support.bridge import PerLoop

_ROLE_CHECK_INTERVAL = 1.0


class RedisBus(Bus):
    def __init__(self, client: Client, subscriptions: PerLoop[Subscriptions]) -> None:
        self._client = client
        self._subscriptions = subscriptions
        self._next_role_check = 0.0

    async def publish(self, channel: str, payload: bytes) -> None:
        # A demoted primary still accepts a message, but its subscribers have moved to the new one.
        if check_role := time.monotonic() > self._next_role_check:
            self._next_role_check = time.monotonic() + _ROLE_CHECK_INTERVAL
        await self._client.call(self._client.shared, ("PUBLISH", self._name(channel), payload), check_role=check_role)

    async def notify(self, channels: Sequence[str]) -> None:
        for some in slices(channels):
            await self._client.run("notify", self._client.shared, list(map(self._name, some)))

    async def has_listeners(self, channel: str) -> bool:
        # A cluster node knows only its own subscribers, which is why all of ours use this key's node.
        return bool((await self._client.call(self._client.shared, ("PUBSUB", "NUMSUB", self._name(channel))))[1])

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[Inbox]:
        inbox, name, subscriptions = Inbox(), self._name(channel), self._subscriptions.get()
        with subscriptions.listening(name, lambda payload: None if payload is None else inbox.put(payload)):
            await subscriptions.confirmed(name)
            yield inbox

    def _name(self, channel: str) -> str:
        # Channels ignore the database number.
        return f"{self._client.shared}{self._client.address.db}:{channel}"
