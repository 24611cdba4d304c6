"""The interface of `durable/` for the layers below it, which cannot import it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

from bullwork.model.signals import Signal

T = TypeVar("T")
R = TypeVar("R", covariant=True)

#: What a guarded handler returns in place of a value when its job is to wait.
NO_RESULT = object()


class Suspended(BaseException):
    """Unwinds a handler whose job is going back to the store to wait. The job waits even if this is caught."""

    def __init__(self, wait: str = "", delay: float = 0.0, seen: int = 0) -> None:
        super().__init__(wait, delay, seen)
        #: These are for `Message.wait` and the job's `Delay`. With no wait, the job is ready again at once.
        self.wait, self.delay, self.seen = wait, delay, seen


class _Started(Protocol[R]):
    def get(self) -> R: ...


class Child(Protocol[R]):
    """A call, a chain or a group, whose result is an R."""

    def delay(self) -> _Started[R]: ...


#: Enqueues jobs under ids that are derived from a seed. Returns the strings from which its caller makes handles.
Enqueue: TypeAlias = Callable[[str], Awaitable[list[str]]]


class Journal(ABC):
    """One run's use of its job's history."""

    @property
    @abstractmethod
    def is_recording(self) -> bool:
        """True in a durable handler, outside its steps. Whatever it enqueues must then go through `enqueue_once`."""

    @abstractmethod
    def guard(self, handler: Callable[[], Any]) -> Any:
        """Calls a durable handler, and returns `NO_RESULT` if it suspends, so that middleware does not see an error."""

    @abstractmethod
    async def close(self, raised: BaseException | None) -> BaseException | None:
        """Takes the error that ended the handler, if any, and returns the one that the job ends with. Never raises."""

    @abstractmethod
    async def sleep(self, seconds: float, until: float | None) -> None: ...

    @abstractmethod
    async def receive(self, signal: Signal[T], seconds: float | None, until: float | None) -> T: ...

    @abstractmethod
    async def call(self, child: Child[T]) -> T: ...

    @abstractmethod
    async def enqueue_once(self, name: str, calls: Iterable[tuple[str, bytes]], enqueue: Enqueue) -> list[str]:
        """Calls `enqueue` unless an earlier run has, and returns what it returned then or now.

        Each of `calls` is a task's name and a job's data.
        """


@dataclass
class StepSettings:
    """How tracing, the sandbox and a worker's processes take part in an app's steps."""

    #: Each is given the job, the step's name and its `step_id`, and is entered around each attempt that really runs.
    wrappers: list[Callable[[Any, str, str], AbstractContextManager[object]]] = field(default_factory=list)
    #: A durable job goes back to its queue after each step that it stores, and so runs again from its top.
    resume_after_each: bool = False
    #: If False, a step's backoff is skipped where it would otherwise be waited out in the job's slot.
    waits_in_place: bool = True
    #: The process does nothing but run jobs, so any thread that calls a step was started by a job.
    has_only_jobs: bool = False
