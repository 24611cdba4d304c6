"""What the supervisor and its children tell each other. Times are on the monotonic clock, which they share."""

from __future__ import annotations

import enum
from typing import Any, Literal, TypeAlias

import msgspec


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """The options of the command line. They are the first message that each child gets."""

    target: str
    #: Keywords for `app.worker()`.
    options: dict[str, Any]
    processes: int
    shutdown_timeout: float
    #: These two are None unless they were given, and then the app's own logging set-up decides.
    log_level: str | None
    log_format: str | None
    max_jobs: int | None
    #: In bytes.
    max_memory: int | None
    reload: bool
    health_host: str
    health_port: int | None
    frozen_after: float


class Start(msgspec.Struct, tag=True):
    """The answer to `Loaded`."""

    #: From `Broker.stand_by`.
    environment: dict[str, str]


class Stop(msgspec.Struct, tag=True):
    #: None waits for running jobs however long they take.
    timeout: float | None


class Loaded(msgspec.Struct, tag=True):
    """The child has its app, and is about to connect."""

    id: str
    holder: str
    #: `app.connection`, passwords and all.
    connection: tuple[str, str, str | bool | None]
    store: str
    queues: tuple[str, ...]
    tasks: tuple[str, ...]
    concurrency: int
    lease: float
    #: A warning about tasks on queues that it does not serve. The supervisor logs it once for all processes.
    notice: str | None = None

    def __repr__(self) -> str:
        return f"<Loaded {self.id}>"

    @property
    def results(self) -> str | Literal[False] | None:
        results = self.connection[2]
        return False if isinstance(results, bool) else results


class Status(msgspec.Struct, tag=True):
    """A thread of the child sends this regularly once it is online. None is sent while a handler holds the GIL."""

    is_ready: bool
    #: When its event loop last ran a timer, which shows that it was not blocked.
    looped_at: float
    #: When it last renewed its leases.
    renewed_at: float
    has_worked: bool
    #: A command has told it to drain.
    was_drained: bool = False


class ExitReason(enum.Enum):
    #: It was stopped by a signal, by the supervisor, or at `--max-jobs`.
    STOPPED = enum.auto()
    #: Its burst is over, or it was drained by command. It is not replaced.
    FINISHED = enum.auto()
    CRASHED = enum.auto()
    #: It could not start, and starting it again would not help.
    REFUSED = enum.auto()


class ExitReport(msgspec.Struct, tag=True):
    """The child's last message. A child that is killed sends none."""

    reason: ExitReason
    error: str = ""
    holds_jobs: bool = False
    #: The exit code of `bullwork worker`, if this failure ends the command.
    exit_code: int = 1


class Metrics(msgspec.Struct, tag=True):
    snapshot: bytes


ChildMessage: TypeAlias = Loaded | Status | Metrics | ExitReport


def status_interval(lease: float) -> float:
    return min(max(lease / 12, 0.02), 0.5)
