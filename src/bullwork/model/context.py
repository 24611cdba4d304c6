"""What a handler can know and say about its own job."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any, Protocol, TypeVar

from bullwork.errors import DurableError, InvalidArguments, InvalidOption, NoCurrentJob
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import Child, Journal
from bullwork.model.message import Message
from bullwork.model.signals import Signal
from bullwork.serialization import codec
from bullwork.support import celery_names, checks
from bullwork.support.blocking import run_blocking
from bullwork.support.checks import Duration

T = TypeVar("T")

MAX_LINE_LENGTH = 10_000


@celery_names.explain_attributes("current job")
class Current(ABC):
    """The running job, as `current()` returns it. A handler uses it to learn about its job and to report on it."""

    message: Message
    definition: TaskDefinition
    #: True once the job has been revoked. A `def` handler cannot be interrupted, so it should check this now and then.
    revoked = False
    #: What the app's `lifespan` yielded.
    resources: Any = None
    #: When the soft time limit passes, on the monotonic clock.
    soft_deadline = float("inf")
    #: A durable job has this from the start. Any other job gets it when it first calls a step.
    journal: Journal | None = None

    @property
    def id(self) -> str:
        """The job's id, which stays the same on every attempt."""
        return self.message.id

    @property
    def task(self) -> str:
        """The name of the job's task."""
        return self.message.task

    @property
    def queue(self) -> str:
        """The name of the job's queue."""
        return self.message.queue

    @property
    def retries(self) -> int:
        """How many retries the job has used, which is 0 on the first attempt."""
        return self.message.retries

    @property
    def allowed_retries(self) -> int:
        allowed = self.message.options.max_retries
        return self.definition.options.retries if allowed is None else allowed

    @property
    def is_last_attempt(self) -> bool:
        """True if no retry would follow a failure of this attempt."""
        return self.retries >= self.allowed_retries

    @property
    def redeliveries(self) -> int:
        """How many times the job was delivered again because a worker was lost."""
        return self.message.redeliveries

    @property
    def headers(self) -> Mapping[str, str]:
        """The strings that were sent with the job."""
        return self.message.options.headers or {}

    @property
    def soft_time_limit_exceeded(self) -> bool:
        """True once this attempt has run past the task's `soft_time_limit`."""
        return time.monotonic() >= self.soft_deadline

    @property
    def is_given_up(self) -> bool:
        """Not a stable API. True if the worker is stopping or has lost the lease, so the job will run elsewhere."""
        return False

    @property
    def step_id(self) -> str:
        """An id that is the same every time this call of a step runs, for use as an idempotency key.

        Outside a step, it is the job's id.
        """
        step = running_step.get()
        return self.id if step is None else step.id

    def sleep(self, duration: Duration | datetime) -> None:
        """Waits for this long, or until this moment, without occupying a worker.

        The job goes back to the store, and its handler later runs again from the top. Raises DurableError unless the
        task has `durable=True`, and NoCurrentJob if the task was called directly.
        """
        run_blocking(self.asleep(duration))

    async def asleep(self, duration: Duration | datetime) -> None:
        await self._journal_for("sleep").sleep(*_seconds_or_end("A sleep's duration", duration))

    def receive(self, signal: Signal[T], timeout: Duration | datetime | None = None) -> T:
        """Waits for the next signal of this kind without occupying a worker, and returns its value.

        Raises SignalTimeout if the timeout passes first. Like `sleep`, it needs a job whose task has `durable=True`.
        """
        return run_blocking(self.areceive(signal, timeout))

    async def areceive(self, signal: Signal[T], timeout: Duration | datetime | None = None) -> T:
        if not isinstance(signal, Signal):
            raise InvalidOption(f"receive() takes a Signal, such as Signal('approved', bool), not {signal!r}.")
        seconds, until = (None, None) if timeout is None else _seconds_or_end("timeout", timeout)
        return await self._journal_for("receive").receive(signal, seconds, until)

    def call(self, child: Child[T]) -> T:
        """Starts a call such as `task.s(...)`, a chain or a group, waits for it, and returns its result.

        Raises JobFailed or JobRevoked if it does not succeed. Like `sleep`, it does not occupy a worker while it waits,
        and needs a job whose task has `durable=True`.
        """
        return run_blocking(self.acall(child))

    async def acall(self, child: Child[T]) -> T:
        return await self._journal_for("call").call(child)

    def _journal_for(self, wait: str) -> Journal:
        if not self.definition.options.durable:
            raise DurableError(
                f"{wait}() needs @app.task(durable=True) on {self.task}, since the handler is then run again from "
                "its top. Put its work in steps first."
            )
        if self.journal is None:
            raise NoCurrentJob(
                f"{self.task} was called directly, and only a job can wait in {wait}(). "
                "Enqueue the task with .delay(), and in a test drain a Sandbox."
            )
        return self.journal

    def progress(self, value: Any) -> None:
        """Stores any JSON value as the job's progress, in place of the previous one. It never blocks.

        Raises InvalidArguments if the value cannot be stored as JSON.
        """
        try:
            self.report_progress(codec.encode_faithfully(value))
        except codec.CodecError as error:
            raise InvalidArguments(f"The progress of {self.task} cannot be stored: {error}.") from None

    def log(self, line: str) -> None:
        """Appends a line to the job's log, which `job.logs()` returns. It never blocks."""
        self.report_line(storable(str(line), MAX_LINE_LENGTH))

    @abstractmethod
    def report_progress(self, value: bytes) -> None: ...

    @abstractmethod
    def report_line(self, line: str) -> None: ...


def _seconds_or_end(option: str, value: Duration | datetime) -> tuple[float, float | None]:
    if isinstance(value, datetime):
        return 0, checks.moment(option, value)
    # `deadline - now` is worked out again in each run, and is negative in those that come after the wait.
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    return 0 if isinstance(seconds, int | float) and seconds < 0 else checks.seconds(option, value), None


class RunningStep(Protocol):
    @property
    def id(self) -> str: ...


running_step: ContextVar[RunningStep | None] = ContextVar("bullwork.running_step", default=None)
running_job: ContextVar[Current | None] = ContextVar("bullwork.running_job", default=None)
direct_call: ContextVar[Current | None] = ContextVar("bullwork.direct_call", default=None)


def current() -> Current:
    """Returns the job that is running. Outside any task, it raises NoCurrentJob."""
    job = running_job.get() or direct_call.get()
    if job is None:
        raise NoCurrentJob(
            "current() works only inside a handler, and the functions that it calls. "
            "For a thread that a handler starts, pass it the job or use contextvars.copy_context().run."
        )
    return job


def recording_journal() -> Journal | None:
    """The journal of the durable handler that is calling, whose enqueues must happen only once.

    It is None inside a step, and in any other code.
    """
    job = running_job.get()
    return job.journal if job is not None and job.journal is not None and job.journal.is_recording else None


def storable(text: str, limit: int) -> str:
    """The text as valid Unicode of bounded length. The middle is cut, since both ends of a traceback matter."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode()
