"""Tasks that can wait for Django's transaction before they enqueue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from bullwork.client.task import P, R
from bullwork.integrations.django.database import require_djangos_thread
from bullwork.support.bridge import run_blocking
from bullwork.task import AsyncTask, SyncTask, Task
from bullwork.worker.django_transactions import in_transaction, will_commit


class DjangoTask(Task[P, R]):
    """A task that can also be enqueued when Django's transaction commits."""

    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Checks the call now, and enqueues it once the open `atomic()` blocks commit. With none open, that is now."""
        require_djangos_thread()
        route, data = self.route, self.parameters.encode(args, kwargs)
        _after_commits(_transactions(), lambda: run_blocking(route.enqueue((data,))))

    async def adelay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        await sync_to_async(partial(self.delay_on_commit, *args, **kwargs))()


class SyncDjangoTask(DjangoTask[P, R], SyncTask[P, R]):
    pass


class AsyncDjangoTask(DjangoTask[P, R], AsyncTask[P, R]):
    pass


def _transactions() -> list[Any]:
    """The connections whose commits the enqueue must wait for.

    A `TestCase` opens blocks on all of its databases, but `captureOnCommitCallbacks` simulates the commit of only one.
    """
    if own := list(filter(will_commit, connections.all(initialized_only=True))):
        return own
    of_test = in_transaction()
    return [each for each in of_test if each.alias == DEFAULT_DB_ALIAS] or of_test[:1]


def _after_commits(transactions: list[Any], action: Callable[[], object]) -> None:
    """Runs the action once all have committed. A rollback of one drops its callback, so the action never runs."""
    waiting = {each.alias for each in transactions}

    def committed(alias: str) -> None:
        waiting.discard(alias)
        if not waiting:
            action()

    if not transactions:
        action()
    for each in transactions:
        each.on_commit(partial(committed, each.alias))
