"""Keeps the leases of held jobs alive, and takes back those of dead workers. Runs on the background loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from bullwork.brokers.contracts import Consumer
from bullwork.worker.background import RetryLoop
from bullwork.worker.run import Interruption, Run
from bullwork.worker.settings import Settings

# After an outage, owners need this long to reconnect and renew before other workers may take their jobs.
_SHORTEST_GRACE = 0.5


class Leases:
    def __init__(
        self,
        consumer: Consumer,
        settings: Settings,
        held: set[Run],
        interrupt: Callable[[Run, Interruption], None],
    ) -> None:
        self._consumer = consumer
        self._settings = settings
        self._held = held
        self._interrupt = interrupt
        #: When the latest successful renewal began, on the monotonic clock.
        self.renewed_at = time.monotonic()
        self.recovery = RetryLoop("look for jobs of dead workers")
        #: How many expired leases are still in their grace period. It is None before the first check.
        self.expired: int | None = None

    async def run(self) -> None:
        await asyncio.gather(
            RetryLoop("renew leases").repeat(self._renew, self._settings.renewal_interval),
            self.recovery.repeat(self._recover, self._settings.recovery_interval),
        )

    async def _renew(self) -> None:
        began = time.monotonic()
        if runs := {id(run.message): run for run in self._held.copy()}:
            renewal = await self._consumer.renew([run.message for run in runs.values()])
            for message in renewal.lost:
                self._interrupt(runs[id(message)], Interruption.LOST_LEASE)
            for message in renewal.revoked:
                self._interrupt(runs[id(message)], Interruption.REVOKE)
        self.renewed_at = began

    async def _recover(self) -> None:
        settings = self._settings
        # After an outage or a freeze, renew first. Otherwise this worker would recover its own jobs as if it had died.
        if time.monotonic() - self.renewed_at > settings.visibility_timeout:
            await self._renew()
        self.expired = await self._consumer.recover(max(0.9 * settings.recovery_interval, _SHORTEST_GRACE))
