"""Broadcasts on PostgreSQL. Each is kept in a table for 30 s, and subscribers read the new rows when notified."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from functools import partial

from bullwork.brokers.contracts import MAX_BATCH, Bus, Inbox
from bullwork.brokers.postgres.background import BackgroundTask
from bullwork.brokers.postgres.client import Client
from bullwork.errors import BullworkError
from bullwork.support.bridge import wait_for_event

#: A call of `bullwork.listen` lasts three times as long as this.
RENEW_LISTENING_EVERY = 10.0
_LONGEST_PAUSE = 2.0


class PostgresBus(Bus):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._notify_channel = f"bullwork_broadcast_{client.prefix[:-1]}"
        self._readers = client.per_loop(partial(_Reader, client, self._notify_channel))

    async def publish(self, channel: str, payload: bytes) -> None:
        await self._client.call("publish", [self._client.prefix + channel], payload, self._notify_channel)

    async def notify(self, channels: Sequence[str]) -> None:
        names = [self._client.prefix + channel for channel in channels]
        await self._client.call("publish", names, b"1", self._notify_channel)

    async def has_listeners(self, channel: str) -> bool:
        return bool(await self._client.value("has_listeners", self._client.prefix + channel))

    @asynccontextmanager
    async def subscribe(self, channel: str) -> AsyncIterator[Inbox]:
        name, inbox, reader = self._client.prefix + channel, Inbox(), self._readers.get()
        reader.add(name, inbox, await self._client.value("listen", [name]))
        try:
            yield inbox
        finally:
            reader.remove(name, inbox)


class _Reader(BackgroundTask):
    """Reads the broadcasts for all the subscriptions of one event loop."""

    def __init__(self, client: Client, notify_channel: str) -> None:
        super().__init__()
        self._client = client
        self._notify_channel = notify_channel
        #: For each inbox of each channel, the time up to which it has had the broadcasts.
        self._inboxes: dict[str, dict[Inbox, float]] = {}
        #: The channels that have something new. None stands for all.
        self._unread: set[str | None] = set()
        self._active_at = 0.0
        self._has_reconnected = False

    def add(self, channel: str, inbox: Inbox, now: float) -> None:
        self._inboxes.setdefault(channel, {})[inbox] = now
        self._unread.add(channel)
        self._active_at = time.monotonic()
        self.start(self._run)

    def remove(self, channel: str, inbox: Inbox) -> None:
        del self._inboxes[channel][inbox]
        if not self._inboxes[channel]:
            del self._inboxes[channel]

    def _on_notification(self, channel: str | None) -> None:
        self._has_reconnected |= channel is None
        if channel is None or channel in self._inboxes:
            self._unread.add(channel)
            self.wake()

    async def _run(self, wakeup: asyncio.Event) -> None:
        notifications, renew_at = self._client.notifications, time.monotonic() + RENEW_LISTENING_EVERY
        with notifications.listening(self._on_notification, self._notify_channel):
            while self._inboxes:
                wakeup.clear()
                unread = {self._unread.pop() for _ in range(len(self._unread))}
                try:
                    # A crash of the server empties the table of listeners. It also makes LISTEN reconnect.
                    if time.monotonic() > renew_at or self._has_reconnected:
                        self._has_reconnected = False
                        await self._client.call("listen", list(self._inboxes))
                        renew_at = time.monotonic() + RENEW_LISTENING_EVERY
                    await self._receive(self._inboxes.keys() if None in unread else self._inboxes.keys() & unread)
                except BullworkError:
                    await asyncio.sleep(0.5)
                    self._on_notification(None)
                if not await wait_for_event(wakeup, notifications.pause(self._active_at, _LONGEST_PAUSE)):
                    self._unread.add(None)

    async def _receive(self, channels: Collection[str]) -> None:
        # An inbox that is added during the call may need earlier rows than these, so it waits for the next call.
        reading = {channel: self._inboxes[channel].copy() for channel in channels}
        after = {channel: min(inboxes.values()) for channel, inboxes in reading.items()}
        rows = await self._client.call("receive", after) if after else []
        for channel, sent_at, payload in rows:
            current = self._inboxes.get(channel, {})
            for inbox, seen in reading[channel].items():
                if sent_at > seen and inbox in current:
                    inbox.put(payload)
                    current[inbox] = sent_at
            self._active_at = time.monotonic()
        if len(rows) >= MAX_BATCH:
            self._unread.add(None)
            self.wakeup.set()
