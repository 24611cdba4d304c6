"""What someone on call should look at."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence

import msgspec

from bullwork.admin.operations import Admin
from bullwork.brokers.contracts import Backend, QueueStatus
from bullwork.client import missing_workers, presence
from bullwork.client.presence import WorkerInfo
from bullwork.client.runtime import Runtime
from bullwork.model.message import WAITING_STATES, State
from bullwork.stats import store
from bullwork.support.words import counted

LONG_WAIT = 300.0
#: Node's workers send no heartbeats, so a queue is not reported to lack a worker until a job has waited this long.
NEW_FOR = 10.0
_FAILURES_IN_A_ROW = 3
_MOST_SERIOUS_FIRST = ("no_worker", "failing", "dead_letters", "paused", "long_wait")


class Alert(msgspec.Struct, frozen=True):
    #: `no_worker`, `failing`, `dead_letters`, `paused` or `long_wait`. Later releases may add kinds.
    kind: str
    queue: str
    #: The rest of a sentence that starts with the task's name, or with the queue's name if there is no task.
    text: str
    task: str | None = None

    def __str__(self) -> str:
        return f"{self.task or self.queue} {self.text}"


async def of_all_queues(app: Runtime) -> list[Alert]:
    admin = Admin(app)
    statuses = await admin.statuses(await admin.queue_names())
    return await find(app, statuses, await presence.live_workers(app.backend))


async def find(app: Runtime, statuses: Sequence[QueueStatus], workers: Sequence[WorkerInfo]) -> list[Alert]:
    """Every alert, the most serious first."""
    found = [alert for status in statuses async for alert in _of_queue(app.backend, status, workers)]
    unfinished = {each.name for each in statuses if any(map(each.counts.get, (*WAITING_STATES, State.STARTED)))}
    if unfinished:
        found += [alert for alert in await _failing_tasks(app.backend) if alert.queue in unfinished]
    return sorted(found, key=lambda alert: _MOST_SERIOUS_FIRST.index(alert.kind))


async def _of_queue(backend: Backend, status: QueueStatus, workers: Sequence[WorkerInfo]) -> AsyncIterator[Alert]:
    name, pending = status.name, status.counts.get(State.PENDING, 0)
    age = None if status.waiting_since is None else time.time() - status.waiting_since
    if stranded := await _stranded(backend, status, workers, age):
        yield Alert("no_worker", name, f"has {', '.join(stranded)} and no known worker")
    if status.dead_letters:
        yield Alert("dead_letters", name, f"has {counted(status.dead_letters, 'dead letter')}")
    if status.paused:
        yield Alert("paused", name, f"is paused, with {counted(pending, 'job')} pending")
    elif not stranded and age is not None and age > LONG_WAIT:
        yield Alert("long_wait", name, f"has a job that has waited {counted(int(age // 60), 'minute')}")


async def _stranded(
    backend: Backend, status: QueueStatus, workers: Sequence[WorkerInfo], age: float | None
) -> list[str]:
    """Describes the queue's jobs that need a worker, if it has none."""
    if missing_workers.available_workers(status.name, workers):
        return []
    # A worker that is draining still finishes what it has started.
    has_draining_worker = any(status.name in worker.queues for worker in workers)
    lost = 0 if has_draining_worker else status.counts.get(State.STARTED, 0)
    pending, retry = (0 if status.paused else status.counts.get(state, 0) for state in (State.PENDING, State.RETRY))
    if not (lost or retry or (pending and (age is None or age >= NEW_FOR))):
        return []
    if await missing_workers.has_foreign_worker(backend, status):
        return []
    counts = {"left in mid-run": lost, "pending": pending, "to retry": retry}
    return [f"{counted(count, 'job')} {what}" for what, count in counts.items() if count]


async def _failing_tasks(backend: Backend) -> list[Alert]:
    """Tasks that are being retried with no success. They make no dead letter until their retries run out."""
    if backend.ledger is None:
        return []
    _, buckets = await store.read_ring(backend.ledger, store.TASK_RINGS["hour"])
    failures, retried, succeeded = Counter[str](), set[str](), set[str]()
    for bucket in reversed(buckets):
        for row in bucket.rows.keys() - succeeded:
            tally = store.read_tally(bucket.rows[row])
            if tally.success:
                succeeded.add(row)
                continue
            failures[row] += tally.retry + tally.failure
            if tally.retry:
                retried.add(row)
    return [
        Alert("failing", queue, f"has failed its last {failures[row]:,} attempts", task)
        for row in sorted(retried)
        if failures[row] >= _FAILURES_IN_A_ROW
        for queue, task in [store.queue_and_task(row)]
    ]
