"""Carries revokes and lost leases from the background loop to the jobs that they concern."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from bullwork.brokers.contracts import StoreClock
from bullwork.model.message import Message
from bullwork.support.bridge import call_soon_on
from bullwork.worker.run import Interruption, Run

# A revoke can arrive before the reply to the claim of its job, so it is remembered for this long.
_REMEMBER_REVOKES = 5.0


class Interrupts:
    def __init__(self, held: set[Run], stop_handler: Callable[[Run, Interruption], None], clock: StoreClock) -> None:
        self._loop = asyncio.get_running_loop()
        self._held = held
        self._stop_handler = stop_handler
        self._clock = clock
        #: The revokes of jobs that this worker did not hold. By queue and id, when each arrived on the store's clock.
        self.early_revokes: dict[tuple[str, str], float] = {}

    def interrupt(self, run: Run, why: Interruption) -> None:
        """Any thread may call it. The flag is set at once, since a handler that blocks the loop may watch it."""
        if run.outcome is None:
            run.flag(why)
            call_soon_on(self._loop, self._stop_handler, run, why)

    def revoke(self, queue: str, id: str) -> None:
        """Any thread may call it."""
        if not self._revoke_held(queue, id):
            call_soon_on(self._loop, self._remember_revoke, queue, id)

    def apply_early_revokes(self, messages: Sequence[Message]) -> None:
        for message in messages:
            revoked_at = self.early_revokes.get((message.queue, message.id))
            # A job that was enqueued after the revoke is another job, which has reused the id.
            if revoked_at is not None and message.enqueued_at <= revoked_at:
                message.revoked = True

    def _revoke_held(self, queue: str, id: str) -> bool:
        runs = [run for run in self._held.copy() if run.id == id and run.queue == queue]
        for run in runs:
            self.interrupt(run, Interruption.REVOKE)
        return bool(runs)

    def _remember_revoke(self, queue: str, id: str) -> None:
        if not self._revoke_held(queue, id):
            self.early_revokes[queue, id] = self._clock.estimate()
            self._loop.call_later(_REMEMBER_REVOKES, self.early_revokes.pop, (queue, id), None)
