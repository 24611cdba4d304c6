"""What a framework in this process expects around jobs and hooks. Ask inside the lifespan, which may set one up."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from bullwork.client.runtime import Middleware
from bullwork.model.context import Current


async def _call_on_loop(hook: Callable[[], object]) -> None:
    if inspect.isawaitable(returned := hook()):
        await returned


class Framework(NamedTuple):
    #: These go outside the app's own.
    middlewares: tuple[Middleware, ...] = ()
    call_hook: Callable[[Callable[[], object]], Awaitable[None]] = _call_on_loop

    def managers_for(self, job: Current, middlewares: Sequence[Middleware]) -> list[Any]:
        return [middleware(job) for middleware in (*self.middlewares, *middlewares)]


def framework_in_use() -> Framework:
    if "django.apps" not in sys.modules or not sys.modules["django.apps"].apps.ready:
        return Framework()
    from bullwork.worker import django_orm

    return Framework((django_orm.fresh_connections,), django_orm.call_hook)
