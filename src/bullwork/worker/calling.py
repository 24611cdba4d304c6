"""Calls a handler inside the app's middleware, in the worker or in a pool process."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bullwork import wrapping
from bullwork.context import Current
from bullwork.parameters import Call

if TYPE_CHECKING:
    from bullwork.task import Task


async def call_handler(
    task: Task[..., Any], call: Call, job: Current, in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]
) -> Any:
    handler = partial(task.function, *call[0], **call[1])
    if not task.app.middlewares:
        return await _finished(handler() if task.is_async else await in_thread(handler))
    managers = [middleware(job) for middleware in task.app.middlewares]
    # Sync middleware goes to the handler's thread, since what it opens may belong there. The body of an
    # `async def` runs on the loop, also under a plain decorator.
    on_loop = task.is_async or inspect.iscoroutinefunction(inspect.unwrap(task.function))
    threaded = [] if on_loop else [manager for manager in managers if hasattr(manager, "__enter__")]
    async with wrapping.aentered(manager for manager in managers if manager not in threaded):
        return await _finished(handler() if task.is_async else await in_thread(partial(_wrapped, threaded, handler)))


async def _finished(value: Any) -> Any:
    # A plain decorator around an `async def` hides what it is until it is called.
    return await value if inspect.iscoroutine(value) else value


def _wrapped(managers: Sequence[Any], handler: Callable[[], Any]) -> Any:
    with wrapping.entered(managers):
        return handler()
