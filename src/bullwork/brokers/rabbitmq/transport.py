"""Puts aio-pika on a socket that bullwork can watch and cut."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import aio_pika
import aiormq
from aio_pika.abc import TimeoutType, UnderlayConnection
from aiormq.connection import TransportFactory
from yarl import URL

from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.frame_parser import Sieve

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[], Coroutine[Any, Any, Streams]]

# The library logs tracebacks for each broken connection, which bullwork reports in one line. An application's own
# use of it is on other threads, and is left alone.
for _name in ("aiormq.connection", "aiormq.channel"):
    logging.getLogger(_name).addFilter(lambda record: record.threadName != "bullwork-io")


async def dial(address: Address) -> Streams:
    return await asyncio.open_connection(address.host, address.port, ssl=address.tls)


class Socket(TransportFactory):
    def __init__(self, streams: Streams) -> None:
        self.writer = streams[1]
        self.sieve = Sieve()
        self._sifting = asyncio.create_task(self._sift(streams[0]))

    async def create(self, url: URL, **kwargs: Any) -> Streams:
        return self.sieve.rest, self.writer

    def cut(self) -> None:
        self.writer.transport.abort()

    async def _sift(self, source: asyncio.StreamReader) -> None:
        with suppress(OSError):
            await self.sieve.run(source)
        self.cut()


class _Protocol(aiormq.Connection):
    sieve: Sieve
    _suspicion = (-1, 0.0)

    @property
    def is_connection_was_stuck(self) -> bool:
        """Takes a second look. After a handler has held the GIL, the server's heartbeats are still unread."""
        if not super().is_connection_was_stuck:
            return False
        if self._suspicion[0] != self.sieve.chunks_read:
            self._suspicion = (self.sieve.chunks_read, time.monotonic())
        return time.monotonic() > self._suspicion[1] + 0.9


class _Underlay(UnderlayConnection):
    @classmethod
    async def make_connection(cls, url: URL, timeout: TimeoutType = None, **kwargs: Any) -> aiormq.Connection:
        protocol = _Protocol(url, **kwargs)
        protocol.sieve = kwargs["transport_factory"].sieve
        await protocol.connect()
        return protocol


class Connection(aio_pika.Connection):
    def __init__(self, url: URL, socket: Socket) -> None:
        super().__init__(url, client_properties={"product": "bullwork"})
        self.socket = socket

    async def connect(self, timeout: TimeoutType = None) -> None:
        self.transport = await _Underlay.connect(
            self.url, self._on_connection_close, transport_factory=self.socket, **self.kwargs
        )
        self.protocol = self.transport.connection

    @property
    def is_usable(self) -> bool:
        return not self.socket.writer.is_closing() and self.protocol.is_opened

    def __del__(self) -> None:
        """Its owner cuts the socket. The library would start to close it from whatever thread collects it."""
