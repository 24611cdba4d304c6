"""Keeps redis-py's connections between calls, for sync callers and for each event loop.

They are bare connections: redis-py's clients retry on their own, which can run a script twice.
"""

from __future__ import annotations

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
import redis.asyncio

from bullwork.brokers.redis.client.address import Node
from bullwork.brokers.redis.client.link import Command, Link, ask_blocking
from bullwork.support import native
from bullwork.support.bridge import PerLoop, fork_count, is_blocking, on_io_loop

_CALLS_PER_LOOP = 32
_MOMENT = 0.25


class _LoopPool:
    def __init__(self) -> None:
        self.idle: defaultdict[Node, list[Link]] = defaultdict(list)
        #: For all concurrent calls but the first, which only sets `is_busy`, since that is cheaper.
        self.free_slots = asyncio.Semaphore(_CALLS_PER_LOOP - 1)
        self.is_busy = False
        self.timeouts = 0
        self.closed = False

    async def drop(self, node: Node) -> None:
        while self.idle[node]:
            await self.idle[node].pop().close()

    async def close(self) -> None:
        self.closed = True
        for node in list(self.idle):
            await self.drop(node)


class Connections:
    def __init__(self, settings: dict[str, Any], *, tls: bool) -> None:
        self._settings = settings
        self._tls = tls
        self.timeout: float = settings["socket_timeout"]
        self._idle: defaultdict[Node, list[Any]] = defaultdict(list)
        self._forks = fork_count()
        self._loops = PerLoop(_LoopPool, _LoopPool.close)

    async def send(self, node: Node, command: Command) -> Any:
        """One try. Returns the reply, or raises redis-py's error."""
        if is_blocking():
            # There can be thousands of greenlets, so they share the background loop's limited pool.
            return await on_io_loop(self.send(node, command)) if native.gevent() else self._send_blocking(node, command)
        pool = self._loops.get()
        timeouts, idle, link = pool.timeouts, pool.idle[node], None
        if is_first := not pool.is_busy:
            pool.is_busy = True
        else:
            await pool.free_slots.acquire()
        try:
            # Another call timed out while this one waited for a slot. Without this check, many callers would each wait
            # for a dead server in turn.
            if pool.timeouts != timeouts:
                raise redis.TimeoutError("no reply")
            link = idle.pop() if idle else await self.dedicated(node)
            return await link.ask(command)
        except redis.RedisError as error:
            pool.timeouts = max(pool.timeouts, timeouts + isinstance(error, redis.TimeoutError))
            if link is not None and _breaks_connections(error):
                idle.append(link)
                link = None
                await pool.drop(node)
            raise
        finally:
            if is_first:
                pool.is_busy = False
            else:
                pool.free_slots.release()
            if link is not None:
                if link.connection.is_connected and not pool.closed:
                    idle.append(link)
                else:
                    await link.close()

    def send_at_once(self, node: Node, command: Command) -> Any:
        """As `send` for a sync caller, but it gives up after a moment. None if no connection is open and free."""
        return None if native.gevent() else self._send_blocking(node, command, _MOMENT)

    async def dedicated(self, node: Node) -> Link:
        """For blocking and subscribing. The caller closes it."""
        link = Link(self._make(redis.asyncio, node, socket_timeout=None), self.timeout)
        try:
            with _connecting():
                await link.connect()
        except BaseException:
            await link.close()
            raise
        return link

    async def require_primary(self, node: Node) -> list[bytes]:
        """Raises if the node is a replica. Returns its replication id, which a failover changes."""
        try:
            info = await self.send(node, ("INFO", "replication"))
        except redis.ResponseError:
            # Not every user may ask. A write will still show a replica for what it is.
            return []
        if b"role:slave" in info:
            await self.close()
            raise redis.ReadOnlyError("it is a replica, not the primary")
        return re.findall(rb"master_replid:(\w+)", info)

    async def close(self) -> None:
        self._idle.clear()
        await self._loops.close()

    def _make(self, module: Any, node: Node, **overrides: Any) -> Any:
        settings = self._settings | overrides
        if not node.port:
            del settings["socket_keepalive"]
            return module.UnixDomainSocketConnection(path=node.host, **settings)
        kind = module.SSLConnection if self._tls else module.Connection
        return kind(host=node.host, port=node.port, **settings)

    def _send_blocking(self, node: Node, command: Command, patience: float | None = None) -> Any:
        """With `patience`, it waits only that long for a reply to begin, and returns None rather than connect."""
        if self._forks != fork_count():
            self._idle, self._forks = defaultdict(list), fork_count()
        idle = self._idle[node]
        try:
            connection = idle.pop()
        except IndexError:
            if patience is not None:
                return None
            connection = self._make(redis, node)
            with _connecting():
                connection.connect()
        try:
            reply = ask_blocking(connection, command, patience)
        except BaseException as error:
            if _breaks_connections(error):
                connection.disconnect()
                idle.clear()
            else:
                idle.append(connection)
            raise
        idle.append(connection)
        return reply


def is_demotion(error: BaseException) -> bool:
    """Whether the server said that it is no longer the primary. Inside a script's error, only the words show it."""
    return isinstance(error, redis.ReadOnlyError) or bool(re.search("READONLY|MASTERDOWN|MASTER is down", str(error)))


def _breaks_connections(error: BaseException) -> bool:
    """Whether to close all idle connections, since whatever broke one has probably broken the others. After a
    failover behind one address, they all still lead to the old primary."""
    return not isinstance(error, redis.ResponseError) or is_demotion(error)


@contextmanager
def _connecting() -> Iterator[None]:
    """A credential provider can raise anything, as when its own service is down. The next try asks it again."""
    try:
        yield
    except (redis.RedisError, OSError):
        raise
    except Exception as error:
        raise redis.ConnectionError(f"logging in raised {type(error).__name__}: {error}") from None
