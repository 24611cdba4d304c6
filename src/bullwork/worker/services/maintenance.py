"""The worker's periodic work on the background loop: heartbeats, commands, and expiring results."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bullwork.brokers.contracts import Backend, Inbox
from bullwork.client import events, presence
from bullwork.client.presence import WorkerInfo
from bullwork.worker.background import RetryLoop
from bullwork.worker.services.expiry import Expiry
from bullwork.worker.settings import Settings

_MISSED_HEARTBEATS = 3


class Maintenance:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        result_ttl: float,
        describe: Callable[[], WorkerInfo],
        obey: Callable[[events.Command], None],
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._expiry = Expiry(backend, settings.queues, result_ttl)
        self._describe = describe
        self._obey = obey

    async def run(self, commands: Inbox) -> None:
        await asyncio.gather(
            RetryLoop("obey commands").repeat(lambda: self._take_command(commands)),
            RetryLoop("send heartbeats").repeat(self._beat_when_due),
            RetryLoop("forget dead workers").repeat(lambda: presence.forget_dead(self._backend), 600),
            RetryLoop("expire results").repeat(self._expiry.sweep, self._expiry.interval),
        )

    async def check_in(self) -> None:
        # The pipeline reads the store's clock without I/O, so the estimate is refreshed from here.
        await self._backend.broker.clock.now()
        valid_for = max(_MISSED_HEARTBEATS * self._settings.heartbeat_interval, 3.0)
        await presence.check_in(self._backend, self._describe(), valid_for)

    async def _beat_when_due(self) -> None:
        await asyncio.sleep(self._settings.heartbeat_interval)
        await self._beat()
        await self.check_in()

    async def _beat(self) -> None:
        worker = self._describe()
        event = events.Event("worker_heartbeat", worker.seen_at, worker.id, data=msgspec.to_builtins(worker))
        await events.announce(self._backend, [event])

    async def _take_command(self, commands: Inbox) -> None:
        # A newer bullwork may send commands that this one does not know.
        with suppress(msgspec.DecodeError):
            command = msgspec.json.decode(await commands.get(), type=events.Command)
            if command.action == "ping":
                await self._beat()
            else:
                self._obey(command)
