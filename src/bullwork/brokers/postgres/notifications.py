"""Hearing of changes by LISTEN, on one connection for the whole process, and polling for those that go unheard."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psycopg

from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.link import Link, ServerError
from bullwork.brokers.postgres.statements import Statement
from bullwork.brokers.slicing import grouped
from bullwork.support.bridge import PerLoop, call_soon_on, cancel_and_wait, fork_count, io_loop, wait_for_event

#: Gets a notification's payload, or None if some may have been missed. It is called on the background loop.
Callback = Callable[[str | None], None]

#: What a silent transaction commits beside one that notifies is usually there this soon.
FIRST_PAUSE = 0.002
_LONGEST_PAUSE_UNHEARD = 0.1
_PING_INTERVAL = 5.0


class Notifications:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._can_listen = address.can_listen
        self._callbacks: dict[Callback, tuple[str, ...]] = {}
        self._forks = fork_count()
        self._is_live = False
        self._task = PerLoop(Background, Background.close)

    @contextmanager
    def listening(self, callback: Callback, *channels: str) -> Iterator[None]:
        """For any thread. A callback listens in one such block at a time."""
        if self._forks != fork_count():
            self._callbacks, self._forks, self._is_live = {}, fork_count(), False
        callbacks = self._callbacks
        callbacks[callback] = channels
        if self._can_listen is not False:
            io_loop().call_soon_threadsafe(self._follow_changes)
        try:
            yield
        finally:
            del callbacks[callback]

    def pause(self, active_at: float, longest: float) -> float:
        """How long to wait before the next poll. It doubles for as long as nothing has happened since `active_at`."""
        return min(max(time.monotonic() - active_at, FIRST_PAUSE), longest if self._is_live else _LONGEST_PAUSE_UNHEARD)

    async def close(self) -> None:
        await self._task.close()

    def _follow_changes(self) -> None:
        if self._callbacks:
            self._task.get().start(self._run)

    async def _run(self, news: asyncio.Event) -> None:
        while self._callbacks and self._can_listen is not False:
            with suppress(ServerError, psycopg.Error, OSError):
                link = await Link.open(self._address)
                try:
                    # A pooler accepts LISTEN, and then sends the notifications to whoever has that session next.
                    if link.is_pooled and self._can_listen is None:
                        self._can_listen = False
                    else:
                        await self._listen(link, news)
                    continue
                finally:
                    self._is_live = False
                    link.close()
            await asyncio.sleep(0.5)

    async def _listen(self, link: Link, news: asyncio.Event) -> None:
        """Returns once nobody listens."""
        loop, reading = asyncio.get_running_loop(), ExitStack()
        served: dict[Callback, tuple[str, ...]] = {}
        by_channel: dict[str, list[Callback]] = {}

        def read() -> None:
            try:
                for channel, payload in link.notifications():
                    for callback in by_channel.get(channel, ()):
                        callback(payload)
            except psycopg.Error:
                # At once, since libpq has closed the socket, and the next one may get its number.
                reading.close()
                news.set()

        while wanted := self._callbacks.copy():
            news.clear()
            before, by_channel = by_channel, grouped((name, each) for each, names in wanted.items() for name in names)
            commands = [f"LISTEN {name}" for name in by_channel.keys() - before]
            commands += [f"UNLISTEN {name}" for name in before.keys() - by_channel]
            await link.ask([Statement(command.encode()) for command in commands or ["SELECT"]])
            self._is_live = True
            for callback in wanted.keys() - served:
                callback(None)
            served = wanted
            with reading:
                loop.add_reader(link.fileno(), read)
                reading.callback(loop.remove_reader, link.fileno())
                read()
                await wait_for_event(news, _PING_INTERVAL)


class Background:
    """A task of one loop that runs while it has work, and is told when there is more."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None

    def start(self, run: Callable[[asyncio.Event], Coroutine[Any, Any, None]]) -> None:
        self.news.set()
        if self._task is None or self._task.done():
            self._task = self._loop.create_task(run(self.news))

    def tell(self) -> None:
        """For any thread."""
        if not self.news.is_set():
            call_soon_on(self._loop, self.news.set)

    async def close(self) -> None:
        if self._task is not None:
            await cancel_and_wait(self._task)
