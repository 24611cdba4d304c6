"""Jobs in Django's terms."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum
from functools import lru_cache
from itertools import count, islice
from typing import Any

import msgspec
from django.conf import settings
from django.tasks.base import TASK_MAX_PRIORITY, Task, TaskError, TaskResult, TaskResultStatus
from django.utils import timezone
from django.utils.json import normalize_json

from bullwork.model.message import ErrorInfo, Record, State
from bullwork.model.plain import as_datetime, plain
from bullwork.serialization.decorators import interface_of
from bullwork.serialization.scalars import simplified

_interface_of = lru_cache(maxsize=1024)(interface_of)

_STATUSES = {
    State.STARTED: TaskResultStatus.RUNNING,
    State.SUCCESS: TaskResultStatus.SUCCESSFUL,
    State.FAILURE: TaskResultStatus.FAILED,
    State.REVOKED: TaskResultStatus.FAILED,
}


class Call(msgspec.Struct):
    """The data of a Django task's job."""

    #: The positional arguments, in order. They have their parameters' names so that secrets can be masked.
    args: dict[str, Any] = {}
    kwargs: dict[str, Any] = {}
    run_after: datetime | None = None

    @classmethod
    def of(cls, task: Task[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        run_after = task.run_after
        if run_after is not None and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        plain: Any = as_json([args, kwargs])
        return cls(dict(zip(_positional_names(task), plain[0], strict=False)), plain[1], run_after)

    def as_arguments(self) -> tuple[Any, ...]:
        """For the bullwork task that runs it."""
        return (self.args, self.kwargs, self.run_after) if self.run_after else (self.args, self.kwargs)

    def positional(self, task: Task[..., Any]) -> list[Any]:
        """The positional arguments. It matches them by name, since data written by hand may have any order.

        If a parameter has been renamed since the enqueue, it uses the stored order instead.
        """
        names = list(islice(_positional_names(task), len(self.args)))
        return [self.args[name] for name in (names if self.args.keys() == set(names) else self.args)]


def as_json(value: Any) -> Any:
    """Django's rules for a task's values, which also take lazy text and numpy's numbers here."""
    return normalize_json(_simplified(value))


def _simplified(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _simplified(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_simplified, value))
    # An enum's member is stored as its plain value too, but its class can be noted.
    return value if isinstance(value, Enum) else simplified(value)


def _positional_names(task: Task[..., Any]) -> Iterator[str]:
    """Yields names without end. Those after the named parameters are numbered."""
    takes = _interface_of(task.func).without_first(int(task.takes_context))
    yield from takes.positional
    yield from (f"{takes.rest or 'args'}[{number}]" for number in count())


def to_bullwork_priority(priority: int) -> int:
    """Even Django's default gets a priority, since a job with none would run after those with a negative one."""
    return TASK_MAX_PRIORITY + 1 - int(priority)


def to_django_priority(priority: int) -> int:
    return max(TASK_MAX_PRIORITY + 1 - priority, -TASK_MAX_PRIORITY) if priority else 0


def just_enqueued(task: Task[Any, Any], id: str, call: Call, alias: str) -> TaskResult[Any, Any]:
    return TaskResult(
        task=task,
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=call.positional(task),
        kwargs=call.kwargs,
        backend=alias,
        errors=[],
        worker_ids=[],
    )


def stored(task: Task[..., Any], record: Record, call: Call, alias: str) -> TaskResult[..., Any]:
    message, history = record.message, record.message.history
    errors = [attempt.error for attempt in history]
    if record.state.is_final and record.error is not None and errors[-1:] != [record.error]:
        errors.append(record.error)
    workers = [attempt.worker or "" for attempt in history]
    starts = [attempt.started_at for attempt in history]
    # An attempt that failed is in the history already.
    if record.state in (State.STARTED, State.SUCCESS):
        workers.append(message.token.partition(":")[0])
        starts.append(record.started_at)
    result = TaskResult(
        task=task,
        id=message.id,
        status=_STATUSES.get(record.state, TaskResultStatus.READY),
        enqueued_at=_moment(message.enqueued_at),
        started_at=_moment(starts[0]) if starts else None,
        last_attempted_at=_moment(starts[-1]) if starts else None,
        finished_at=_moment(record.finished_at) if record.state.is_final else None,
        args=call.positional(task),
        kwargs=call.kwargs,
        backend=alias,
        errors=[
            TaskError(exception_class_path=_class_path(error), traceback=error.traceback or str(error))
            for error in errors
        ],
        worker_ids=workers,
    )
    if record.state is State.SUCCESS:
        object.__setattr__(result, "_return_value", plain(record.value))
    return result


def in_projects_zone(moment: datetime | None) -> datetime | None:
    if moment is None or settings.USE_TZ or timezone.is_naive(moment):
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def _moment(seconds: float | None) -> datetime | None:
    return in_projects_zone(as_datetime(seconds))


def _class_path(error: ErrorInfo) -> str:
    """An error keeps only its class's bare name. The module is in the traceback's line for it."""
    said = re.escape(f": {error.message[:1000]}") if error.message else "$"
    lines = re.findall(rf"^(?:  \| )?((?:[\w<>]+\.)*{re.escape(error.type)}){said}", error.traceback, re.MULTILINE)
    if lines and "." in lines[-1]:
        return str(lines[-1])
    if hasattr(builtins, error.type):
        return f"builtins.{error.type}"
    return "bullwork.errors.JobRevoked" if error.type == "JobRevoked" else "bullwork.errors.JobFailed"
