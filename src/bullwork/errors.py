"""The errors that bullwork raises."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


class BullworkError(Exception):
    """The base of all bullwork's errors."""


class InvalidOption(BullworkError, ValueError):
    """A URL, name, id or option cannot be used as given. The message says why, and how to fix it."""


class AmbiguousJob(InvalidOption):
    """Several queues have a job with the id that was asked for."""

    queues: Sequence[str] = ()


class InvalidArguments(BullworkError, TypeError, ValueError):
    """A job's data does not fit its task, or would not arrive as it was sent."""


class UnknownParameter(InvalidArguments):
    """A job's data names a parameter that its task lacks here. A newer version of the task may have it."""


class InvalidResult(BullworkError, ValueError):
    """A handler's value does not fit its return type, or would not arrive as it was returned."""


class Unsupported(BullworkError):
    """This broker and store cannot do what was asked."""


class IncompatibleStore(BullworkError):
    """The stored data is in a format that this version must not touch."""


class BrokerUnavailable(BullworkError, ConnectionError):
    """The broker or store did not confirm the call in time. The call may still have taken effect."""

    #: The jobs that a bulk enqueue had stored before it failed.
    enqueued: Sequence[Any] = ()


class BrokerRefused(BrokerUnavailable):
    """The server or file was reached but refused the call, as for a wrong password. Trying again will not help."""


class JobNotFound(BullworkError, LookupError):
    """No such job is stored: it never existed, was purged, or its result has expired."""


class JobConflict(BullworkError):
    """Nothing was done, because a job has changed since it was seen, or is in a state that does not allow it."""


class ScheduleNotFound(BullworkError, LookupError):
    """No schedule has this name."""


class JobTimeout(BullworkError, TimeoutError):
    """The job had not finished when the wait for it ended. The job itself carries on."""


class JobRevoked(BullworkError):
    """The job was revoked, was rejected by its handler, or expired before an attempt could start."""


class JobFailed(BullworkError):
    """The job failed and has no retry left.

    The handler's error was raised in another process, so it comes as text, in the attributes `type`, `message` and
    `traceback`. `job_id` names the job.
    """

    def __init__(self, type: str, message: str, traceback: str = "", job_id: str = "") -> None:
        super().__init__(type, message, traceback, job_id)
        self.type = type
        self.message = message
        self.traceback = traceback
        self.job_id = job_id
        if traceback:
            self.add_note(f"\nIn the worker:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


class JobFinished(BullworkError):
    """A signal was sent to a job that has already finished."""


class StepFailed(BullworkError):
    """A step failed and has no retry left.

    Its error comes as text, in the attributes `type`, `message` and `traceback`, so that every run of the job sees the
    same. `step` is the step's name, and `attempts` says how often it ran.
    """

    def __init__(self, step: str, type: str, message: str, traceback: str = "", attempts: int = 1) -> None:
        super().__init__(step, type, message, traceback, attempts)
        self.step = step
        self.type = type
        self.message = message
        self.traceback = traceback
        self.attempts = attempts
        if traceback:
            self.add_note(f"\nIn the step:\n{traceback.rstrip()}")

    def __str__(self) -> str:
        return f"{self.step} failed with {self.type}: {self.message}"


class SignalTimeout(BullworkError, TimeoutError):
    """No signal came before the timeout of a `receive`."""


class DurableError(BullworkError):
    """A job cannot continue from its history, or has broken a rule of durable jobs. No retry would help."""


class TimeLimitExceeded(BullworkError, TimeoutError):
    """The handler ran past its hard time limit."""


class NoCurrentJob(BullworkError, LookupError):
    """`current()` was called outside any task."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, with a leading space; empty if none is near."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1)
    near = near or [name for name in by_lower if name.endswith("." + word.lower())]
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def bad_cursor(cursor: str | None) -> InvalidOption:
    return InvalidOption(f"{cursor!r} is not a cursor. Use the one that the last page gave.")
