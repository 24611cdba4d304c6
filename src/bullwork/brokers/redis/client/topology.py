"""Which server has a key: the only one, Sentinel's current primary, or the cluster node with its slot.

redis-py's own discovery is not used. Its Sentinel checks no role, and reports a wrong password, an unknown service
and an outage as one error. Its Cluster connects anew and loads the whole table of commands to refresh the slots.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import redis
from redis.crc import key_slot

from bullwork.brokers.redis.client.address import Address, Node
from bullwork.brokers.redis.client.connections import Connections

T = TypeVar("T")


class Topology:
    """One server."""

    def __init__(self, address: Address) -> None:
        self._nodes = address.nodes

    async def node_for(self, key: str) -> Node:
        return self._nodes[0]

    def known_node(self, key: str) -> Node | None:
        """As `node_for`, or None if that would have to ask a server."""
        return self._nodes[0]

    async def primaries(self) -> list[Node]:
        return [await self.node_for("")]

    def slot(self, key: str) -> int:
        """One script can reach only keys that have the same slot."""
        return 0

    def mark_stale(self) -> None:
        """A call failed, so what is known of the servers may be out of date."""

    async def close(self) -> None:
        """Closes any connections that were opened to find the servers."""


class Sentinel(Topology):
    # A primary that is replaced while it is alive accepts writes until it is told, and then loses them.
    _ASK_EVERY = 1.0

    def __init__(self, address: Address, connections: Connections) -> None:
        super().__init__(address)
        self._service = address.service
        self._servers = connections
        self._sentinels = Connections(address.sentinel_settings, tls=address.tls)
        self._primary: Node | None = None
        self._asked_at = 0.0
        self._checked: Node | None = None

    async def node_for(self, key: str) -> Node:
        if self._primary is None or time.monotonic() > self._asked_at + self._ASK_EVERY:
            self._asked_at = time.monotonic()
            try:
                self._primary = await _ask_any(self._nodes, self._ask)
            except redis.RedisError:
                if self._primary is None:
                    raise
                self._asked_at = time.monotonic() + 10 * self._ASK_EVERY
        return self._primary

    def known_node(self, key: str) -> Node | None:
        return self._primary if time.monotonic() <= self._asked_at + self._ASK_EVERY else None

    async def _ask(self, sentinel: Node) -> Node:
        try:
            found = await self._sentinels.send(sentinel, ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service))
        except redis.ResponseError as error:
            raise redis.ResponseError("it is not a sentinel") if "unknown command" in str(error) else error from None
        if found is None:
            raise redis.ResponseError(f"the sentinels know no service named {self._service!r}")
        primary = Node(found[0].decode(), int(found[1]))
        if primary != self._checked:
            # A sentinel that was cut off from the others can name a server that has since been demoted.
            await self._servers.require_primary(primary)
            self._checked = primary
        return primary

    def mark_stale(self) -> None:
        self._asked_at, self._checked = 0.0, None

    async def close(self) -> None:
        await self._sentinels.close()


class Cluster(Topology):
    def __init__(self, address: Address, connections: Connections) -> None:
        super().__init__(address)
        self._connections = connections
        self._ranges: list[tuple[int, int, Node]] = []
        self._owners: dict[int, Node] = {}

    async def node_for(self, key: str) -> Node:
        slot = self.slot(key)
        node = self._owners.get(slot)
        if node is None:
            node = next((node for first, last, node in await self._map() if first <= slot <= last), None)
            if node is None:
                raise redis.ConnectionError(f"no node of the cluster serves slot {slot}")
            self._owners[slot] = node
        return node

    def known_node(self, key: str) -> Node | None:
        return self._owners.get(self.slot(key))

    async def primaries(self) -> list[Node]:
        self.mark_stale()
        return list({node for _, _, node in await self._map()})

    def slot(self, key: str) -> int:
        return key_slot(key.encode())

    def mark_stale(self) -> None:
        self._ranges, self._owners = [], {}

    async def _map(self) -> list[tuple[int, int, Node]]:
        if not self._ranges:
            found = await _ask_any(self._nodes, lambda node: self._connections.send(node, ("CLUSTER", "SLOTS")))
            asked = self._nodes[0].host
            ranges = [(each[0], each[1], Node((each[2][0] or b"").decode() or asked, each[2][1])) for each in found]
            self._nodes[:] = dict.fromkeys([*self._nodes, *(node for _, _, node in ranges)])
            self._ranges = ranges
        return self._ranges


async def _ask_any(nodes: list[Node], ask: Callable[[Node], Awaitable[T]]) -> T:
    """A node that cannot answer moves to the end of the list, so the one that did is first."""
    errors: list[redis.RedisError] = []
    for node in list(nodes):
        try:
            return await ask(node)
        except redis.RedisError as error:
            nodes[:] = sorted(nodes, key=node.__eq__)
            errors.append(error)
            if isinstance(error, redis.TimeoutError):
                break
    # A refusal is final only if every node refused: one that is down may know better.
    raise min(errors, key=lambda error: type(error) in (redis.ResponseError, redis.AuthenticationError))


def topology_of(address: Address, connections: Connections) -> Topology:
    if address.mode == "cluster":
        return Cluster(address, connections)
    return Sentinel(address, connections) if address.mode == "sentinel" else Topology(address)
