"""Users' context managers around the enqueues that their own code makes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, asynccontextmanager
from datetime import datetime
from typing import Any, TypeAlias

from msgspec.structs import replace

from bullwork.errors import InvalidOption
from bullwork.model.message import Message
from bullwork.model.options import CallOptions
from bullwork.model.plain import as_datetime, plain
from bullwork.support.blocking import is_blocking
from bullwork.support.wrapping import NonSuppressing, is_async


class NewJob:
    """A job that is about to be stored, as enqueue middleware sees it. It has the job's `task` and `queue`."""

    def __init__(self, message: Message) -> None:
        self._message = message
        #: The job's id. If the job turns out to be a duplicate, this becomes the id of the job that has its dedupe key.
        self.id = message.id
        self.task = message.task
        self.queue = message.queue
        #: You can change these before the job is stored, and the handler then gets them.
        self.headers = dict(message.options.headers or {})
        #: Known only after the enqueue: the job's dedupe key was taken, so nothing was stored.
        self.is_duplicate = False

    def __repr__(self) -> str:
        return f"<NewJob {self.id!r} of {self.task}>"

    @property
    def data(self) -> Any:
        """The arguments, as plain JSON values."""
        return plain(self._message.data)

    @property
    def eta(self) -> datetime | None:
        """When the job becomes due, or None if it is due at once."""
        return as_datetime(self._message.eta)


EnqueueMiddleware: TypeAlias = Callable[[list[NewJob]], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


@asynccontextmanager
async def around(
    middlewares: Sequence[EnqueueMiddleware], messages: Sequence[Message]
) -> AsyncIterator[dict[str, str]]:
    """Enters the middleware, and copies the headers that it sets to the messages, which must share their options.

    It yields an empty dict. The caller adds what `Broker.enqueue` returned, so that the middleware learns of
    duplicates.
    """
    jobs = [NewJob(message) for message in messages]
    existing: dict[str, str] = {}
    async with AsyncExitStack() as stack:
        for manager in map(NonSuppressing, _managers(middlewares, jobs)):
            if is_blocking():
                stack.enter_context(manager)
            else:
                await stack.enter_async_context(manager)
        _apply_headers(jobs, messages)
        yield existing
        for job in jobs:
            job.id, job.is_duplicate = existing.get(job.id, job.id), job.id in existing


def _managers(middlewares: Sequence[EnqueueMiddleware], jobs: list[NewJob]) -> Iterator[Any]:
    for middleware in middlewares:
        manager, name = middleware(jobs), getattr(middleware, "__name__", repr(middleware))
        if not (hasattr(manager, "__enter__") or is_async(manager)):
            raise InvalidOption(
                f"The enqueue middleware {name} returned a {type(manager).__name__}, not a context manager. "
                "Write it as a function that yields, under @contextlib.contextmanager."
            )
        if is_blocking() and not hasattr(manager, "__enter__"):
            raise InvalidOption(
                f"The enqueue middleware {name} is async, so a sync call cannot run it. "
                "Use the call's async form, such as adelay(), or make the middleware sync."
            )
        yield manager


def _apply_headers(jobs: Sequence[NewJob], messages: Sequence[Message]) -> None:
    """Neighbours with equal headers keep sharing one Options object, since brokers store such messages faster."""
    options, headers = messages[0].options, messages[0].options.headers or {}
    for job, message in zip(jobs, messages, strict=True):
        if job.headers != headers:
            headers = job.headers
            checked = CallOptions().updated("An enqueue middleware", {"headers": headers}).headers
            options = replace(message.options, headers=checked or None)
        message.options = options
