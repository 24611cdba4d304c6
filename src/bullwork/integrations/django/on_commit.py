"""Tasks that can wait for Django's transaction before they enqueue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS

from bullwork.client.task import P, R
from bullwork.integrations.django.held_back import at_commit
from bullwork.support.bridge import run_blocking
from bullwork.task import AsyncTask, SyncTask, Task
from bullwork.worker.django_sharing import blocks_of_test, in_transaction, shared


class DjangoTask(Task[P, R]):
    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Checks the call now, and enqueues it once the open `atomic()` blocks commit. With none open, that is now."""
        route, data = self.route, self.parameters.encode(args, kwargs)
        _after_commits(_transactions(), lambda: run_blocking(route.enqueue((data,))))

    async def adelay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        await sync_to_async(partial(self.delay_on_commit, *args, **kwargs))()


class SyncDjangoTask(DjangoTask[P, R], SyncTask[P, R]):
    pass


class AsyncDjangoTask(DjangoTask[P, R], AsyncTask[P, R]):
    pass


def _transactions() -> list[Any]:
    """A `TestCase` opens blocks on all of its databases, but `captureOnCommitCallbacks` stands in for one commit."""
    found = in_transaction()
    own = [each for each in found if len(each.atomic_blocks) > blocks_of_test(each)]
    return own or [each for each in found if each.alias == DEFAULT_DB_ALIAS] or found[:1]


def _after_commits(connections: list[Any], action: Callable[[], object]) -> None:
    """A rollback of any of them drops its callback, so that the count is never reached."""
    waiting = {each.alias for each in connections}

    def committed(alias: str) -> None:
        waiting.discard(alias)
        if not waiting:
            action()

    if not connections:
        action()
    for each in connections:
        callback = partial(committed, each.alias)
        if shared.get() is None:
            each.on_commit(callback)
        # A test's own blocks must not hold up a handler's enqueue, which a durable job records in its turn.
        elif not at_commit(each, callback):
            callback()
