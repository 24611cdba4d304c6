"""Listening to Redis channels, on one connection for each event loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

import redis

from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.link import PING_INTERVAL, Link
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.support.bridge import cancel_and_wait, wait_for_event

#: Is called with each payload. It gets None whenever the subscription starts, since it may have missed messages.
Listener: TypeAlias = Callable[[bytes | None], None]


class Subscriptions:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._listeners: dict[bytes, set[Listener]] = {}
        self._requested: set[bytes] = set()
        self._confirmed: set[bytes] = set()
        self._changed = asyncio.Event()
        self._error: BrokerUnavailable | None = None
        self._task: asyncio.Task[None] | None = None

    def add(self, channel: str, listener: Listener) -> None:
        """Does not wait for the subscription: the listener hears when it starts."""
        name = channel.encode()
        self._listeners.setdefault(name, set()).add(listener)
        if name not in self._requested:
            self._changed.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._stay_connected())

    def remove(self, channel: str, listener: Listener) -> None:
        self._listeners[channel.encode()].discard(listener)

    @contextmanager
    def listening(self, channel: str, listener: Listener) -> Iterator[None]:
        self.add(channel, listener)
        try:
            yield
        finally:
            self.remove(channel, listener)

    async def confirmed(self, channel: str) -> None:
        started = asyncio.Event()
        with self.listening(channel, lambda _: started.set()):
            for _ in range(1 + round(self._client.connections.timeout / 0.1)):
                if channel.encode() in self._confirmed or await wait_for_event(started, 0.1):
                    return
                if isinstance(self._error, BrokerRefused):
                    break
        raise self._error or self._client.failure(redis.TimeoutError("no reply"))

    async def close(self) -> None:
        if self._task is not None:
            await cancel_and_wait(self._task)

    async def _stay_connected(self) -> None:
        pause = 0.0
        while any(self._listeners.values()):
            try:
                await self._serve()
            except (redis.RedisError, OSError) as error:
                pause = min(2 * pause + 0.05, 1) if self._error else 0
                self._error = self._client.failure(error)
                await asyncio.sleep(pause)

    async def _serve(self) -> None:
        """Returns when nobody listens any more, or the primary has changed."""
        client = self._client
        node = await client.topology.node_for(client.shared)
        replication_id = await client.connections.require_primary(node)
        link = await client.connections.dedicated(node)
        reading = asyncio.create_task(self._read(link))
        reading.add_done_callback(lambda _: self._changed.set())
        try:
            next_check = time.monotonic() + PING_INTERVAL
            while not reading.done():
                self._changed.clear()
                if new := self._listeners.keys() - self._requested:
                    self._requested |= new
                    await link.tell(("SUBSCRIBE", *new))
                if await wait_for_event(self._changed, next_check - time.monotonic()):
                    continue
                # A channel stays subscribed until now, so that its next listener finds it ready.
                await self._drop_unused(link)
                if not self._listeners or node != await client.topology.node_for(client.shared):
                    return
                # A subscriber is not told of a failover, and behind one address it would stay on the old primary.
                # A failed check is ignored, since this connection's own pings show whether it is alive.
                with suppress(redis.ConnectionError, redis.TimeoutError):
                    if replication_id != await client.connections.require_primary(node):
                        return
                next_check = time.monotonic() + PING_INTERVAL
            reading.result()
        finally:
            self._requested.clear()
            self._confirmed.clear()
            await cancel_and_wait(reading)
            await link.close()

    async def _drop_unused(self, link: Link) -> None:
        if unused := {name for name, listeners in self._listeners.items() if not listeners}:
            self._listeners = {name: each for name, each in self._listeners.items() if each}
            self._requested -= unused
            self._confirmed -= unused
            await link.tell(("UNSUBSCRIBE", *unused))

    async def _read(self, link: Link) -> None:
        while True:
            reply = await link.listen()
            if reply[0] == b"message":
                payload = reply[2]
            elif reply[0] == b"subscribe":
                self._confirmed.add(reply[1])
                payload, self._error = None, None
            else:
                continue
            for listener in tuple(self._listeners.get(reply[1], ())):
                listener(payload)
