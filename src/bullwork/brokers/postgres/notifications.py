"""Receives notifications through LISTEN, on one connection for the whole process.

Not every change sends a notification, so whoever listens also polls. `pause` says how often.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import psycopg

from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.background import BackgroundTask
from bullwork.brokers.postgres.connection import Connection, ServerError
from bullwork.brokers.postgres.statements import Statement
from bullwork.brokers.slicing import grouped
from bullwork.support.bridge import PerLoop, fork_count, io_loop, wait_for_event

#: Gets a notification's payload, or None if some may have been missed. It is called on the background loop.
Callback = Callable[[str | None], None]

#: Of the transactions that commit together, only one notifies. The others have usually committed this much later.
FIRST_PAUSE = 0.002
_LONGEST_PAUSE_WITHOUT_LISTEN = 0.1
_PING_INTERVAL = 5.0


class Notifications:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._can_listen = address.can_listen
        self._callbacks: dict[Callback, tuple[str, ...]] = {}
        self._forks = fork_count()
        self._is_listening = False
        self._task = PerLoop(BackgroundTask, BackgroundTask.close)

    @contextmanager
    def listening(self, callback: Callback, *channels: str) -> Iterator[None]:
        """Calls back for each notification on the channels. Any thread may use it, but not twice at once for a
        callback.
        """
        if self._forks != fork_count():
            self._callbacks, self._forks, self._is_listening = {}, fork_count(), False
        callbacks = self._callbacks
        callbacks[callback] = channels
        if self._can_listen is not False:
            io_loop().call_soon_threadsafe(self._follow_changes)
        try:
            yield
        finally:
            del callbacks[callback]

    def pause(self, active_at: float, longest: float) -> float:
        """The seconds until the next poll. They double for as long as nothing has happened since `active_at`."""
        return min(
            max(time.monotonic() - active_at, FIRST_PAUSE),
            longest if self._is_listening else _LONGEST_PAUSE_WITHOUT_LISTEN,
        )

    async def close(self) -> None:
        await self._task.close()

    def _follow_changes(self) -> None:
        if self._callbacks:
            self._task.get().start(self._run)

    async def _run(self, wakeup: asyncio.Event) -> None:
        while self._callbacks and self._can_listen is not False:
            with suppress(ServerError, psycopg.Error, OSError):
                connection = await Connection.open(self._address)
                try:
                    # A pooler accepts LISTEN, and then sends the notifications to whoever has that session next.
                    if connection.is_pooled and self._can_listen is None:
                        self._can_listen = False
                    else:
                        await self._listen(connection, wakeup)
                    continue
                finally:
                    self._is_listening = False
                    connection.close()
            await asyncio.sleep(0.5)

    async def _listen(self, connection: Connection, wakeup: asyncio.Event) -> None:
        """Returns once nobody listens."""
        loop, reading = asyncio.get_running_loop(), ExitStack()
        served: dict[Callback, tuple[str, ...]] = {}
        by_channel: dict[str, list[Callback]] = {}

        def read() -> None:
            try:
                for channel, payload in connection.notifications():
                    for callback in by_channel.get(channel, ()):
                        callback(payload)
            except psycopg.Error:
                # The reader is removed at once, since libpq has closed the socket and another may get its number.
                reading.close()
                wakeup.set()

        while wanted := self._callbacks.copy():
            wakeup.clear()
            before, by_channel = by_channel, grouped((name, each) for each, names in wanted.items() for name in names)
            commands = [f"LISTEN {name}" for name in by_channel.keys() - before]
            commands += [f"UNLISTEN {name}" for name in before.keys() - by_channel]
            await connection.execute([Statement(command.encode()) for command in commands or ["SELECT"]])
            self._is_listening = True
            for callback in wanted.keys() - served:
                callback(None)
            served = wanted
            with reading:
                loop.add_reader(connection.fileno(), read)
                reading.callback(loop.remove_reader, connection.fileno())
                read()
                await wait_for_event(wakeup, _PING_INTERVAL)
