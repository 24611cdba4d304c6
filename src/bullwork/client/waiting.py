"""Why a job has not moved on."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime

import msgspec

from bullwork.brokers.contracts import QueueStatus
from bullwork.client import missing_workers, presence
from bullwork.client.presence import WorkerInfo
from bullwork.client.runtime import Runtime
from bullwork.model.history import waiting_for
from bullwork.model.message import Message, Record, State
from bullwork.model.plain import as_datetime

_DURABLE_WAITS = {
    "sleep": "the end of a sleep",
    "backoff": "the next attempt of step {}",
    "signal": "the signal {}",
    "child": "its child {}",
}


class WaitReason(msgspec.Struct, frozen=True):
    """One thing that a job is waiting for, as `job.why_waiting()` reports it."""

    #: A fixed word for programs to test, such as `paused`, `limit` or `no_worker`. Later releases may add kinds.
    kind: str
    #: Text to show to people after the words "Waiting for".
    text: str
    #: When this wait is expected to end, if that is known.
    until: datetime | None = None


async def why_waiting(app: Runtime, record: Record) -> list[WaitReason]:
    if record.state.is_final:
        return []
    backend, message = app.backend, record.message
    workers = await presence.live_workers(backend)
    if record.state is State.STARTED:
        return list(_while_started(message, workers))
    status = await backend.broker.status(message.queue)
    reasons = [] if record.state is State.PENDING else [await _while_delayed(app, record)]
    if status.paused:
        reasons.append(WaitReason("paused", "its queue to be resumed: it is paused"))
    available = missing_workers.available_workers(message.queue, workers)
    if not (available or await missing_workers.has_foreign_worker(backend, status)):
        reasons.append(WaitReason("no_worker", "a worker: none is known to take jobs from its queue"))
    elif available and not any(message.task in worker.tasks for worker in available):
        reasons.append(WaitReason("unknown_task", "a worker that knows its task: none of those on its queue does"))
    return reasons or [_in_queue(status, available)]


def _while_started(message: Message, workers: list[WorkerInfo]) -> Iterator[WaitReason]:
    if message.holder and not any(worker.holder == message.holder for worker in workers):
        yield WaitReason("worker_lost", "another worker to take it over: its own has stopped checking in")
    elif message.revoked:
        yield WaitReason("stopping", "its handler to stop: a stop was asked for, but it is still running")


async def _while_delayed(app: Runtime, record: Record) -> WaitReason:
    message, due = record.message, as_datetime(record.message.eta)
    if record.state is State.RETRY:
        return WaitReason("retry", "the end of its backoff", due)
    if await app.backend.need_jobs("Reading a job's state").is_held(message.queue, message.id):
        return _in_line(app, message, due)
    if wait := waiting_for(record):
        text = _DURABLE_WAITS.get(wait.kind, "{}").format(wait.name or wait.kind)
        return WaitReason("durable", text, None if wait.kind == "child" else wait.until)
    if due is None and await app.job_owner.placeholder(message.id):
        return WaitReason("workflow", "earlier steps of its workflow")
    if due is None and message.options.order_key is not None:
        return WaitReason("order_key", "an earlier job of its order key")
    if message.requeues:
        return WaitReason("offered_again", "another try: a worker did not know its task or one of its arguments", due)
    return WaitReason("scheduled", "its scheduled time", due)


def _in_line(app: Runtime, message: Message, due: datetime | None) -> WaitReason:
    """The reason for a job that is held in a line, which only limits and crash isolation do."""
    options = task.options if (task := app.tasks.get(message.task)) else None
    limits = [name for name in ("max_concurrency", "rate_limit") if options and getattr(options, name)]
    if message.redeliveries and not (limits or message.options.line):
        return WaitReason("isolation", "a turn to run apart: it was running when workers died")
    return WaitReason("limit", f"room under its task's {' or '.join(limits) or 'limit'}", due)


def _in_queue(status: QueueStatus, available: list[WorkerInfo]) -> WaitReason:
    if available and status.counts.get(State.STARTED, 0) >= sum(worker.concurrency for worker in available):
        return WaitReason("busy", "a free slot: every worker on its queue is busy")
    return WaitReason("queued", "its turn in the queue")
