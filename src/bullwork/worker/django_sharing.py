"""Runs a worker's handlers and hooks inside its caller's Django transaction, as a `TestCase` needs.

On connections of their own they would not see the test's rows, and on SQLite they would wait for its lock.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connections

from bullwork.model.context import Current, recording_journal
from bullwork.worker.django_transactions import after_inner_blocks, blocks_of_test, in_transaction

shared: ContextVar[SharedConnections | None] = ContextVar("bullwork.django_shared", default=None)


async def run_sharing(run: Callable[[], Awaitable[None]]) -> None:
    """Runs a worker that shares the open transactions of `sync_to_async`'s thread. An async test opens them there."""
    found = await sync_to_async(in_transaction)()
    token = shared.set(SharedConnections(found) if found else None)
    try:
        await run()
    finally:
        shared.reset(token)


class SharedConnections:
    def __init__(self, lent: list[Any]) -> None:
        self.lent = lent
        # A connection has one stack of savepoints, so its users take turns.
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def take_turn(self, _: Current | None = None) -> AsyncIterator[None]:
        async with self._turn:
            stack = ExitStack()
            try:
                for connection in self.lent:
                    await sync_to_async(stack.enter_context)(_like_autocommit(connection))
                    stack.enter_context(_with_prompt_callbacks(connection))
                yield
            finally:
                await sync_to_async(stack.close)()

    def lend_to_thread(self, job: Current) -> AbstractContextManager[None]:
        return nullcontext() if job.definition.runs_on_loop else self._borrowed()

    async def call_hook(self, hook: Callable[[], object]) -> None:
        async with self.take_turn():
            if inspect.isawaitable(returned := await sync_to_async(hook)()):
                await returned

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for connection in self.lent:
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
                stack.callback(connections.__setitem__, connection.alias, connections[connection.alias])
                connections[connection.alias] = connection
            yield


def _with_prompt_callbacks(connection: Any) -> AbstractContextManager[object]:
    """Patches `on_commit` so that callbacks do not wait for a test's `atomic()` blocks, which never commit.

    In a durable handler they do not wait for any of the caller's blocks, because the job's history can keep an enqueue
    from being repeated only while the handler runs.
    """
    from unittest.mock import patch

    djangos_own, callers_blocks = connection.on_commit, len(connection.atomic_blocks)

    def on_commit(func: Callable[[], object], robust: bool = False) -> None:
        def call() -> None:
            with suppress(Exception) if robust else nullcontext():
                func()

        outer = callers_blocks if recording_journal() else blocks_of_test(connection)
        if not outer:
            djangos_own(func, robust)
        elif not after_inner_blocks(connection, outer, call):
            call()

    return patch.object(connection, "on_commit", on_commit)


@contextmanager
def _like_autocommit(connection: Any) -> Iterator[None]:
    """Wraps a job in a savepoint, so that a failed query does not break the test's transaction."""
    savepoint = connection.savepoint()
    try:
        yield
    finally:
        is_broken = connection.get_rollback()
        if not is_broken:
            try:
                connection.savepoint_commit(savepoint)
            except DatabaseError:
                is_broken = True
        if is_broken:
            connection.set_rollback(False)
            connection.savepoint_rollback(savepoint)
