"""bullwork: a typed, asyncio task queue on SQLite, PostgreSQL, Redis or RabbitMQ."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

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
from bullwork.model.context import Current, current
from bullwork.model.failure import Failure
from bullwork.model.history import WaitingFor
from bullwork.model.message import ErrorInfo, Reason, State
from bullwork.model.retry import Backoff, Reject, Retry
from bullwork.model.signals import Signal
from bullwork.task import Task

if TYPE_CHECKING:
    from bullwork.admin.alerts import Alert
    from bullwork.durable import Step
    from bullwork.schedule import ScheduleInfo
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

# A process that only enqueues does not pay for importing these.
_LAZY = {
    "Alert": "admin.alerts",
    "ScheduleInfo": "schedule",
    "Step": "durable",
    "Worker": "worker.worker",
    **dict.fromkeys(("Signature", "Workflow", "WorkflowInfo", "chain", "chord", "group"), "workflow"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'bullwork' has no attribute {name!r}")
        return getattr(importlib.import_module(f"bullwork.{_LAZY[name]}"), name)
