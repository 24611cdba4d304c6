"""Finds out that no worker serves a queue, and tells a caller who waits for a result."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from bullwork.brokers.contracts import Backend, Broker, Feature, QueueStatus
from bullwork.client import presence, running
from bullwork.client.presence import WorkerInfo
from bullwork.errors import BrokerUnavailable
from bullwork.model.message import State
from bullwork.support import clock, native
from bullwork.support.bridge import is_on_a_loop

log = logging.getLogger("bullwork")

#: Seconds before the warning. A worker that was started together with the caller has sent a heartbeat by then.
WARN_AFTER = 3.0
# The longest that a look for workers may take, since it delays the caller's TimeoutError.
_LONGEST_LOOK = 1.0
_RUNNING_JOBS_READ = 20
_FIX = "Start one for that queue, and check that it has the same URL and namespace."
_SANDBOX_FIX = "In a Sandbox, jobs run only when you call sandbox.drain() or `await sandbox.adrain()`. Do that first."

# When each queue may next be checked, so that a thousand waiters make only one check and one warning.
_next_look: WeakKeyDictionary[Broker, dict[str, float]] = WeakKeyDictionary()


def available_workers(queue: str, workers: Sequence[WorkerInfo]) -> list[WorkerInfo]:
    return [worker for worker in workers if queue in worker.queues and not worker.draining]


def time_to_wait(backend: Backend, timeout: float | None) -> float | None:
    """The timeout, or 0 in a sandbox that nothing else could drain meanwhile. Call this in the waiter's own thread."""
    return 0 if backend.is_sandbox and _is_only_caller() else timeout


def _is_only_caller() -> bool:
    # Greenlets cannot be listed. bullwork's own threads act only for some other thread or task.
    if native.gevent() or (is_on_a_loop() and asyncio.all_tasks() - {asyncio.current_task()}):
        return False
    others = set(threading.enumerate()) - {threading.current_thread()}
    return all(thread.name.startswith("bullwork-") for thread in others)


async def has_foreign_worker(backend: Backend, status: QueueStatus) -> bool:
    """Whether one of Node's workers serves the queue.

    They send no heartbeats, but the jobs that they have started name no holder, and so give them away.
    """
    if Feature.BULL not in backend.features or not status.counts.get(State.STARTED):
        return False
    started = await running.longest_running(backend, status.name, _RUNNING_JOBS_READ)
    # If no started job is left, they have only just finished, so some worker is there.
    return not started or any(record.message.holder is None for record in started)


async def hint(backend: Backend, queue: str) -> str:
    """Sentences which say that the queue has no worker. Needs a running event loop.

    Returns an empty string if the queue has a worker, or if the store cannot tell.
    """
    with suppress(TimeoutError, BrokerUnavailable):
        async with asyncio.timeout(_LONGEST_LOOK):
            if any(queue in worker.queues for worker in await presence.live_workers(backend)):
                return ""
            if backend.is_sandbox:
                return _SANDBOX_FIX
            if not await has_foreign_worker(backend, await backend.broker.status(queue)):
                return f"Is a worker running on queue {queue!r}? None is serving it on {backend.label}. {_FIX}"
    return ""


async def warn_once(backend: Backend, queue: str) -> None:
    """Logs the hint, at most once in this process for each queue. Needs a running event loop."""
    next_look = _next_look.setdefault(backend.broker, {})
    if clock.monotonic() >= next_look.get(queue, 0):
        next_look[queue] = clock.monotonic() + WARN_AFTER
        # If this check was slow, a later one may have logged the warning already.
        if (text := await hint(backend, queue)) and next_look[queue] != math.inf:
            next_look[queue] = math.inf
            log.warning("Still waiting for a result. %s", text)
