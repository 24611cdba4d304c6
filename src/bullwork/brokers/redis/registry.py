"""Which queues a namespace has. Bull keeps no such list, so we keep one, and can search for the rest."""

from __future__ import annotations

import re

from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.scripts import text
from bullwork.errors import IncompatibleStore


class Registry:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._key = client.shared + "queues"
        #: The queues that this process has checked and registered.
        self.known: set[str] = set()

    async def register(self, queue: str) -> None:
        await self.require_ours(queue)
        if not await self._client.call(self._key, ("SISMEMBER", self._key, queue)):
            await self._client.call(self._key, ("SADD", self._key, queue))
        self.known.add(queue)

    async def require_ours(self, queue: str) -> None:
        if await self._is_bullmq(queue):
            raise IncompatibleStore(
                f"The queue {queue!r} in namespace {self._client.namespace!r} belongs to BullMQ, whose format "
                "differs from Bull's. bullwork shares queues with Bull only. Use another queue or namespace."
            )

    async def queues(self, *, discover: bool) -> list[str]:
        names = set(map(text, await self._client.call(self._key, ("SMEMBERS", self._key))))
        if discover:
            # In a cluster, "q" and "{q}" are one queue.
            known = set(map(self._client.base, names))
            found = [name for name in await self._search() if self._client.base(name) not in known]
            names |= {name for name in found if not await self._is_bullmq(name)}
        return sorted(names)

    async def _is_bullmq(self, queue: str) -> bool:
        base = self._client.base(queue)
        return bool(await self._client.run("is_bullmq", base, base))

    async def _search(self) -> set[str]:
        """Every add raises the queue's `id` counter, so those keys name the queues."""
        client, found = self._client, set()
        prefix = f"{client.namespace}:"
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*:id"
        for node in await client.topology.primaries():
            cursor = None
            while cursor != b"0":
                command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000, "TYPE", "string")
                cursor, keys = await client.call(node, command)
                for key in map(text, keys):
                    name = key.removeprefix(prefix).removesuffix(":id")
                    # In a cluster, the braces that we add are not part of the name.
                    bare = name[1:-1]
                    found.add(bare if client.base(bare) + "id" == key else name)
        return {name for name in found if "@" not in name and not name.endswith(":de")}
