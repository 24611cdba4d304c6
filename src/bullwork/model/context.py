"""What a handler can know and say about its own job."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from bullwork.errors import InvalidArguments, NoCurrentJob
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import Message
from bullwork.serialization import codec

MAX_LINE_LENGTH = 10_000


class Current(ABC):
    """The running job, as `current()` returns it."""

    message: Message
    definition: TaskDefinition
    #: The job has been revoked. A `def` handler should look now and then, and return early.
    revoked = False
    #: What the app's `lifespan` yielded.
    resources: Any = None
    #: On the monotonic clock.
    soft_deadline = float("inf")

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def task(self) -> str:
        return self.message.task

    @property
    def queue(self) -> str:
        return self.message.queue

    @property
    def retries(self) -> int:
        """Retries spent so far: 0 on the first attempt."""
        return self.message.retries

    @property
    def allowed_retries(self) -> int:
        allowed = self.message.options.max_retries
        return self.definition.options.retries if allowed is None else allowed

    @property
    def is_last_attempt(self) -> bool:
        """No retry would follow if this attempt failed."""
        return self.retries >= self.allowed_retries

    @property
    def redeliveries(self) -> int:
        return self.message.redeliveries

    @property
    def headers(self) -> Mapping[str, str]:
        return self.message.options.headers or {}

    @property
    def soft_time_limit_exceeded(self) -> bool:
        return time.monotonic() >= self.soft_deadline

    def progress(self, value: Any) -> None:
        """Stores any JSON value as the job's progress. Never blocks; the latest value wins."""
        try:
            self.report_progress(codec.encode_faithfully(value))
        except codec.CodecError as error:
            raise InvalidArguments(f"The progress of {self.task} cannot be stored: {error}.") from None

    def log(self, line: str) -> None:
        """Appends a line to the job's log. Never blocks."""
        self.report_line(storable(str(line), MAX_LINE_LENGTH))

    @abstractmethod
    def report_progress(self, value: bytes) -> None: ...

    @abstractmethod
    def report_line(self, line: str) -> None: ...


running_job: ContextVar[Current | None] = ContextVar("bullwork.running_job", default=None)
direct_call: ContextVar[Current | None] = ContextVar("bullwork.direct_call", default=None)


def current() -> Current:
    """The job whose handler is calling."""
    job = running_job.get() or direct_call.get()
    if job is None:
        raise NoCurrentJob(
            "current() works only inside a handler, and the functions that it calls. "
            "For a thread that a handler starts, pass it the job or use contextvars.copy_context().run."
        )
    return job


def storable(text: str, limit: int) -> str:
    """Valid Unicode of bounded length. The middle is cut, since a traceback matters at both ends."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters cut] {text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode()
