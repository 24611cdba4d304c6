"""Adds the next occurrence of each of Bull's repeatable jobs that a worker claims."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from bullwork.brokers.redis.bull import repeat
from bullwork.brokers.redis.calls import run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import Message


class Occurrences:
    """A repeatable job must not be settled while its next occurrence is owed. If the worker dies first, the job is
    redelivered, and the worker that then claims it adds the occurrence."""

    def __init__(self, client: Client) -> None:
        self._client = client
        #: By queue and id, each claimed job with no successor yet, with its stored fields and the time of its claim.
        self.owed: dict[tuple[str, str], tuple[Message, Any, float]] = {}

    async def follow(self, deliveries: Sequence[Message], stored: Sequence[Any]) -> None:
        for message, fields in zip(deliveries, stored, strict=True):
            if message.id.startswith("repeat:"):
                # A copy, because the worker changes the counters of the one that it runs.
                self.owed[message.queue, message.id] = (copy.copy(message), fields, self._client.clock.estimate())
        # The claimed jobs must reach the worker in any case, and the next exchange tries again.
        # An OSError means that a time zone's file cannot be opened just now.
        with suppress(BrokerUnavailable, OSError):
            await self.add_owed()

    async def add_owed(self) -> None:
        for (queue, id), claimed in list(self.owed.items()):
            if occurrence := repeat.next_occurrence(*claimed):
                await run_on_queue(self._client, "repeat", self._client.base(queue), occurrence)
            self.owed.pop((queue, id), None)
