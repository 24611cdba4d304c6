"""What a framework in this process, which today means Django, needs done around each job and hook."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from bullwork.client.runtime import Middleware
from bullwork.model.context import Current

#: Set around a test's worker that runs one job at a time. Its hooks can then take turns with its jobs.
sandbox_turn: ContextVar[asyncio.Lock | None] = ContextVar("bullwork.sandbox_turn", default=None)


async def _call_on_loop(hook: Callable[[], object]) -> None:
    if inspect.isawaitable(returned := hook()):
        await returned


class Framework(NamedTuple):
    #: These wrap the app's own middleware.
    middlewares: tuple[Middleware, ...] = ()
    call_hook: Callable[[Callable[[], object]], Awaitable[None]] = _call_on_loop
    #: True if a middleware may give an async context manager for a `def` handler.
    needs_loop: bool = False

    def managers_for(self, job: Current, middlewares: Sequence[Middleware]) -> list[Any]:
        return [middleware(job) for middleware in (*self.middlewares, *middlewares)]


def is_django_set_up() -> bool:
    return "django.apps" in sys.modules and bool(sys.modules["django.apps"].apps.ready)


def framework_in_use() -> Framework:
    """Call it inside the app's lifespan, since that may be what sets the framework up."""
    if not is_django_set_up():
        return Framework()
    from bullwork.worker import django_orm, django_sharing

    if shared := django_sharing.shared.get():
        return Framework((shared.take_turn, shared.lend_to_thread), shared.call_hook, needs_loop=True)
    if (turn := sandbox_turn.get()) and django_orm.has_database_in_memory():
        call_hook = partial(django_orm.call_hook_in_turn, turn)
        return Framework((lambda _: turn, django_orm.fresh_connections), call_hook, needs_loop=True)
    return Framework((django_orm.fresh_connections,), django_orm.call_hook)
