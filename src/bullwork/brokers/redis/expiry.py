"""How long finished jobs are kept. sweep.lua explains the rules."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from bullwork.brokers.redis.bull.layout import milliseconds
from bullwork.brokers.redis.calls import run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.registry import Registry
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import DEFAULT_RESULT_TTL

_LONGEST_BETWEEN_SWEEPS = 60.0


class Expiry:
    def __init__(self, client: Client, registry: Registry, result_ttl: Callable[[], float | None]) -> None:
        self._client = client
        self._registry = registry
        self._result_ttl = result_ttl
        self._next: dict[str, float] = {}
        #: The queues that this process takes jobs from.
        self.served: set[str] = set()

    @property
    def promise(self) -> str:
        """For how many milliseconds a job that this process ends is kept."""
        return str(milliseconds(self._result_ttl() or DEFAULT_RESULT_TTL))

    async def sweep(self, queue: str, ttl: float) -> bool:
        if queue in self._registry.foreign:
            # It has no jobs of ours, and its keys may only look like a queue's.
            return False
        return await self._sweep(self._client.base(queue), ttl, "worker" if queue in self.served else "outsider")

    async def after_enqueue(self, base: str) -> None:
        """Producers sweep too, since the queue's workers may all be Bull's, which delete nothing of ours.

        Now and then they sweep one slice. A slice has as many jobs as the largest enqueue, so sweeping keeps up.
        """
        if (now := time.monotonic()) < self._next.get(base, 0) or (ttl := self._result_ttl()) is None:
            return
        self._next[base] = now + min(ttl / 4, _LONGEST_BETWEEN_SWEEPS)
        # The jobs are stored, so nothing that happens here may fail their enqueue.
        with suppress(BrokerUnavailable):
            if await self._sweep(base, ttl, "producer"):
                self._next[base] = now

    async def _sweep(self, base: str, ttl: float, role: str) -> bool:
        return bool(await run_on_queue(self._client, "sweep", base, milliseconds(ttl), role))
