"""Calling a task as a plain function."""

from __future__ import annotations

import inspect
import time
from collections.abc import Coroutine, Mapping, Sequence
from functools import cached_property
from typing import Any

from bullwork.client.runtime import Runtime
from bullwork.errors import NoCurrentJob
from bullwork.model.context import Current, direct_call
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import Message, new_id


class _DirectCall(Current):
    """What `current()` returns in a task that was called as a function. It is the only attempt, and stores nothing."""

    def __init__(self, app: Runtime, task: TaskDefinition) -> None:
        self._app, self.definition = app, task

    @cached_property
    def message(self) -> Message:  # type: ignore[override]
        task, app = self.definition, self._app
        queue = app.queue_of(task)
        # An id of its own, since handlers use theirs as an idempotency key.
        return Message(new_id(), task.name, queue, b"{}", time.time())

    @cached_property
    def resources(self) -> Any:
        if self._app.lifespan is not None:
            raise NoCurrentJob(
                f"{self.task} was called directly, and only a worker has the lifespan's resources. "
                "Enqueue the task with .delay() instead of calling it."
            )

    @property
    def allowed_retries(self) -> int:
        return 0

    def report_progress(self, value: bytes) -> None:
        pass

    def report_line(self, line: str) -> None:
        pass


def call_directly(app: Runtime, task: TaskDefinition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the task's function so that `current()` works in it. Inside a job, `current()` still returns that job."""
    call, outer = _DirectCall(app, task), direct_call.get()
    direct_call.set(call)
    try:
        value = task.function(*args, **kwargs)
    finally:
        direct_call.set(outer)
    return _await_directly(call, value) if inspect.iscoroutine(value) else value


async def _await_directly(call: _DirectCall, body: Coroutine[Any, Any, Any]) -> Any:
    outer = direct_call.get()
    direct_call.set(call)
    try:
        return await body
    finally:
        # The garbage collector may close an abandoned coroutine in another context, which must be left alone.
        if direct_call.get() is call:
            direct_call.set(outer)
