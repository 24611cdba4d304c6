"""Calls a handler inside the app's middleware, in the worker or in a pool process."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from bullwork.client.runtime import Runtime
from bullwork.model.context import Current
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import NO_RESULT
from bullwork.support.wrapping import Unswallowing

#: A handler's value, and the JSON that is stored for it.
Result: TypeAlias = tuple[Any, bytes]
InThread: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
#: Given what ended a call, if anything did. It raises if the attempt fails for another reason than that.
Check: TypeAlias = Callable[[BaseException | None], None]


def encoded(task: TaskDefinition, value: Any) -> Result:
    is_stored = task.options.store_result and value is not NO_RESULT
    return value, task.parameters.encode_result(value) if is_stored else b"null"


def handler_of(app: Runtime, job: Current, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """Once it has been called, the job's journal must be closed, if it has one."""
    handler = partial(job.definition.function, *args, **kwargs)
    if not job.definition.options.durable:
        return handler
    job.journal = app.journal(job)
    return partial(job.journal.guard, handler)


def runs_on_loop(task: TaskDefinition) -> bool:
    """The body of an `async def` does, also under a plain decorator."""
    return task.is_async or inspect.iscoroutinefunction(inspect.unwrap(task.function))


async def call_handler(
    task: TaskDefinition,
    managers: Sequence[Any],
    handler: Callable[[], Any],
    in_thread: InThread,
    check: Check = lambda error: None,
) -> Result:
    """Whatever fails the attempt is raised inside the managers, so that a transaction there rolls back."""
    if not managers:
        value = handler() if task.is_async else await in_thread(handler)
        # A plain decorator around an `async def` hides what it is until it is called.
        return encoded(task, await value if inspect.iscoroutine(value) else value)
    # Sync middleware goes to the handler's thread, since what it opens may belong there.
    threaded = [] if runs_on_loop(task) else [manager for manager in managers if hasattr(manager, "__enter__")]

    def begin() -> Any:
        value = handler()
        return value if inspect.iscoroutine(value) else encoded(task, value)

    async def finish() -> Result:
        begun: Any = begin() if task.is_async else await in_thread(partial(_within, threaded, begin, check))
        return encoded(task, await begun) if inspect.iscoroutine(begun) else begun

    return await _awithin([manager for manager in managers if manager not in threaded], finish, check)


# These two check at every level, because a time limit can also run out inside a middleware.


def _within(managers: Sequence[Any], body: Callable[[], Any], check: Check) -> Any:
    try:
        if managers:
            with Unswallowing(managers[0]):
                result = _within(managers[1:], body, check)
        else:
            result = body()
    except BaseException as error:
        check(error)
        raise
    check(None)
    return result


async def _awithin(managers: Sequence[Any], body: Callable[[], Awaitable[Result]], check: Check) -> Result:
    try:
        if managers:
            async with Unswallowing(managers[0]):
                result = await _awithin(managers[1:], body, check)
        else:
            result = await body()
    except BaseException as error:
        check(error)
        raise
    check(None)
    return result
