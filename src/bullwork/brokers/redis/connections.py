"""Pools of connections, for sync callers and for each event loop.

These are bare connections: redis-py's client retries on its own, which can run a script twice, and costs
a third more for each call.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import Any

import redis
import redis.asyncio

from bullwork.bridge import PerLoop, fork_count, is_blocking
from bullwork.brokers.redis.address import Node
from bullwork.brokers.redis.wire import REPLY_TIMEOUT, Command, Wire, pack_command

_CALLS_PER_LOOP = 32


class _LoopPool:
    def __init__(self) -> None:
        self.idle: defaultdict[Node, list[Wire]] = defaultdict(list)
        self.turns = asyncio.Semaphore(_CALLS_PER_LOOP)
        self.failures = 0
        self.closed = False

    async def close(self) -> None:
        self.closed = True
        for idle in self.idle.values():
            while idle:
                idle.pop().close()


class Connections:
    def __init__(self, settings: dict[str, Any], *, tls: bool, db: int = 0) -> None:
        # RESP2 is what every supported server speaks without a handshake.
        self._settings = settings | {"db": db, "protocol": 2, "driver_info": None}
        self._tls = tls
        self._idle: defaultdict[Node, list[redis.connection.AbstractConnection]] = defaultdict(list)
        self._forks = fork_count()
        self._loops = PerLoop(_LoopPool, _LoopPool.close)

    async def send(self, node: Node, command: Command) -> Any:
        """One try. Returns the reply, or raises redis-py's error."""
        if is_blocking():
            return self._send_blocking(node, command)
        pool = self._loops.get()
        failures, idle, wire = pool.failures, pool.idle[node], None
        await pool.turns.acquire()
        try:
            # Otherwise a crowd of callers would each wait out a dead server, 32 at a time.
            if pool.failures != failures:
                raise redis.TimeoutError("no reply")
            try:
                wire = idle.pop() if idle else await self.dedicated(node)
                return await wire.ask(command)
            except (redis.TimeoutError, redis.ConnectionError) as error:
                pool.failures += isinstance(error, redis.TimeoutError)
                # What cut this connection has probably cut its neighbours.
                while idle:
                    idle.pop().close()
                raise
        finally:
            pool.turns.release()
            if wire is not None:
                if wire.is_free and not pool.closed:
                    idle.append(wire)
                else:
                    wire.close()

    async def dedicated(self, node: Node) -> Wire:
        """For blocking and subscribing. The caller closes it."""
        return await Wire.open(self._make(redis.asyncio, node, socket_timeout=None))

    async def close(self) -> None:
        self._idle.clear()
        await self._loops.close()

    def _make(self, module: Any, node: Node, **more: Any) -> Any:
        settings = self._settings | more | {"socket_connect_timeout": REPLY_TIMEOUT}
        if not node.port:
            return module.UnixDomainSocketConnection(path=node.host, **settings)
        kind = module.SSLConnection if self._tls else module.Connection
        return kind(host=node.host, port=node.port, socket_keepalive=True, **settings)

    def _send_blocking(self, node: Node, command: Command) -> Any:
        if self._forks != fork_count():
            self._idle, self._forks = defaultdict(list), fork_count()
        idle = self._idle[node]
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._make(redis, node, socket_timeout=REPLY_TIMEOUT)
        try:
            connection.send_packed_command([pack_command(command)], False)  # type: ignore[no-untyped-call]
            reply = connection.read_response()
        except redis.ResponseError:
            idle.append(connection)
            raise
        except BaseException:
            connection.disconnect()  # type: ignore[no-untyped-call]
            idle.clear()
            raise
        idle.append(connection)
        return reply
