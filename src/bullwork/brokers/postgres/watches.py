"""Tells callers when their jobs have ended. One query checks all of an event loop's watches."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from bullwork.brokers.contracts import Watch
from bullwork.brokers.postgres.background import BackgroundTask
from bullwork.brokers.postgres.bus import RENEW_LISTENING_EVERY
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.names import QueueKey
from bullwork.brokers.postgres.statements import unescaped
from bullwork.errors import BullworkError
from bullwork.support.bridge import wait_for_event

_LONGEST_PAUSE = 0.5
# The task goes on listening for this long after its last watch, since the next one usually follows soon.
_LINGER = 5.0
# On a busy queue, the task pauses between checks for a tenth of the newest watch's age, but for no longer than this.
_LONGEST_GAP = 0.05


class Watches(BackgroundTask):
    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self._watched: dict[Watch, tuple[QueueKey, str]] = {}
        self._added_at = self._heard_at = 0.0

    @contextmanager
    def watch(self, queue: QueueKey, id: str) -> Iterator[Watch]:
        watch = Watch()
        self._watched[watch] = (queue, queue.prefix + id)
        self._added_at = time.monotonic()
        self.start(self._run)
        try:
            yield watch
        finally:
            del self._watched[watch]

    def _on_notification(self, payload: str | None) -> None:
        self._heard_at = time.monotonic()
        if self._watched:
            self.wake()

    async def _run(self, wakeup: asyncio.Event) -> None:
        queues: set[QueueKey] = set()
        renew_at = 0.0
        with ExitStack() as listening:
            while self._watched or await wait_for_event(wakeup, _LINGER) or self._watched:
                wakeup.clear()
                began, wanted = time.monotonic(), {queue for queue, _ in self._watched.values()}
                with suppress(BullworkError):
                    if wanted and (began > renew_at or not wanted <= queues):
                        # Workers announce endings only on queues that someone says they listen to.
                        wanted |= queues if began <= renew_at else set()
                        await self._client.call("listen", [queue.prefix for queue in wanted])
                        queues, renew_at = wanted, began + RENEW_LISTENING_EVERY
                        listening.close()
                        channels = [queue.channel("ended") for queue in queues]
                        listening.enter_context(self._client.notifications.listening(self._on_notification, *channels))
                    await self._check()
                # With thousands of watches, spend at most a fifth of the time on them.
                spent = time.monotonic() - began if len(self._watched) > 100 else 0
                if (gap := max(4 * spent, min((began - self._added_at) / 10, _LONGEST_GAP))) > 0.001:
                    await asyncio.sleep(min(gap, _LONGEST_PAUSE))
                pause = self._client.notifications.pause(max(self._added_at, self._heard_at), _LONGEST_PAUSE)
                await wait_for_event(wakeup, pause)

    async def _check(self) -> None:
        if watched := [(watch, key) for watch, (_, key) in self._watched.items()]:
            ended = {unescaped(key) for key in await self._client.column("inactive", [key for _, key in watched])}
            for watch, key in watched:
                if key in ended:
                    watch.set()
