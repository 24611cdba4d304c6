"""Listening to Redis channels, on one connection for each event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import redis

from bullwork.bridge import cancel_and_wait, wait_for_event
from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.wire import REPLY_TIMEOUT, Wire
from bullwork.errors import BrokerRefused, BrokerUnavailable

#: Gets each payload, and None whenever the subscription starts: anything before that was missed.
Listener: TypeAlias = Callable[[bytes | None], None]

# Also how long a channel stays subscribed after its last listener, so that the next finds it ready.
_PING_INTERVAL = 3.0


class Subscriptions:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._listeners: dict[bytes, set[Listener]] = {}
        self._requested: set[bytes] = set()
        self._confirmed: set[bytes] = set()
        self._changed = asyncio.Event()
        self._heard = False
        self._refusal: Exception | None = None
        self._error: BrokerUnavailable | None = None
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def listening(self, channel: str, listener: Listener) -> Iterator[None]:
        """Does not wait for the subscription: the listener hears when it starts."""
        name = channel.encode()
        self._listeners.setdefault(name, set()).add(listener)
        if name not in self._requested:
            self._changed.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._stay_connected())
        try:
            yield
        finally:
            self._listeners[name].discard(listener)

    async def confirmed(self, channel: str) -> None:
        started = asyncio.Event()
        with self.listening(channel, lambda _: started.set()):
            for _ in range(round(REPLY_TIMEOUT / 0.1)):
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
        wire = await client.connections.dedicated(node)
        wire.on_push, wire.on_close = self._hear, self._changed.set
        try:
            self._heard = True
            while wire.is_open and self._refusal is None:
                self._changed.clear()
                if new := self._listeners.keys() - self._requested:
                    self._requested |= new
                    wire.tell(("SUBSCRIBE", *new))
                if await wait_for_event(self._changed, _PING_INTERVAL):
                    continue
                if not self._heard:
                    # The loop may have been blocked, with the reply waiting to be read.
                    await asyncio.sleep(0.25)
                if not self._heard:
                    raise redis.TimeoutError("no reply")
                self._drop_unused(wire)
                if not self._listeners or node != await client.topology.node_for(client.shared):
                    return
                self._heard = False
                wire.tell(("PING",))
            raise self._refusal or redis.ConnectionError("the subscription was cut")
        finally:
            self._refusal = None
            self._requested.clear()
            self._confirmed.clear()
            wire.close()

    def _drop_unused(self, wire: Wire) -> None:
        if unused := {name for name, listeners in self._listeners.items() if not listeners}:
            self._listeners = {name: each for name, each in self._listeners.items() if each}
            self._requested -= unused
            self._confirmed -= unused
            wire.tell(("UNSUBSCRIBE", *unused))

    def _hear(self, reply: Any) -> None:
        self._heard = True
        if isinstance(reply, Exception):
            self._refusal = reply
            self._changed.set()
            return
        if reply[0] == b"message":
            payload = reply[2]
        elif reply[0] == b"subscribe":
            self._confirmed.add(reply[1])
            payload, self._error = None, None
        else:
            return
        for listener in tuple(self._listeners.get(reply[1], ())):
            listener(payload)
