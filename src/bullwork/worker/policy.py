"""Every decision about what becomes of a delivery. Each one returns an outcome as data, and does no I/O."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType

from msgspec.structs import replace

from bullwork.brokers.contracts import StoreClock
from bullwork.errors import DurableError, InvalidArguments, InvalidResult, StepFailed, UnknownParameter, did_you_mean
from bullwork.model.context import storable
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import Suspended
from bullwork.model.message import REVOKED_ERROR, ErrorInfo, FailedAttempt, Message, Reason, State
from bullwork.model.retry import Reject, Retry
from bullwork.model.transitions import Delay, Finish, Outcome, Requeue
from bullwork.worker.run import Interruption, Run
from bullwork.worker.settings import Settings
from bullwork.worker.tracebacks import format_traceback

MAX_HISTORY = 50
_MAX_UNKNOWN_TASK_DELAY = 60.0
# The code that calls handlers and steps, which a traceback need not show.
_OWN_FOLDERS = tuple(str(Path(__file__).parent.with_name(name)) for name in ("worker", "durable"))


class DescribedError(Exception):
    """Represents an error that was raised in a pool process. That process has compared it with `retry_on`."""

    def __init__(self, info: ErrorInfo, *, retryable: bool) -> None:
        super().__init__(str(info))
        self.info = info
        self.retryable = retryable


class Policy:
    def __init__(self, settings: Settings, tasks: Mapping[str, TaskDefinition], clock: StoreClock) -> None:
        self._settings = settings
        self._tasks = tasks
        self._clock = clock
        self.max_redeliveries = settings.max_redeliveries

    def unreadable(self, run: Run) -> Outcome:
        return self.invalid(run, InvalidArguments(f"The job cannot be run: {run.message.options.fault}."))

    def too_many_redeliveries(self, message: Message) -> Outcome:
        text = f"its worker died or lost touch {message.redeliveries} times while it held this job"
        return self._failure(message, ErrorInfo("TooManyRedeliveries", text), Reason.TOO_MANY_REDELIVERIES)

    def expired(self, message: Message) -> Outcome | None:
        """The outcome of a job that has expired, or None if it has not."""
        if message.options.expires_at is None or message.options.expires_at > self._clock.estimate():
            return None
        # The text does not say "before it started", since a stop may have interrupted an earlier attempt.
        error = ErrorInfo("JobRevoked", "the job expired before this attempt could start")
        return Finish(message, State.REVOKED, error=error, reason=Reason.EXPIRED)

    def undecodable(self, run: Run, error: BaseException) -> Outcome:
        if isinstance(error, UnknownParameter) and (outcome := self._offered_again(run.message, describe(error))):
            return outcome
        return self.invalid(run, error)

    def raised(self, run: Run, exception: BaseException) -> Outcome:
        message, task = run.message, run.definition
        if isinstance(exception, Suspended):
            return suspended(message, exception)
        run.exception = exception = unwrapped(exception)
        if isinstance(exception, Reject):
            if exception.requeue:
                return self.requeued(message, "rejected")
            error = ErrorInfo("JobRevoked", str(exception))
            return Finish(message, State.REVOKED, error=error, reason=Reason.REJECTED)
        # For `raise Retry()` in an except block, the error worth recording is the one that was caught.
        cause = isinstance(exception, Retry) and (exception.__cause__ or exception.__context__)
        error = describe(cause or exception)
        allowed = run.allowed_retries
        # A `Retry` from a pool process always has a cause, which may describe only the `Retry` itself.
        if isinstance(exception, Retry) and not allowed and (not cause or error.type == Retry.__name__):
            error = replace(error, message=f"{error.message}, but the job has none. Give its task retries=")
        attempt = FailedAttempt(error, run.started_at, time.time(), self._settings.id)
        message = replace(message, history=(*message.history[1 - MAX_HISTORY :], attempt))
        if not (is_retryable(exception, task) and allowed):
            return self._failure(message, error, Reason.ERROR)
        if message.retries >= allowed:
            return self._failure(message, error, Reason.RETRIES_EXHAUSTED)
        message.retries += 1
        delay = exception.countdown if isinstance(exception, Retry) else None
        if delay is None:
            delay = (message.options.backoff or task.options.backoff).before(message.retries)
        if not delay:
            return Requeue(message, State.RETRY, message.options.lifo, error)
        return Delay(message, State.RETRY, delay, error)

    def interrupted(self, run: Run, exception: BaseException | None = None) -> Outcome:
        if run.interruption is Interruption.TIME_LIMIT:
            return self.raised(run, run.time_limit_error(exception))
        return revoked(run.message) if run.interruption is Interruption.REVOKE else handed_back(run.message)

    def requeued(self, message: Message, how: str) -> Outcome:
        if message.requeues >= self._settings.max_requeues:
            error = ErrorInfo("TooManyRequeues", f"the job was {how} {message.requeues + 1} times")
            return self._failure(message, error, Reason.TOO_MANY_REQUEUES)
        return Requeue(replace(message, requeues=message.requeues + 1))

    def unknown_task(self, message: Message) -> Outcome:
        if outcome := self._offered_again(message, ErrorInfo("UnknownTask", "its task is unknown here")):
            return outcome
        text = f"no worker knew the task {message.task!r}.{did_you_mean(message.task, self._tasks)}"
        return self._failure(message, ErrorInfo("UnknownTask", storable(text, 1000)), Reason.UNKNOWN_TASK)

    def _offered_again(self, message: Message, why: ErrorInfo) -> Outcome | None:
        """Puts the job back, since in a rolling deploy a worker with newer code may be able to run it. Returns None
        once the job has been put back too often."""
        settings = self._settings
        if message.requeues >= settings.max_requeues:
            return None
        delay = min(settings.unknown_task_backoff * 2.0 ** min(message.requeues, 64), _MAX_UNKNOWN_TASK_DELAY)
        requeued = replace(message, requeues=message.requeues + 1)
        if not delay:
            return Requeue(requeued, State.SCHEDULED, error=why, reason=Reason.UNKNOWN_TASK)
        return Delay(requeued, State.SCHEDULED, delay, why, Reason.UNKNOWN_TASK)

    def invalid(self, run: Run, exception: BaseException) -> Outcome:
        run.exception = exception
        return self._failure(run.message, describe(exception), Reason.INVALID_DATA)

    def _failure(self, message: Message, error: ErrorInfo, reason: Reason) -> Outcome:
        dead_letter = self._settings.dead_letter_queue
        return Finish(message, State.FAILURE, error=error, reason=reason, dead_letter=dead_letter)


def handed_back(message: Message) -> Outcome:
    """The job goes back as if it had never been claimed."""
    return Requeue(message, front=True)


def suspended(message: Message, suspension: Suspended) -> Outcome:
    if not suspension.wait:
        return handed_back(message)
    # A durable job may live through many deploys, each of which can requeue it. So each wait resets the count.
    waiting = replace(message, wait=suspension.wait, requeues=0)
    return Delay(waiting, State.SCHEDULED, suspension.delay, seen=suspension.seen)


def resume(message: Message) -> None:
    """Prepares the delivery of a durable job that has waited. It started in time, so it can no longer expire."""
    message.wait = ""
    if message.options.expires_at is not None:
        message.options = replace(message.options, expires_at=None)


def revoked(message: Message) -> Outcome:
    return Finish(message, State.REVOKED, error=REVOKED_ERROR, reason=Reason.REVOKED)


def unwrapped(exception: BaseException) -> BaseException:
    """Takes a `Retry` or `Reject` out of the exception group that a task group has put around it."""
    if isinstance(exception, BaseExceptionGroup):
        inner = [unwrapped(each) for each in exception.exceptions]
        if all(isinstance(each, Retry | Reject) for each in inner):
            return inner[0]
    return exception


def is_retryable(exception: BaseException, task: TaskDefinition) -> bool:
    if isinstance(exception, DescribedError):
        return exception.retryable
    if isinstance(exception, BaseExceptionGroup) and all(is_retryable(each, task) for each in exception.exceptions):
        return True
    if isinstance(exception, StepFailed) and not isinstance(exception, task.options.retry_on):
        return any(_has_class_named(each, exception.type) for each in task.options.retry_on)
    # A handler whose result cannot be stored has done its work, and would fail the same way again.
    is_permanent = isinstance(exception, InvalidResult | DurableError)
    return isinstance(exception, (Retry, *task.options.retry_on)) and not is_permanent


def _has_class_named(base: type[BaseException], name: str) -> bool:
    """A step's error is stored as text, so it is known only by the name of its class."""
    return base.__name__ == name or any(_has_class_named(each, name) for each in base.__subclasses__())


def describe(exception: BaseException) -> ErrorInfo:
    """The exception as text that can be stored. It never raises, whatever the exception's own methods do."""
    if isinstance(exception, DescribedError):
        return exception.info
    name = type(exception).__name__
    try:
        text = str(exception)
    except BaseException:
        text = "<the exception's __str__ failed>"
    try:
        trace = format_traceback(exception, _users_frames(exception))
    except BaseException:
        trace = f"{name}: {text}\n"
    return ErrorInfo(storable(name, 200), storable(text, 4000), storable(trace, 16_000))


def _users_frames(exception: BaseException) -> TracebackType | None:
    frame = exception.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.tb_next
    return frame
