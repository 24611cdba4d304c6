"""Calls a handler inside the app's middleware, in the worker or in a pool process."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from types import CoroutineType
from typing import Any, TypeAlias

from bullwork.client.runtime import Runtime
from bullwork.model.context import Current
from bullwork.model.definition import TaskDefinition
from bullwork.model.journal import NO_RESULT
from bullwork.support.wrapping import NonSuppressing

#: A handler's value, and the JSON that is stored for it.
Result: TypeAlias = tuple[Any, bytes]
#: Any handler may return a coroutine to await, since a plain decorator can hide an `async def`.
SyncResult: TypeAlias = "Result | CoroutineType[Any, Any, Any]"
InThread: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]
#: Takes the error that ended a call, or None. It raises if the attempt has failed for some other reason.
Check: TypeAlias = Callable[[BaseException | None], None]


def encoded(task: TaskDefinition, value: Any) -> Result:
    is_stored = task.options.store_result and value is not NO_RESULT
    return value, task.parameters.encode_result(value) if is_stored else b"null"


def handler_of(app: Runtime, job: Current, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """The handler with its arguments bound. If the job has a journal after the call, the caller must close it."""
    handler = partial(job.definition.function, *args, **kwargs)
    if not job.definition.options.durable:
        return handler
    job.journal = app.journal(job)
    return partial(job.journal.guard, handler)


async def call_handler(
    task: TaskDefinition,
    managers: Sequence[Any],
    handler: Callable[[], Any],
    in_thread: InThread,
    check: Check = lambda error: None,
) -> Result:
    """Whatever fails the attempt is raised inside the managers, so that a transaction there rolls back."""
    # Sync middleware goes to the handler's thread, since what it opens may belong there.
    threaded = [] if task.runs_on_loop else [manager for manager in managers if hasattr(manager, "__enter__")]

    async def call() -> Result:
        function = partial(call_sync, task, threaded, handler, check)
        result = function() if task.is_async else await in_thread(function)
        return result if isinstance(result, tuple) else encoded(task, await result)

    if not managers:
        return await call()
    return await _awithin([manager for manager in managers if manager not in threaded], call, check)


def call_sync(task: TaskDefinition, managers: Sequence[Any], handler: Callable[[], Any], check: Check) -> SyncResult:
    """Calls the handler in this thread, inside sync context managers."""
    if managers:
        return _within(managers, partial(call_sync, task, (), handler, check), check)
    value = handler()
    return value if isinstance(value, CoroutineType) else encoded(task, value)


# The next two call `check` at every level, because a time limit can also run out inside a middleware.


def _within(managers: Sequence[Any], body: Callable[[], SyncResult], check: Check) -> SyncResult:
    try:
        if managers:
            with NonSuppressing(managers[0]):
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
            async with NonSuppressing(managers[0]):
                result = await _awithin(managers[1:], body, check)
        else:
            result = await body()
    except BaseException as error:
        check(error)
        raise
    check(None)
    return result
