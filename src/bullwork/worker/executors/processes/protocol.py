"""What a worker and its pool's processes tell each other. Arguments and results are sent as their stored JSON."""

from __future__ import annotations

from typing import Any, TypeAlias

import msgspec

from bullwork.errors import BullworkError
from bullwork.model.message import ErrorInfo, Message

PROGRAM = "bullwork.worker.executors.processes.host"


class ProcessDied(BullworkError):
    """The process that was running a handler ended before the handler did."""

    #: False if it died before it had read the job.
    had_job = True


class AppLocation(msgspec.Struct, frozen=True, kw_only=True):
    """How another process gets the same app."""

    path: list[str]
    argv: list[str]
    #: Module names, or the file of a script. The first holds the app as `attribute`.
    modules: list[str]
    attribute: str
    tasks: list[str]
    middlewares: int
    connection: tuple[str, str, str | bool | None]
    #: Loggers' levels by name; the root's is "".
    log_levels: dict[str, int]

    def __repr__(self) -> str:
        return f"<AppLocation {self.modules[0]}:{self.attribute}>"


class Ready(msgspec.Struct, tag=True):
    pass


class StartFailed(msgspec.Struct, tag=True):
    """The process could not get the app, or enter its lifespan."""

    reason: str


class Progress(msgspec.Struct, tag=True):
    job: int
    value: bytes


class Line(msgspec.Struct, tag=True):
    job: int
    text: str


class Logged(msgspec.Struct, tag=True):
    #: The attributes of a `logging.LogRecord`.
    record: dict[str, Any]


class Returned(msgspec.Struct, tag=True):
    value: bytes


class Raised(msgspec.Struct, tag=True):
    error: ErrorInfo
    retryable: bool


class Retried(msgspec.Struct, tag=True):
    error: ErrorInfo
    countdown: float | None


class Rejected(msgspec.Struct, tag=True):
    requeue: bool


class Waiting(msgspec.Struct, tag=True):
    """The fields of a `Suspended`."""

    wait: str
    delay: float
    seen: int


class Assignment(msgspec.Struct):
    #: Counts the process's jobs, so that a thread left over from one cannot report for the next.
    job: int
    message: Message
    #: On the monotonic clock, which processes share.
    soft_deadline: float


Ending: TypeAlias = Returned | Raised | Retried | Rejected | Waiting
Report: TypeAlias = Ready | StartFailed | Progress | Line | Logged | Ending
