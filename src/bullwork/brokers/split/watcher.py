"""Wakes the callers who are waiting for jobs of a transport to end."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from bullwork.brokers.contracts import (
    Bus,
    Watch,
)
from bullwork.brokers.split.outbox import ended_channel
from bullwork.brokers.split.reading import read_texts
from bullwork.errors import BrokerUnavailable
from bullwork.support.bridge import cancel_and_wait

# A subscription that has no watches left is kept for up to this long, in case another comes.
_LINGER = 5.0


class Watcher:
    """Serves all of one loop's watches with one subscription for each queue."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._watches = defaultdict[str, dict[str, set[Watch]]](dict)
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @contextmanager
    def watching(self, queue: str, id: str) -> Iterator[Watch]:
        watches = self._watches[queue]
        watches.setdefault(id, set()).add(watch := Watch())
        if queue not in self._tasks:
            self._tasks[queue] = asyncio.create_task(self._listen(queue, watches))
        try:
            yield watch
        finally:
            watches[id].discard(watch)
            if not watches[id]:
                del watches[id]

    async def close(self) -> None:
        await cancel_and_wait(*self._tasks.values())

    async def _listen(self, queue: str, watches: dict[str, set[Watch]]) -> None:
        def wake(ids: Sequence[str]) -> None:
            for id in ids:
                for watch in watches.get(id, ()):
                    watch.set()

        try:
            while watches:
                try:
                    async with self._bus.subscribe(ended_channel(queue)) as inbox:
                        # Any of them may have finished before the subscription began.
                        wake(list(watches))
                        while watches:
                            with suppress(TimeoutError):
                                async with asyncio.timeout(_LINGER):
                                    while True:
                                        wake(read_texts(await inbox.get()))
                except BrokerUnavailable:
                    await asyncio.sleep(1)
        finally:
            del self._tasks[queue]
