"""One delivery, from its claim until its outcome is stored."""

from __future__ import annotations

import asyncio
import enum
from typing import TYPE_CHECKING, Any

from bullwork.context import Current
from bullwork.message import Message, Outcome

if TYPE_CHECKING:
    from bullwork.parameters import Call
    from bullwork.task import Task
    from bullwork.worker.reports import Reporter
    from bullwork.worker.threads import ThreadCall


class Interruption(enum.Enum):
    TIME_LIMIT = enum.auto()
    REVOKE = enum.auto()
    LOST_LEASE = enum.auto()
    SHUTDOWN = enum.auto()


class Run(Current):
    """Defaults live on the class, so that the usual job sets few attributes."""

    #: Set once the job is admitted.
    definition: Task[..., Any]
    call: Call

    outcome: Outcome | None = None
    #: The handler's own value or exception, for hooks.
    value: Any = None
    exception: BaseException | None = None
    #: Seconds since the epoch; 0 if the handler was never called.
    started_at = 0.0
    finished_at = 0.0
    #: Counts against `concurrency`. A handler that outlives its time limit gives its slot up.
    has_slot = True
    has_reported = False
    interruption: Interruption | None = None
    #: Why another thread set `revoked`.
    told: Interruption | None = None
    #: While the handler runs.
    future: asyncio.Task[None] | None = None
    thread_call: ThreadCall | None = None
    timer: asyncio.TimerHandle | None = None

    def __init__(self, message: Message, reporter: Reporter) -> None:
        self.message = message
        self._reporter = reporter

    def report_progress(self, value: bytes) -> None:
        self.has_reported = True
        self._reporter.add(self.message, progress=value)

    def report_line(self, line: str) -> None:
        self.has_reported = True
        self._reporter.add(self.message, line=line)
