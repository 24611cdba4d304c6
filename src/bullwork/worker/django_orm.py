"""Sound database connections around jobs and hooks, for any app in a Django project. It needs no `django.tasks`."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, MutableSequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from contextvars import ContextVar
from typing import Any, cast

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from bullwork.model.context import Current

#: The connections of the async job or hook that is running. None in other code.
opened_by_job: ContextVar[MutableSequence[object] | None] = ContextVar("bullwork.django_connections", default=None)
# For async hooks. Any more share the thread of the `def` hooks, so that a pile of them opens no pile of connections.
_own_connections = threading.Semaphore(8)


@receiver(connection_created)
def _note_connection(connection: object, **_: object) -> None:
    if (opened := opened_by_job.get()) is not None:
        opened.append(connection)


def fresh_connections(job: Current) -> AbstractContextManager[None] | AbstractAsyncContextManager[None]:
    return _like_an_async_request() if job.definition.runs_on_loop else _LikeARequest()


class _LikeARequest:
    """Does what Django does to the thread's connections at the start and the end of a request."""

    def __enter__(self) -> None:
        # This is `reset_queries` and `close_old_connections` in one pass, since listing the connections is slow.
        for connection in connections.all(initialized_only=True):
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()

    def __exit__(self, *_: object) -> None:
        close_old_connections()


@asynccontextmanager
async def _like_an_async_request() -> AsyncIterator[None]:
    opened: list[object] = []
    opened_by_job.set(opened)
    # The job's queries get a thread of their own, so jobs share no transaction and don't wait for each other.
    async with ThreadSensitiveContext():
        try:
            yield
        finally:
            # The thread ends with the job, so even a young connection would never be used again. A job that
            # opened none is spared the thread, which costs several times as much as the rest of a short job.
            if opened:
                await sync_to_async(connections.close_all)()


async def call_hook(hook: Callable[[], object]) -> None:
    """`def` hooks share one thread, so that they keep their order. Async hooks overlap, so on a shared connection one
    could close it, or find it dropped, in the middle of another."""
    if not inspect.isawaitable(returned := await sync_to_async(_call_in_thread)(hook)):
        return
    if _own_connections.acquire(blocking=False):
        try:
            async with _like_an_async_request():
                await returned
        finally:
            _own_connections.release()
    else:
        opened_by_job.set(deque(maxlen=0))  # The shared thread's connections are not this hook's own.
        try:
            await returned
        finally:
            await sync_to_async(close_old_connections)()


def has_database_in_memory() -> bool:
    """As Django's tests have on SQLite. Its connections do not wait for each other's locks, but fail at once."""
    return any(each.vendor == "sqlite" and cast(Any, each).is_in_memory_db() for each in connections.all())


async def call_hook_in_turn(turn: asyncio.Lock, hook: Callable[[], object]) -> None:
    async with turn:
        await call_hook(hook)


def _call_in_thread(hook: Callable[[], object]) -> object:
    with _LikeARequest():
        return hook()
