"""Finds out that no worker serves a queue, and tells a caller who waits for a result."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from bullwork.brokers.contracts import Backend, Broker, Feature, QueueStatus
from bullwork.client import presence, running
from bullwork.client.presence import WorkerInfo
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import State
from bullwork.support import clock

log = logging.getLogger("bullwork")

#: A worker that was started at the same moment as the caller has checked in by then.
WARN_AFTER = 3.0
# A hint must not make a timeout much later.
_LONGEST_LOOK = 1.0
_RUNNING_JOBS_READ = 20
_FIX = "Start one for that queue, and check that it has the same URL and namespace."

# When each queue is next worth a look, so that a thousand waiters make one look and one warning.
_next_look: WeakKeyDictionary[Broker, dict[str, float]] = WeakKeyDictionary()


def takers(queue: str, workers: Sequence[WorkerInfo]) -> list[WorkerInfo]:
    return [worker for worker in workers if queue in worker.queues and not worker.draining]


async def has_foreign_worker(backend: Backend, status: QueueStatus) -> bool:
    """Node's workers do not check in, but they show in the jobs that they have started, which name no holder."""
    if Feature.BULL not in backend.features or not status.counts.get(State.STARTED):
        return False
    started = await running.longest_running(backend, status.name, _RUNNING_JOBS_READ)
    # With none left, they have just finished, so someone is at work.
    return not started or any(record.message.holder is None for record in started)


async def hint(backend: Backend, queue: str) -> str:
    """A text that says that the queue has no worker. It is empty if the queue has one, or if the store cannot tell.
    Needs a loop."""
    with suppress(TimeoutError, BrokerUnavailable):
        async with asyncio.timeout(_LONGEST_LOOK):
            if any(queue in worker.queues for worker in await presence.live_workers(backend)):
                return ""
            if not await has_foreign_worker(backend, await backend.broker.status(queue)):
                return f"Is a worker running on queue {queue!r}? None is serving it on {backend.label}. {_FIX}"
    return ""


async def warn_once(backend: Backend, queue: str) -> None:
    """Needs a loop. Logs the hint, once in this process for each queue."""
    next_look = _next_look.setdefault(backend.broker, {})
    if clock.monotonic() >= next_look.get(queue, 0):
        next_look[queue] = clock.monotonic() + WARN_AFTER
        # A slow look may have been overtaken by the next one.
        if (text := await hint(backend, queue)) and next_look[queue] != math.inf:
            next_look[queue] = math.inf
            log.warning("Still waiting for a result. %s", text)
