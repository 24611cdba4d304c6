"""bullwork: a typed, asyncio task queue on SQLite, Redis or RabbitMQ."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from bullwork.app import App
from bullwork.client.enqueue_middleware import NewJob
from bullwork.client.events import Event
from bullwork.client.info import JobInfo
from bullwork.client.job import Job
from bullwork.client.presence import WorkerInfo
from bullwork.client.queue import Queue
from bullwork.errors import (
    BrokerRefused,
    BrokerUnavailable,
    BullworkError,
    IncompatibleStore,
    InvalidArguments,
    InvalidOption,
    InvalidResult,
    JobFailed,
    JobNotFound,
    JobRevoked,
    JobTimeout,
    NoCurrentJob,
    TimeLimitExceeded,
    Unsupported,
)
from bullwork.model.context import Current, current
from bullwork.model.failure import Failure
from bullwork.model.message import ErrorInfo, Reason, State
from bullwork.model.retry import Backoff, Reject, Retry
from bullwork.task import Task

if TYPE_CHECKING:
    from bullwork.worker.worker import Worker
    from bullwork.workflow import Signature, Workflow, WorkflowInfo, chain, chord, group

__all__ = [
    "App", "Backoff", "BrokerRefused", "BrokerUnavailable", "BullworkError", "Current", "ErrorInfo", "Event",
    "Failure", "IncompatibleStore", "InvalidArguments", "InvalidOption", "InvalidResult", "Job", "JobFailed", "JobInfo",
    "JobNotFound", "JobRevoked", "JobTimeout", "NewJob", "NoCurrentJob", "Queue", "Reason", "Reject", "Retry",
    "Signature", "State", "Task", "TimeLimitExceeded", "Unsupported", "Worker", "WorkerInfo", "Workflow",
    "WorkflowInfo", "chain", "chord", "current", "group",
]  # fmt: skip

# A process that only enqueues does not pay for importing these.
_LAZY = {
    "Worker": "worker.worker",
    **dict.fromkeys(("Signature", "Workflow", "WorkflowInfo", "chain", "chord", "group"), "workflow"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'bullwork' has no attribute {name!r}")
        return getattr(importlib.import_module(f"bullwork.{_LAZY[name]}"), name)
