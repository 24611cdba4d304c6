"""Lets a supervisor keep a worker's connection alive.

Without a store, a worker's jobs are its own for as long as RabbitMQ hears its heartbeats, and those stop while a
handler holds the GIL. So the worker connects through its supervisor, which adds heartbeats while the worker lives.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.transport import CHUNK, Dial, Streams, dial

_VARIABLE = "BULLWORK_AMQP_PROXY"
_HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"
_PROTOCOL_HEADER_SIZE, _FRAME_HEADER_SIZE = 8, 7
_BEAT_INTERVAL = 0.4


def route(address: Address, holder: str) -> Dial | None:
    """Returns a function that connects through this process's supervisor, if that has a proxy to this server."""
    label, _, path = os.environ.get(_VARIABLE, "").rpartition("\n")
    if label != address.label:
        return None

    async def through_proxy() -> Streams:
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(f"{holder}\n".encode())
        if await reader.read(1):
            return reader, writer
        # The supervisor could not connect. Trying here gives the real error.
        writer.close()
        return await dial(address)

    return through_proxy


@dataclass
class _Tunnel:
    server: asyncio.StreamWriter
    beat_until: float = 0.0


class HeartbeatProxy:
    """Runs on the supervisor's background loop."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._tunnels: dict[str, _Tunnel] = {}
        self._listener: asyncio.Server | None = None
        self._folder = ""

    async def start(self) -> Mapping[str, str]:
        if self._listener is None:
            # Only this user may enter it: the proxy holds the TLS identity.
            self._folder = tempfile.mkdtemp(prefix="bullwork-")
            self._listener = await asyncio.start_unix_server(self._serve, f"{self._folder}/amqp")
        return {_VARIABLE: f"{self._address.label}\n{self._folder}/amqp"}

    async def reset_leases(self, holder: str, lease: float) -> None:
        if (tunnel := self._tunnels.get(holder)) is not None:
            # RabbitMQ waits about a lease after the last heartbeat, so the beats last only until the next call.
            tunnel.beat_until = time.monotonic() + lease / 3
            if lease:
                tunnel.server.write(_HEARTBEAT)
            else:
                tunnel.server.close()

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
            shutil.rmtree(self._folder, ignore_errors=True)
        for tunnel in self._tunnels.values():
            tunnel.server.close()

    async def _serve(self, from_worker: asyncio.StreamReader, to_worker: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, EOFError):
                holder = (await from_worker.readline()).decode().strip()
                async with asyncio.timeout(4):
                    from_server, to_server = await dial(self._address)
                to_worker.write(b"+")
                tunnel = self._tunnels[holder] = _Tunnel(to_server)
                parts = (_pass_frames(from_worker, to_server), _pass_bytes(from_server, to_worker), _beat(tunnel))
                tasks = [asyncio.create_task(part) for part in parts]
                try:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                    to_server.close()
                    if self._tunnels.get(holder) is tunnel:
                        del self._tunnels[holder]
        finally:
            to_worker.close()


async def _beat(tunnel: _Tunnel) -> None:
    while True:
        await asyncio.sleep(_BEAT_INTERVAL)
        if time.monotonic() < tunnel.beat_until:
            tunnel.server.write(_HEARTBEAT)


async def _pass_frames(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Writes only whole frames, so that a heartbeat can be inserted at any time."""
    with suppress(OSError, EOFError):
        writer.write(await reader.readexactly(_PROTOCOL_HEADER_SIZE))
        while True:
            header = await reader.readexactly(_FRAME_HEADER_SIZE)
            writer.write(header + await reader.readexactly(int.from_bytes(header[3:]) + 1))
            await writer.drain()


async def _pass_bytes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(CHUNK):
            writer.write(chunk)
            await writer.drain()
