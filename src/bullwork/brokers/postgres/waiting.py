"""How an idle worker learns of work: at once from a notification, and otherwise by polling."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.floors import MANY_ENTRIES, SHARE, Floors
from bullwork.brokers.postgres.keys import QueueKey
from bullwork.brokers.postgres.notifications import FIRST_PAUSE, Background
from bullwork.brokers.postgres.queue_list import QueueList
from bullwork.errors import BullworkError
from bullwork.support.bridge import cancel_and_wait, wait_for_event

_LONGEST_PAUSE = 0.5
_LONGEST_PAUSE_BETWEEN_CLAIMS = 0.1


class IdleWaiter:
    def __init__(self, client: Client, queues: Sequence[QueueKey], queue_list: QueueList, floors: Floors) -> None:
        self._client = client
        self._queue_list = queue_list
        self._floors = floors
        self._work = Background()
        self._asking: asyncio.Task[float | None] | None = None
        self._active_at = time.monotonic()
        #: Twice what the latest poll took, which keeps slow ones from using up the server.
        self._shortest_pause = FIRST_PAUSE
        #: It doubles while polls lead to claims that get nothing, as when an open transaction has locked a due job.
        self._first_pause = FIRST_PAUSE
        self._polls_resume_at = 0.0
        self._listening = ExitStack()
        channels = [queue.channel("ready") for queue in queues]
        self._listening.enter_context(client.notifications.listening(self._hear, *channels))

    def claiming(self) -> None:
        """A claim that starts now finds whatever has been heard of."""
        self._work.news.clear()

    def was_busy(self) -> None:
        self._active_at, self._first_pause = time.monotonic(), FIRST_PAUSE

    async def wait(self, timeout: float) -> None:
        polling = asyncio.create_task(self._poll())
        try:
            await wait_for_event(self._work.news, timeout)
            self._work.news.clear()
        finally:
            polling.cancel()

    async def close(self) -> None:
        self._listening.close()
        if self._asking is not None:
            await cancel_and_wait(self._asking)

    def _hear(self, payload: str | None) -> None:
        self.was_busy()
        if payload is not None:
            self._work.tell()

    async def _poll(self) -> None:
        pause = max(self._shortest_pause, self._first_pause)
        while True:
            await asyncio.sleep(pause)
            if self._asking is None or self._asking.done():
                self._asking = asyncio.create_task(self._ask())
            # Cancelling a call would cost its connection.
            due_in = await asyncio.shield(self._asking)
            pause = max(self._client.notifications.pause(self._active_at, _LONGEST_PAUSE), self._shortest_pause)
            if due_in is not None and due_in <= pause:
                break
            self._first_pause = FIRST_PAUSE
        self._first_pause = min(2 * self._first_pause, _LONGEST_PAUSE_BETWEEN_CLAIMS) if due_in <= 0 else FIRST_PAUSE
        if due_in < 0:
            self._floors.look_from_head()
        await asyncio.sleep(due_in)
        self._work.news.set()

    async def _ask(self) -> float | None:
        """The seconds until there is something to claim."""
        if (began := time.monotonic()) < self._polls_resume_at:
            return 0.0
        with suppress(BullworkError):
            [(due_in, entries_read)] = await self._client.execute(self._queue_list.poll())
            took = time.monotonic() - began
            self._shortest_pause = min(max(2 * took, FIRST_PAUSE), _LONGEST_PAUSE)
            if entries_read > MANY_ENTRIES:
                # Claims skip the dead entries, so for a while they take the place of polls.
                self._floors.cover_every_queue()
                self._polls_resume_at = began + took / SHARE
                self._shortest_pause = min(self._shortest_pause, _LONGEST_PAUSE / 2)
            return None if due_in is None else float(due_in)
        self._shortest_pause = _LONGEST_PAUSE
        return 0.0  # The claim reports the error.
