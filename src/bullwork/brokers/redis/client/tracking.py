"""Watches any number of one server's lists on two connections, by Redis's key tracking.

When a tracking client has read a key, Redis reports the key's next change, once. Under RESP2 the report goes to a
second connection, which must be subscribed to something.
"""

from __future__ import annotations

import time

from bullwork.brokers.redis.client.address import Node
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.link import PING_INTERVAL, Command, Link


class ListTracker:
    def __init__(self, client: Client, node: Node, keys: list[str]) -> None:
        self._client = client
        self._node = node
        self._keys = keys
        #: The lists that may hold jobs. The others were empty when read, and no change has been reported since.
        self._unsure = set(keys)
        self._links: list[Link] = []
        self._next_check = time.monotonic() + PING_INTERVAL

    async def start(self) -> None:
        for _ in range(2):
            self._links.append(await self._client.connections.dedicated(self._node))
        self._reader, self._listener = self._links
        await self._reader.ask(("CLIENT", "TRACKING", "ON", "REDIRECT", await self._listener.ask(("CLIENT", "ID"))))
        await self._listener.ask(("SUBSCRIBE", self._client.shared + "tracking"))

    async def finds_jobs(self) -> bool:
        """Reads the lists that may hold jobs. If there are none, it waits a few seconds for one to change."""
        if not self._unsure:
            report = await self._listener.listen()
            if report[0] != b"message":
                return False
            # A flush names no keys.
            self._unsure.update(map(bytes.decode, report[2]) if isinstance(report[2], list) else self._keys)
        # One command for each key, since in a cluster they have different slots.
        keys = list(self._unsure)
        commands: list[Command] = [("EXISTS", key) for key in keys]
        await self._reader.tell(*commands)
        self._unsure = {key for key in keys if await self._reader.receive()}
        return bool(self._unsure)

    async def has_moved(self) -> bool:
        """Every few seconds, looks whether these lists are still on this server."""
        if time.monotonic() < self._next_check:
            return False
        self._next_check = time.monotonic() + PING_INTERVAL
        # Tracking ends silently with the reader's connection. A demoted primary still reports what it replicates.
        await self._reader.ask(("PING",))
        return any([await self._client.topology.node_for(key) != self._node for key in self._keys])

    async def aclose(self) -> None:
        for link in self._links:
            await link.close()
