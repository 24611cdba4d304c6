"""Deletes finished jobs whose time is up: on the worker's own queues, and on those that no worker serves."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from bullwork.brokers.contracts import Backend, Write
from bullwork.client import presence

# This ledger group is a lock that expires. Only the worker that creates it sweeps the unserved queues, so their cost
# does not grow with the number of workers.
_TURN = "sweeping-1"
_LONGEST_INTERVAL = 60.0


class Expiry:
    def __init__(self, backend: Backend, queues: Sequence[str], result_ttl: float) -> None:
        self._backend = backend
        self._queues = queues
        self._result_ttl = result_ttl
        self.interval = min(max(result_ttl / 4, 0.05), _LONGEST_INTERVAL)

    async def sweep(self) -> None:
        if self._backend.jobs is not None:
            await self._sweep(self._queues)
            await self._sweep(await self._unserved())

    async def _unserved(self) -> list[str]:
        """The queues that no live worker serves, or none if another worker has the turn to sweep them."""
        if not (others := set(await self._backend.broker.queues()).difference(self._queues)):
            return []
        turn = Write(_TURN, {"taken": b"1"}, expect={"taken": None}, ttl=0.9 * self.interval)
        if await self._backend.need_ledger("Expiring results").write([turn]) == [None]:
            return []
        return sorted(others.difference(*(worker.queues for worker in await presence.live_workers(self._backend))))

    async def _sweep(self, queues: Sequence[str]) -> None:
        jobs = self._backend.need_jobs("Expiring results")
        for queue in queues:
            while await jobs.sweep(queue, self._result_ttl):
                await asyncio.sleep(0.005)
