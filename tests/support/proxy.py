"""A TCP proxy on loopback that breaks connections in the ways networks do."""

import asyncio
import threading
from collections import deque

from tests.support.ports import free_port


class FaultProxy:
    """Forwards `.port` to `port`, from its own thread, until `close()` or the end of a `with` block.

    A fault is in force when its method returns. `latency` is seconds added in each direction, and `bandwidth`
    is the most bytes a second in each direction of each connection. A new `target_port` applies to new connections.
    """

    def __init__(self, port, *, latency=0, bandwidth=None):
        self.target_port = port
        self.port = free_port()
        self.latency = latency
        self.bandwidth = bandwidth
        self.accepted = 0
        self._links = set()
        self._swallowing = False
        self._traps = []
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fault-proxy", daemon=True)
        self._thread.start()
        self.heal()

    @property
    def connections(self):
        """How many clients are connected now. `accepted` counts all there have been."""
        return sum(not link.client.closed for link in self._links.copy())

    def cut(self):
        """Drop the live connections. New ones work."""
        self._run(self._cut())

    def refuse(self):
        """Drop the live connections and refuse new ones until `heal()`."""
        self._run(self._refuse())

    def swallow(self):
        """Pass nothing on, not even a close. Connections that are or get open stay dead after `heal()`."""
        self._run(self._swallow())

    def drop_next_reply(self, containing=b""):
        """Forward the next request holding these bytes, then close its connection in place of the reply.

        The reply is whatever the server next sends on that connection. Returns a `threading.Event`
        that is set once it has been lost.
        """
        lost = threading.Event()
        self._traps.append((containing, lost))
        return lost

    def heal(self):
        """Let new connections work, and forget any `drop_next_reply` that has not matched yet."""
        self._run(self._heal())

    def close(self):
        if not self._loop.is_closed():
            self.refuse()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _cut(self):
        await self._settle()
        links = list(self._links)
        for link in links:
            link.abort()
        await asyncio.gather(*(link.dialling for link in links if link.dialling), return_exceptions=True)
        await self._settle()

    async def _refuse(self):
        if self._server is not None:
            await self._settle()
            self._server.close()
            self._server = None
        await self._cut()

    async def _swallow(self):
        await self._settle()
        self._swallowing = True
        for link in self._links:
            link.dead = True

    async def _heal(self):
        await self._settle()
        self._swallowing = False
        self._traps.clear()
        if self._server is None:
            self._server = await self._loop.create_server(
                lambda: _Link(self).client, "127.0.0.1", self.port, backlog=1024
            )

    async def _settle(self):
        # Accepting or closing a socket takes asyncio a few turns of the loop.
        for _ in range(5):
            await asyncio.sleep(0)


class _Link:
    """One client's connection and its twin to the server."""

    def __init__(self, proxy):
        self.proxy = proxy
        self.client, self.server = _End(self), _End(self)
        self.dead = proxy._swallowing
        self.dialling = None
        self._reply_lost = None
        self._tail = b""

    def opened(self, end):
        if end is self.server:
            if not self.client.closed:
                self.client.transport.resume_reading()
            return
        self.proxy._links.add(self)
        self.proxy.accepted += 1
        if self.dead:
            self.server.closed = True
        else:
            end.transport.pause_reading()
            self.dialling = asyncio.create_task(self._dial())

    async def _dial(self):
        try:
            await self.proxy._loop.create_connection(lambda: self.server, "127.0.0.1", self.proxy.target_port)
        except OSError:
            self.client.transport.abort()
            self.proxy._links.discard(self)

    def received(self, end, data):
        if self.dead:
            return
        if end is self.client:
            self._check_traps(data)
            self.server.send(data)
        elif self._reply_lost is not None:
            self._reply_lost.set()
            self.abort()
        else:
            self.client.send(data)

    def _check_traps(self, data):
        if not self.proxy._traps or self._reply_lost is not None:
            self._tail = b""
            return
        for trap in self.proxy._traps:
            marker, lost = trap
            # The marker may straddle two reads, but must end in this one.
            if marker in self._tail[max(0, len(self._tail) - len(marker) + 1) :] + data:
                self.proxy._traps.remove(trap)
                self._reply_lost = lost
                return
        self._tail = (self._tail + data)[-1024:]

    def lost(self, end):
        (self.server if end is self.client else self.client).send(None)
        if self.client.closed and self.server.closed:
            self.proxy._links.discard(self)

    def abort(self):
        self.dead = True
        if self.dialling is not None:
            self.dialling.cancel()
        for end in (self.client, self.server):
            if end.transport is not None:
                end.transport.abort()
        self.proxy._links.discard(self)


class _End(asyncio.Protocol):
    def __init__(self, link):
        self.link = link
        self.transport = None
        self.closed = False
        self._delayed = deque()

    def connection_made(self, transport):
        self.transport = transport
        self.link.opened(self)

    def data_received(self, data):
        self.link.received(self, data)
        if bandwidth := self.link.proxy.bandwidth:
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(len(data) / bandwidth, self.transport.resume_reading)

    def connection_lost(self, error):
        self.closed = True
        self.link.lost(self)

    def send(self, data):
        """Write after the latency, in order. None closes."""
        self._delayed.append(data)
        if self.link.proxy.latency:
            asyncio.get_running_loop().call_later(self.link.proxy.latency, self._deliver)
        else:
            self._deliver()

    def _deliver(self):
        data = self._delayed.popleft()
        if self.link.dead or self.transport is None or self.transport.is_closing():
            return
        if data is None:
            self.transport.close()
        else:
            self.transport.write(data)
