"""Expiry of results by producers, for queues whose workers are all Bull's and so delete nothing of ours."""

from __future__ import annotations

import time
from contextlib import suppress

from bullwork.brokers.redis.client import Client
from bullwork.brokers.redis.layout import milliseconds
from bullwork.errors import BrokerUnavailable

_LONGEST_BETWEEN_SWEEPS = 60.0


class ProducerSweeps:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._next: dict[str, float] = {}

    async def after_enqueue(self, base: str, ttl: float) -> None:
        """One slice, now and then. A slice is as long as a batch, so sweeping keeps up with adding."""
        if (now := time.monotonic()) < self._next.get(base, 0):
            return
        self._next[base] = now + min(ttl / 4, _LONGEST_BETWEEN_SWEEPS)
        # The jobs are stored, so nothing that happens here may fail their enqueue.
        with suppress(BrokerUnavailable):
            if await self._client.run("sweep", base, base, milliseconds(ttl), False):
                self._next[base] = now
