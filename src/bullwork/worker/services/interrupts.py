"""Carries revokes and lost leases from the background loop to the jobs that they concern."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from bullwork.model.message import Message
from bullwork.support.bridge import call_soon_on
from bullwork.worker.run import Interruption, Run

# A revoke can overtake the reply to the claim of its job.
_REMEMBER_REVOKES = 5.0


class Interrupts:
    def __init__(self, held: set[Run], stop_handler: Callable[[Run, Interruption], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._held = held
        self._stop_handler = stop_handler
        self.early_revokes: set[tuple[str, str]] = set()

    def interrupt(self, run: Run, why: Interruption) -> None:
        """From any thread. The flag is set at once, since a handler that blocks the loop may watch it."""
        if run.outcome is None:
            run.flag(why)
            call_soon_on(self._loop, self._stop_handler, run, why)

    def revoke(self, queue: str, id: str) -> None:
        """From any thread."""
        if not self._revoke_held(queue, id):
            call_soon_on(self._loop, self._remember_revoke, queue, id)

    def apply_early_revokes(self, messages: Sequence[Message]) -> None:
        for message in messages:
            if (message.queue, message.id) in self.early_revokes:
                message.revoked = True

    def _revoke_held(self, queue: str, id: str) -> bool:
        runs = [run for run in self._held.copy() if run.id == id and run.queue == queue]
        for run in runs:
            self.interrupt(run, Interruption.REVOKE)
        return bool(runs)

    def _remember_revoke(self, queue: str, id: str) -> None:
        if not self._revoke_held(queue, id):
            self.early_revokes.add((queue, id))
            self._loop.call_later(_REMEMBER_REVOKES, self.early_revokes.discard, (queue, id))
