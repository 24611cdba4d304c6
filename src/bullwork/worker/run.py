"""One delivery, from its claim until its outcome is stored."""

from __future__ import annotations

import asyncio
import enum
import time
from typing import TYPE_CHECKING, Any

from bullwork.errors import TimeLimitExceeded
from bullwork.model.context import Current
from bullwork.model.message import Line, Message, Record, Turn
from bullwork.model.transitions import Finish, Outcome
from bullwork.worker.executors.frames import clear_locals

if TYPE_CHECKING:
    from bullwork.serialization.parameters import Call
    from bullwork.worker.executors.threads import ThreadCall
    from bullwork.worker.services.reports import Reporter


_NO_CALL: Call = ((), {})
#: The line for suspects, which `crash_isolation` explains. Every line of another group belongs to a task's limit.
SUSPECTS_LINE = Line("bullwork:suspects", "all")


class Interruption(enum.Enum):
    TIME_LIMIT = enum.auto()
    REVOKE = enum.auto()
    LOST_LEASE = enum.auto()
    SHUTDOWN = enum.auto()


_GIVEN_UP = (Interruption.LOST_LEASE, Interruption.SHUTDOWN)


class Run(Current):
    """The defaults are class attributes, so that a typical job has to set only a few."""

    #: This and `definition` are set once the job has passed the pipeline's checks.
    arguments: Call

    outcome: Outcome | None = None
    #: The handler's own value or exception, for hooks.
    value: Any = None
    exception: BaseException | None = None
    #: What the handler or its middleware actually raised. It may be a cancellation, or a group around `exception`.
    raised: BaseException | None = None
    #: Seconds since the epoch; 0 if the handler was never called.
    started_at = 0.0
    finished_at = 0.0
    #: True if it counts against `concurrency`. A handler that is stuck past its time limit gives its slot up.
    has_slot = True
    #: True once the handler has reported progress or a log line.
    has_reported = False
    interruption: Interruption | None = None
    #: The reason that was given to `flag`. It becomes the `interruption` once the worker's loop learns of it.
    flagged_for: Interruption | None = None
    #: These three are set only while the handler runs. A `def` job may have no asyncio task.
    future: asyncio.Task[None] | None = None
    thread_call: ThreadCall | None = None
    timer: asyncio.TimerHandle | None = None
    _retained = 1

    def __init__(self, message: Message, reporter: Reporter) -> None:
        self.message = message
        self._reporter = reporter

    @property
    def time_limit(self) -> float | None:
        return self.message.options.time_limit or self.definition.options.time_limit

    @property
    def limit_turn(self) -> Turn | None:
        """Its turn, if it was let out of the line of a task's limit."""
        turn = self.message.turn
        return None if turn is None or turn.line.group == SUSPECTS_LINE.group else turn

    @property
    def is_given_up(self) -> bool:
        return (self.interruption or self.flagged_for) in _GIVEN_UP

    def time_limit_error(self, stopped_by: BaseException | None = None) -> TimeLimitExceeded:
        """The error for a time limit. Its traceback shows where the handler was when it was stopped."""
        if isinstance(stopped_by, TimeLimitExceeded):
            return stopped_by
        error = TimeLimitExceeded(f"{self.task} ran past its time limit of {self.time_limit:g} s")
        return error.with_traceback(None if stopped_by is None else stopped_by.__traceback__)

    def check_time_limit(self, stopped_by: BaseException | None) -> None:
        """Raises if the time limit has passed, so that middleware sees a failure however the handler ended."""
        if self.interruption is Interruption.TIME_LIMIT and not isinstance(stopped_by, TimeLimitExceeded):
            if self.thread_call is None and self.future is not None:
                self.future.uncancel()
            raise self.time_limit_error(stopped_by) from None

    def record(self) -> Record:
        """The job's record, once this run has finished the job. Its times are on this machine's clock."""
        assert isinstance(self.outcome, Finish)
        record = self.outcome.record()
        record.started_at, record.finished_at = self.started_at, self.finished_at or time.time()
        return record

    def flag(self, why: Interruption) -> None:
        """Lets the handler see that it should stop. Any thread may call it, and the first reason is kept."""
        self.flagged_for, self.revoked = self.flagged_for or why, True

    def stop_clock(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def retain(self) -> None:
        """Keeps the value and the exception past `Part.settled`, until a matching `release`."""
        self._retained += 1

    def release(self) -> None:
        """Frees the arguments, the value and the exception. The exception's traceback refers to this run, and that
        cycle would otherwise keep them all until the garbage collector ran."""
        self._retained -= 1
        if self._retained > 0:
            return
        self.arguments, self.value = _NO_CALL, None
        if self.exception is not None or self.raised is not None:
            clear_locals(self.exception, self.raised)
            self.exception = self.raised = None

    def report_progress(self, value: bytes) -> None:
        self.has_reported = True
        self._reporter.add(self.message, progress=value)

    def report_line(self, line: str) -> None:
        self.has_reported = True
        self._reporter.add(self.message, line=line)
