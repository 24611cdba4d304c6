"""Which queues a namespace has. Bull keeps no such list, so we keep one, and can search for the rest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from bullwork.brokers.redis.calls import ask_queues, queues_with_any
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.errors import BrokerUnavailable, IncompatibleStore, InvalidOption

_KEYS_PER_SCAN = 1000
# A look-up reads about 10,000 keys of each server: all of a small store, and a fixed amount of a large one.
_SCANS_PER_LOOK_UP = 10


class Registry:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._used_key = client.shared + "queues"
        self._found_key = client.shared + "found"
        #: The queues that this process has checked and registered.
        self.known: set[str] = set()
        #: The queues that a search has found and that bullwork has not used, as of the latest listing.
        self.foreign: set[str] = set()
        # Queues that this process has found but could not store, because the server is full or the user may only read.
        self._unsaved: set[str] = set()
        # Where each server's next bounded search begins, so that a long-lived process sees all keys in time.
        self._cursors: dict[Any, bytes] = {}

    async def register(self, queue: str) -> None:
        await self.require_ours(queue)
        if not await self._client.call(self._used_key, ("SISMEMBER", self._used_key, queue)):
            await self._client.call(self._used_key, ("SADD", self._used_key, queue))
        self.known.add(queue)
        self.foreign.discard(queue)

    async def require_ours(self, queue: str) -> None:
        if await ask_queues(self._client, "kind", [queue]) == [b"bullmq"]:
            raise IncompatibleStore(
                f"The queue {queue!r} in namespace {self._client.namespace!r} belongs to BullMQ, whose format "
                "differs from Bull's. bullwork shares queues with Bull only. Use another queue or namespace."
            )

    async def queues(self, *, discover: bool) -> list[str]:
        if discover:
            await self._search(self._cursors, range(_SCANS_PER_LOOK_UP))
        used, self.foreign = await self._stored()
        return sorted(used | self.foreign)

    async def search_all(self) -> None:
        await self._search({}, itertools.count())

    async def _stored(self) -> tuple[set[str], set[str]]:
        """The queues that bullwork has used, and the others that have been found."""
        used, found = [
            set(map(text, await self._client.call(key, ("SMEMBERS", key)))) for key in (self._used_key, self._found_key)
        ]
        # In a cluster, "q" and "{q}" are one queue.
        bases = set(map(self._client.base, used))
        return used, {name for name in found | self._unsaved if self._client.base(name) not in bases}

    async def _search(self, cursors: dict[Any, bytes], scans: Iterable[int]) -> None:
        """Remembers the queues that it finds, and forgets found ones that have since been deleted."""
        client, seen = self._client, await self._scan(cursors, scans)
        used, found = await self._stored()
        bases = set(map(client.base, used | found))
        unknown = [name for name in seen if client.base(name) not in bases]
        kinds = await ask_queues(client, "kind", unknown)
        new = {name for name, kind in zip(unknown, kinds, strict=True) if kind == b"bull"}
        gone = found.difference(await queues_with_any(client, list(found), ["id"]))
        unsaved = self._unsaved = (self._unsaved | new) - gone
        with suppress(BrokerUnavailable):
            if gone:
                await client.call(self._found_key, ("SREM", self._found_key, *gone))
            if unsaved:
                await client.call(self._found_key, ("SADD", self._found_key, *unsaved))
                self._unsaved = self._unsaved - unsaved

    async def _scan(self, cursors: dict[Any, bytes], scans: Iterable[int]) -> set[str]:
        """Every add raises the queue's `id` counter, so those keys name the queues."""
        client, keys = self._client, []
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", client.namespace) + ":*:id"
        for node in await client.topology.primaries():
            for _ in scans:
                command = ("SCAN", cursors.get(node, 0), "MATCH", pattern, "COUNT", _KEYS_PER_SCAN, "TYPE", "string")
                cursors[node], some = await client.call(node, command)
                keys += some
                if cursors[node] == b"0":
                    break
        return set(filter(None, map(self._queue_of, keys)))

    def _queue_of(self, counter: bytes) -> str | None:
        with suppress(UnicodeDecodeError):
            key = counter.decode()
            name = key.removeprefix(f"{self._client.namespace}:").removesuffix(":id")
            if "@" not in name and not name.endswith(":de"):
                # In a cluster, the braces that we add are not part of the name.
                for each in (name[1:-1], name):
                    with suppress(InvalidOption):
                        if self._client.base(each) + "id" == key:
                            return each
        return None
