"""Watches any number of one server's queues on two connections, by Redis's key tracking.

When a tracking client has read a key, Redis reports the key's next change, once. Under RESP2 the report goes to a
second connection, which must be subscribed to something.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bullwork.brokers.redis.client.address import Node
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.link import PING_INTERVAL, Command, Link
from bullwork.support.bridge import run_until_first_ends

# Apart from `wait`, these are the keys in which exchange.lua looks for work.
_OTHER_KEYS = ("delayed", "bw:lines", "bw:fair", "bw:orders")


@dataclass
class QueueTracker:
    client: Client
    node: Node
    queues: list[str]
    #: Shared with the trackers of other servers. A queue is left out only while it is known to have nothing to claim.
    in_use: set[str]
    until_wanted: Callable[[], Awaitable[None]]
    found_work: Callable[[], None]

    def __post_init__(self) -> None:
        self._bases = {queue: self.client.base(queue) for queue in self.queues}
        self._keys = {
            (base + name).encode(): (queue, name)
            for queue, base in self._bases.items()
            for name in ("wait", *_OTHER_KEYS)
        }
        #: The queues that had ready jobs when they were last read, or have changed since.
        self._to_read = set(self.queues)
        self._with_other_keys: set[str] = set()
        self._reported = asyncio.Event()
        self._using_reader = asyncio.Lock()

    async def run(self) -> None:
        """Returns if a queue has moved to another server."""
        links: list[Link] = []
        try:
            for _ in range(2):
                links.append(await self.client.connections.dedicated(self.node))
            reader, listener = links
            await reader.ask(("CLIENT", "TRACKING", "ON", "REDIRECT", await listener.ask(("CLIENT", "ID"))))
            await listener.ask(("SUBSCRIBE", self.client.shared + "tracking"))
            await run_until_first_ends(self._listen(listener), self._keep_reading(reader), self._keep_checking(reader))
        finally:
            self.in_use.update(self.queues)
            for link in links:
                await link.close()

    async def _listen(self, link: Link) -> None:
        while True:
            report = await link.listen()
            if report[0] == b"message":
                # A flush names no keys.
                for key in report[2] if isinstance(report[2], list) else self._keys:
                    queue, name = self._keys[key]
                    if name == "wait" and queue not in self._to_read:
                        self.found_work()
                    self._to_read.add(queue)
                    self.in_use.add(queue)
                self._reported.set()

    async def _keep_reading(self, link: Link) -> None:
        while True:
            await self.until_wanted()
            if self._to_read:
                async with self._using_reader:
                    await self._read(link)
            else:
                self._reported.clear()
                await self._reported.wait()

    async def _keep_checking(self, link: Link) -> None:
        """Returns if a queue has moved. It also runs while the worker is busy, since claims then rely on `in_use`."""
        # A demoted primary still reports what it replicates, so a check every few seconds is enough.
        while all([await self.client.topology.node_for(base) == self.node for base in self._bases.values()]):
            await asyncio.sleep(PING_INTERVAL)
            # Tracking ends silently with this connection, and many servers close a connection that stays idle.
            async with self._using_reader:
                await link.ask(("PING",))

    async def _read(self, link: Link) -> None:
        """Looks at the queues that may have work, which also asks Redis to report their next changes."""
        queues, self._to_read = self._to_read, set()
        # Each queue gets its own commands, since in a cluster they have different slots.
        commands: list[Command] = []
        for base in map(self._bases.__getitem__, queues):
            commands += ("EXISTS", base + "wait"), ("EXISTS", *(base + name for name in _OTHER_KEYS))
        await link.tell(*commands)
        has_work = False
        for queue in queues:
            has_ready_jobs, has_other_keys = await link.receive(), await link.receive()
            if has_ready_jobs:
                self._to_read.add(queue)
            # A claim may have skipped this queue just before its first delayed or held job was reported.
            has_work = has_work or has_ready_jobs or (has_other_keys and queue not in self._with_other_keys)
            if has_other_keys:
                self._with_other_keys.add(queue)
            else:
                self._with_other_keys.discard(queue)
                if queue not in self._to_read:
                    self.in_use.discard(queue)
        if has_work:
            self.found_work()
