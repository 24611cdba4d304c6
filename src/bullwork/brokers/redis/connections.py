"""Pools of redis-py connections, for sync callers and for each event loop.

These are bare connections: redis-py's client retries on its own, which can run a script twice, and costs
a third more for each call.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import hiredis
import redis
import redis.asyncio

from bullwork.bridge import PerLoop, fork_count, is_blocking
from bullwork.brokers.redis.address import Node

Command: TypeAlias = tuple[str | bytes | int | float, ...]
AsyncConnection: TypeAlias = redis.asyncio.connection.AbstractConnection

pack_command: Callable[[Any], bytes] = hiredis.pack_command

#: The longest wait for a connection or a reply.
REPLY_TIMEOUT = 4.0
_CALLS_PER_LOOP = 32


class _LoopPool:
    def __init__(self) -> None:
        self.idle: defaultdict[Node, list[AsyncConnection]] = defaultdict(list)
        self.turns = asyncio.Semaphore(_CALLS_PER_LOOP)
        self.failures = 0
        self.closed = False

    async def close(self) -> None:
        self.closed = True
        for idle in list(self.idle.values()):
            while idle:
                await idle.pop().disconnect(nowait=True)


class Connections:
    def __init__(self, settings: dict[str, Any], *, tls: bool, db: int = 0) -> None:
        # RESP2 is what every supported server speaks without a handshake.
        self._settings = settings | {"db": db, "protocol": 2, "driver_info": None}
        self._tls = tls
        self._idle: defaultdict[Node, list[redis.connection.AbstractConnection]] = defaultdict(list)
        self._forks = fork_count()
        self._loops = PerLoop(_LoopPool, _LoopPool.close)

    async def send(self, node: Node, commands: Sequence[Command]) -> Any:
        """One try. Returns the reply to the last command, or raises redis-py's error."""
        if is_blocking():
            return self._send_blocking(node, commands)
        pool = self._loops.get()
        failures = pool.failures
        async with pool.turns:
            # Otherwise a crowd of callers would each wait out a dead server, 32 at a time.
            if pool.failures != failures:
                raise redis.TimeoutError("no reply")
            idle = pool.idle[node]
            connection = idle.pop() if idle else self.dedicated(node)
            try:
                return await ask(connection, commands)
            except redis.TimeoutError:
                pool.failures += 1
                raise
            finally:
                if pool.closed or not connection.is_connected:
                    # What cut this connection has probably cut its neighbours.
                    for stale in [connection, *(idle.pop() for _ in range(len(idle)))]:
                        await stale.disconnect(nowait=True)
                else:
                    idle.append(connection)

    def dedicated(self, node: Node, name: str | None = None) -> AsyncConnection:
        """For blocking and subscribing. It connects on first use; the caller disconnects it."""
        connection: AsyncConnection = self._make(redis.asyncio, node, socket_timeout=None, client_name=name)
        return connection

    async def close(self) -> None:
        self._idle.clear()
        await self._loops.close()

    def _make(self, module: Any, node: Node, **more: Any) -> Any:
        settings = self._settings | more | {"socket_connect_timeout": REPLY_TIMEOUT}
        if not node.port:
            return module.UnixDomainSocketConnection(path=node.host, **settings)
        kind = module.SSLConnection if self._tls else module.Connection
        return kind(host=node.host, port=node.port, socket_keepalive=True, **settings)

    def _send_blocking(self, node: Node, commands: Sequence[Command]) -> Any:
        if self._forks != fork_count():
            self._idle, self._forks = defaultdict(list), fork_count()
        idle = self._idle[node]
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._make(redis, node, socket_timeout=REPLY_TIMEOUT)
        try:
            connection.send_packed_command(list(map(pack_command, commands)), False)  # type: ignore[no-untyped-call]
            for _ in commands:
                reply = connection.read_response()
        except BaseException as error:
            if isinstance(error, redis.ResponseError) and len(commands) == 1:
                idle.append(connection)
            else:
                connection.disconnect()  # type: ignore[no-untyped-call]
                idle.clear()
            raise
        idle.append(connection)
        return reply


async def ask(connection: AsyncConnection, commands: Sequence[Command], patience: float = 0.0) -> Any:
    """Sends the commands and reads their replies, within a deadline of our own: a silent network would
    otherwise hang the call. The connection is closed if it is left in doubt."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(None) as deadline:
            # In two steps, because a handler may have blocked the loop while the reply was arriving.
            timer = loop.call_later(patience + REPLY_TIMEOUT, _expire_soon, deadline)
            try:
                await connection.send_packed_command(list(map(pack_command, commands)), False)
                for _ in commands:
                    reply = await connection.read_response()
            finally:
                timer.cancel()
    except BaseException as error:
        if not (isinstance(error, redis.ResponseError) and len(commands) == 1):
            with suppress(redis.RedisError):
                await connection.disconnect(nowait=True)
        if isinstance(error, TimeoutError):
            raise redis.TimeoutError("no reply") from None
        raise
    return reply


def _expire_soon(deadline: asyncio.Timeout) -> None:
    deadline.reschedule(asyncio.get_running_loop().time() + 0.25)
