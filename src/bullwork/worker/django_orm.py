"""Closes old and broken database connections around jobs and hooks, as Django does around requests.

It applies to any app in a Django project, with or without `django.tasks`.
"""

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
# This many async hooks at once get connections of their own. Any more share the thread of the `def` hooks, so that a
# backlog of hooks cannot use up the database's connections.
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
            # The thread ends with the job, so even a new connection would never be used again. If the job opened
            # none, the thread is not started at all, since it costs several times as much as the rest of a short job.
            if opened:
                await sync_to_async(connections.close_all)()


async def call_hook(hook: Callable[[], object]) -> None:
    """`def` hooks share one thread, so that they keep their order. Async hooks overlap, so each gets its own
    connections if possible. Otherwise one hook could close a connection while another is using it."""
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
    """True in Django's tests on SQLite. Connections to such a database fail at once on each other's locks."""
    return any(each.vendor == "sqlite" and cast(Any, each).is_in_memory_db() for each in connections.all())


async def call_hook_in_turn(turn: asyncio.Lock, hook: Callable[[], object]) -> None:
    async with turn:
        await call_hook(hook)


def _call_in_thread(hook: Callable[[], object]) -> object:
    with _LikeARequest():
        return hook()
