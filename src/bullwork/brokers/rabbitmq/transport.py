"""Runs pika on a pair of asyncio streams, through its interface for I/O services.

Left to itself, pika connects only by TCP, which would shut out the heartbeat proxy, and it cannot be made to drop a
connection whose server has stopped answering.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from pika.adapters.utils.nbio_interface import AbstractIOServices, AbstractStreamProtocol, AbstractStreamTransport

from bullwork.brokers.rabbitmq.address import Address

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[], Coroutine[Any, Any, Streams]]

CHUNK = 256 * 1024


async def dial(address: Address) -> Streams:
    return await asyncio.open_connection(address.host, address.port, ssl=address.tls)


class StreamTransport(AbstractStreamTransport):
    def __init__(self, streams: Streams) -> None:
        self._reader, self._writer = streams
        self._unsent: list[bytes] = []
        self._is_aborted = False

    def start(self, protocol: AbstractStreamProtocol) -> None:
        self._protocol = protocol
        protocol.connection_made(self)
        self._reading = asyncio.create_task(self._read())

    def write(self, data: bytes) -> None:
        """A message is three writes, so those of one turn of the loop are sent together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(data)

    def abort(self) -> None:
        self._is_aborted = True
        self._writer.transport.abort()

    def is_closing(self) -> bool:
        return self._writer.is_closing()

    def get_protocol(self) -> AbstractStreamProtocol:
        return self._protocol

    def get_write_buffer_size(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def cut(self) -> None:
        """Ends the connection as a network fault would. Only pika may call `abort`, which reports no error to it."""
        self._reader.set_exception(ConnectionAbortedError("the connection was closed"))
        self._writer.transport.abort()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if not self.is_closing():
            self._writer.write(b"".join(unsent))

    async def _read(self) -> None:
        error: Exception = ConnectionResetError("the server closed the connection")
        try:
            while not self._is_aborted and (chunk := await self._reader.read(CHUNK)):
                self._protocol.data_received(chunk)
        except Exception as raised:
            error = raised
        self._writer.transport.abort()
        self._protocol.connection_lost(None if self._is_aborted else error)


class IOServices(AbstractIOServices):
    """The transport is connected already, so each step of connecting succeeds at once."""

    def __init__(self, transport: StreamTransport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()

    def getaddrinfo(self, host: str, port: int, on_done: Callable[..., None], *_: Any, **__: Any) -> Any:
        return self._loop.call_soon(on_done, [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))])

    def connect_socket(self, sock: socket.socket, resolved_addr: Any, on_done: Callable[..., None]) -> Any:
        return self._loop.call_soon(on_done, None)

    def create_streaming_connection(
        self, protocol_factory: Any, sock: socket.socket, on_done: Callable[..., None], *_: Any, **__: Any
    ) -> Any:
        def start() -> None:
            self._transport.start(protocol := protocol_factory())
            on_done((self._transport, protocol))

        sock.close()
        return self._loop.call_soon(start)

    def call_later(self, delay: float, callback: Callable[..., None]) -> Any:
        async def call() -> None:
            await asyncio.sleep(delay)
            # After a handler has held the GIL, the server's heartbeats are still unread, and pika would take it for
            # dead. One turn of the loop receives them, and the next passes them on.
            for _ in range(2):
                await asyncio.sleep(0)
            callback()

        return self._loop.create_task(call())

    def add_callback_threadsafe(self, callback: Callable[..., None]) -> None:
        self._loop.call_soon_threadsafe(callback)

    def get_native_ioloop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def run(self) -> None:
        """The loop is not pika's to run, stop or close."""

    stop = close = run
