"""bullwork: a typed, asyncio task queue on SQLite, PostgreSQL, Redis or RabbitMQ."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bullwork.errors import (
    BrokerRefused,
    BrokerUnavailable,
    BullworkError,
    DurableError,
    IncompatibleStore,
    InvalidArguments,
    InvalidOption,
    InvalidResult,
    JobConflict,
    JobFailed,
    JobFinished,
    JobNotFound,
    JobRevoked,
    JobTimeout,
    NoCurrentJob,
    ScheduleNotFound,
    SignalTimeout,
    StepFailed,
    TimeLimitExceeded,
    Unsupported,
)
from bullwork.support import exports

if TYPE_CHECKING:
    from bullwork.admin.alerts import Alert
    from bullwork.admin.dead_groups import DeadLetterGroup
    from bullwork.app import App
    from bullwork.client.enqueue_middleware import NewJob
    from bullwork.client.events import Event
    from bullwork.client.history import HistoryEntry
    from bullwork.client.info import JobInfo
    from bullwork.client.job import Job
    from bullwork.client.presence import WorkerInfo
    from bullwork.client.queue import Queue
    from bullwork.client.waiting import WaitReason
    from bullwork.durable import Step
    from bullwork.model.context import Current, current
    from bullwork.model.failure import Failure
    from bullwork.model.history import WaitingFor
    from bullwork.model.message import ErrorInfo, Reason, State
    from bullwork.model.retry import Backoff, Reject, Retry
    from bullwork.model.signals import Signal
    from bullwork.schedule import ScheduleInfo
    from bullwork.task import Task
    from bullwork.worker.worker import Worker
    from bullwork.workflow import Signature, Workflow, WorkflowInfo, chain, chord, group

__all__ = [
    "Alert", "App", "Backoff", "BrokerRefused", "BrokerUnavailable", "BullworkError", "Current", "DeadLetterGroup",
    "DurableError", "ErrorInfo", "Event", "Failure", "HistoryEntry", "IncompatibleStore", "InvalidArguments",
    "InvalidOption", "InvalidResult", "Job", "JobConflict", "JobFailed", "JobFinished", "JobInfo", "JobNotFound",
    "JobRevoked", "JobTimeout", "NewJob", "NoCurrentJob", "Queue", "Reason", "Reject", "Retry", "ScheduleInfo",
    "ScheduleNotFound", "Signal", "SignalTimeout", "Signature", "State", "Step", "StepFailed", "Task",
    "TimeLimitExceeded", "Unsupported", "WaitReason", "WaitingFor", "Worker", "WorkerInfo", "Workflow", "WorkflowInfo",
    "chain", "chord", "current", "group",
]  # fmt: skip

# Each name is imported when it is first used, so that a process pays only for the parts that it needs.
_NAMES_BY_MODULE = {
    "admin.alerts": ["Alert"],
    "admin.dead_groups": ["DeadLetterGroup"],
    "app": ["App"],
    "client.enqueue_middleware": ["NewJob"],
    "client.events": ["Event"],
    "client.history": ["HistoryEntry"],
    "client.info": ["JobInfo"],
    "client.job": ["Job"],
    "client.presence": ["WorkerInfo"],
    "client.queue": ["Queue"],
    "client.waiting": ["WaitReason"],
    "durable": ["Step"],
    "model.context": ["Current", "current"],
    "model.failure": ["Failure"],
    "model.history": ["WaitingFor"],
    "model.message": ["ErrorInfo", "Reason", "State"],
    "model.retry": ["Backoff", "Reject", "Retry"],
    "model.signals": ["Signal"],
    "schedule": ["ScheduleInfo"],
    "task": ["Task"],
    "worker.worker": ["Worker"],
    "workflow": ["Signature", "Workflow", "WorkflowInfo", "chain", "chord", "group"],
}

if not TYPE_CHECKING:
    __getattr__ = exports.on_first_use(__name__, _NAMES_BY_MODULE)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
