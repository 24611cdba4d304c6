"""Snapshots of jobs, as users see them."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.errors import BullworkError
from bullwork.model.history import WaitingFor, waiting_for
from bullwork.model.message import ErrorInfo, Options, Reason, Record, State
from bullwork.model.plain import as_datetime, plain


class Attempt(msgspec.Struct, frozen=True):
    """One failed run of a job's handler."""

    type: str
    message: str
    traceback: str
    started_at: datetime | None
    finished_at: datetime | None
    worker: str | None


class JobInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of a job, as `job.info()` returns it. It does not change when the job does. Its times are in UTC."""

    id: str
    task: str
    queue: str
    #: The arguments as plain JSON values, or the stored bytes if they are not JSON.
    data: Any
    state: State
    #: What the handler returned, once the job has succeeded. It has the task's return type if this app knows the task,
    #: and is otherwise plain JSON values.
    value: Any = None
    #: The error with which the job ended. While the job is unfinished, this is the error of its latest failed attempt.
    error: ErrorInfo | None = None
    #: Why the job ended in `failure` or `revoked`.
    reason: Reason | None = None
    #: The dead-letter queue that keeps the job, if it is a dead letter.
    dead_letter_queue: str | None = None
    #: The latest value that the handler gave to `current().progress`.
    progress: Any = None
    priority: int | None = None
    fair_key: str | None = None
    order_key: str | None = None
    headers: dict[str, str] = {}
    #: The other options that are stored with the job, by the names that `using()` gives them.
    options: dict[str, Any] = {}
    #: How many retries the job has used.
    retries: int = 0
    #: How many times it was delivered again because its worker was lost.
    redeliveries: int = 0
    #: How many times it was put back without using a retry.
    requeues: int = 0
    #: The failed attempts, oldest first. Each has `type`, `message`, `traceback`, `worker`, `started_at` and
    #: `finished_at`.
    attempts: tuple[Attempt, ...] = ()
    enqueued_at: datetime | None = None
    #: When the job is due, or last became due, if it has been delayed.
    eta: datetime | None = None
    expires_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    #: While the job is started: the `holder` of the worker that runs it, as in `app.workers()`.
    holder: str | None = None
    #: The job has been revoked, but its handler has yet to stop.
    stop_requested: bool = False
    #: The id of the workflow that this job is a step of, if it is one.
    follow_up: str | None = None
    #: What a durable job is waiting for, while it is `scheduled` for a sleep, a step's backoff, a signal or a child.
    waiting_for: WaitingFor | None = None


def job_info(app: Runtime, record: Record) -> JobInfo:
    message, options = record.message, record.message.options
    latest = message.history[-1].error if message.history and not record.state.is_final else None
    waiting = waiting_for(record)
    try:
        value = result_value(app, message.task, record.value) if record.state is State.SUCCESS else None
    except BullworkError:
        value = plain(record.value)
    return JobInfo(
        id=message.id,
        task=message.task,
        queue=message.queue,
        data=plain(message.data),
        state=record.state,
        value=value,
        error=record.error or latest,
        reason=record.reason,
        dead_letter_queue=record.dead_letter,
        progress=plain(record.progress),
        priority=options.priority or None,
        fair_key=options.fair_key,
        order_key=options.order_key,
        headers=dict(options.headers or {}),
        options=_other_options(options),
        retries=message.retries,
        redeliveries=message.redeliveries,
        requeues=message.requeues,
        attempts=tuple(
            Attempt(
                attempt.error.type,
                attempt.error.message,
                attempt.error.traceback,
                as_datetime(attempt.started_at),
                as_datetime(attempt.finished_at),
                attempt.worker,
            )
            for attempt in message.history
        ),
        enqueued_at=as_datetime(message.enqueued_at),
        eta=waiting.until if waiting else as_datetime(message.eta),
        expires_at=as_datetime(options.expires_at),
        started_at=as_datetime(record.started_at),
        finished_at=as_datetime(record.finished_at),
        holder=message.holder if record.state is State.STARTED else None,
        stop_requested=message.revoked and record.state is State.STARTED,
        follow_up=options.workflow,
        waiting_for=waiting,
    )


def _other_options(options: Options) -> dict[str, Any]:
    stored = {
        "retries": options.max_retries,
        "backoff": options.backoff,
        "time_limit": options.time_limit,
        "lifo": options.lifo or None,
        "dedupe_key": options.dedupe_key,
        "dedupe_window": options.dedupe_window,
        "debounce": options.debounce,
        "debounce_max": options.debounce_max,
        "bull": options.native,
    }
    return {name: value for name, value in stored.items() if value is not None}


def result_value(app: Runtime, task_name: str, stored: bytes | None) -> Any:
    """A stored result in its task's return type, or as plain JSON values if this app does not know the task.

    Raises InvalidResult if it does not fit that type.
    """
    task = app.tasks.get(task_name)
    if task is None or stored is None or not task.options.store_result:
        return plain(stored)
    return task.parameters.decode_result(stored)
