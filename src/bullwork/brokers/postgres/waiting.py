"""How an idle worker learns of work: at once from a notification, and otherwise by polling."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from bullwork.brokers.postgres.background import BackgroundTask
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.floors import MANY_ENTRIES, PROBE_SHARE, Floors
from bullwork.brokers.postgres.names import QueueKey
from bullwork.brokers.postgres.notifications import FIRST_PAUSE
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
        self._work = BackgroundTask()
        self._poll_call: asyncio.Task[float | None] | None = None
        self._active_at = time.monotonic()
        #: This is twice what the latest poll took, so that slow polls do not keep the server busy.
        self._shortest_pause = FIRST_PAUSE
        #: The pause before a wait's first poll. It doubles while polls lead to claims that get nothing, as when an open
        #: transaction has locked a job that is due.
        self._first_pause = FIRST_PAUSE
        self._polls_resume_at = 0.0
        self._listening = ExitStack()
        channels = [queue.channel("ready") for queue in queues]
        self._listening.enter_context(client.notifications.listening(self._on_notification, *channels))

    def claiming(self) -> None:
        """Forgets the notifications so far, since the claim that is starting will find their jobs."""
        self._work.wakeup.clear()

    def was_busy(self) -> None:
        self._active_at, self._first_pause = time.monotonic(), FIRST_PAUSE

    async def wait(self, timeout: float) -> None:
        polling = asyncio.create_task(self._poll())
        try:
            await wait_for_event(self._work.wakeup, timeout)
            self._work.wakeup.clear()
        finally:
            polling.cancel()

    async def close(self) -> None:
        self._listening.close()
        if self._poll_call is not None:
            await cancel_and_wait(self._poll_call)

    def _on_notification(self, payload: str | None) -> None:
        self.was_busy()
        if payload is not None:
            self._work.wake()

    async def _poll(self) -> None:
        pause = max(self._shortest_pause, self._first_pause)
        while True:
            await asyncio.sleep(pause)
            if self._poll_call is None or self._poll_call.done():
                self._poll_call = asyncio.create_task(self._seconds_until_work())
            # The call is shielded, since cancelling it would close its connection.
            due_in = await asyncio.shield(self._poll_call)
            pause = max(self._client.notifications.pause(self._active_at, _LONGEST_PAUSE), self._shortest_pause)
            if due_in is not None and due_in <= pause:
                break
            self._first_pause = FIRST_PAUSE
        self._first_pause = min(2 * self._first_pause, _LONGEST_PAUSE_BETWEEN_CLAIMS) if due_in <= 0 else FIRST_PAUSE
        # There is work that no claim has found yet, so it may lie below a floor.
        if due_in < 0:
            self._floors.look_from_head()
        await asyncio.sleep(due_in)
        self._work.wakeup.set()

    async def _seconds_until_work(self) -> float | None:
        """Polls once. Returns None if no work is in sight."""
        if (began := time.monotonic()) < self._polls_resume_at:
            return 0.0
        with suppress(BullworkError):
            due_in, entries_read = await self._queue_list.poll(self._client)
            took = time.monotonic() - began
            self._shortest_pause = min(max(2 * took, FIRST_PAUSE), _LONGEST_PAUSE)
            if entries_read > MANY_ENTRIES:
                # Claims skip the dead entries, so for a while they take the place of polls.
                self._floors.cover_every_queue()
                self._polls_resume_at = began + took / PROBE_SHARE
                self._shortest_pause = min(self._shortest_pause, _LONGEST_PAUSE / 2)
            return due_in
        self._shortest_pause = _LONGEST_PAUSE
        return 0.0  # The claim reports the error.
