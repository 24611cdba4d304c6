"""What to write in place of Celery's names. They only improve errors: none of these names works in bullwork."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, TypeVar

C = TypeVar("C", bound=type)

_BACKOFF = "backoff=Backoff.exponential(delay, cap=, jitter=), together with retries="
_ALWAYS_LATE = "nothing: a job is always acknowledged after it has run, so make the task safe to repeat"
_ALWAYS_JSON = "nothing: data is always JSON, and is decoded by the task's annotations"
_RESULTS = "App(results=url), which only RabbitMQ needs"
_TARGET = "the app after the command, as in `bullwork worker tasks:app`"

#: By the place where the name was used. Each text completes "In place of Celery's <name>, use ...".
_REPLACEMENTS = {
    "app option": {
        "broker": "App(url), with the URL as the first argument and no name for the app",
        "broker_url": "App(url)",
        "backend": _RESULTS,
        "result_backend": _RESULTS,
        "result_expires": "result_ttl=",
        "task_routes": "routes=, whose values are just the names of queues",
        "task_default_queue": "default_queue=",
        "task_annotations": "task_defaults=, over which a task's own options win",
        "task_time_limit": 'task_defaults={"time_limit": ...}',
        "task_acks_late": _ALWAYS_LATE,
        "task_serializer": _ALWAYS_JSON,
        "task_always_eager": "bullwork.testing.Sandbox, whose jobs run when you call drain()",
    },
    "task option": {
        "bind": "current() in the handler, as in current().id, and remove the parameter self",
        "base": "@app.middleware, or on_error= for failures",
        "max_retries": "retries=, which is 0 by default and retries every Exception unless you give retry_on=",
        "autoretry_for": "retry_on= together with retries=, since there are no retries by default",
        "dont_autoretry_for": "retry_on= with only the errors to retry, together with retries=",
        "retry_kwargs": "retries= and backoff=",
        "retry_backoff": _BACKOFF,
        "retry_backoff_max": _BACKOFF,
        "retry_jitter": _BACKOFF,
        "default_retry_delay": "backoff=Backoff.fixed(delay), together with retries=",
        "ignore_result": "store_result=, which has the opposite sense: ignore_result=True is store_result=False",
        "acks_late": _ALWAYS_LATE,
        "reject_on_worker_lost": "nothing: a job always runs again if its worker dies",
        "track_started": "nothing: a running job always has the state 'started'",
        "serializer": _ALWAYS_JSON,
        "pydantic": "nothing: annotate the parameter with the model, and pass the model itself",
    },
    "call option": {
        "task_id": "id=, with which a second call is ignored for as long as the first job is stored",
        "args": "the arguments of delay, as in task.using(countdown=10).delay(1, 2)",
        "kwargs": "the arguments of delay, as in task.using(countdown=10).delay(x=1)",
        "link": "chain(a.s(), b.s()).delay()",
        "link_error": "task.s(...).on_error(handler).delay()",
        "ignore_result": "@app.task(store_result=False)",
    },
    "app": {
        "send_task": "app.send(name, data), where data has the arguments by name",
        "AsyncResult": "app.job(id)",
        "autodiscover_tasks": "App(include=[...])",
        "conf": "the options of App(...)",
    },
    "task": {
        "apply_async": "task.using(countdown=10).delay(1, 2)",
        "retry": "`raise Retry(countdown=10)`, in a task that has retries=",
        "request": "current(), as in current().id",
    },
    "job": {
        "ready": "job.info().state.is_final",
        "state": "job.info().state, which is in lower case",
        "status": "job.info().state, which is in lower case",
        "result": "job.info().value, or job.get() to wait for it",
    },
    "current job": {
        "request": "current() itself, as in current().id and current().retries",
        "retry": "`raise Retry(countdown=10)`, in a task that has retries=",
        "update_state": "current().progress(value)",
    },
    "workflow part": {"apply_async": ".delay(), or .using(...).delay() to give options"},
    "command": {"beat": "`bullwork worker`, since every worker fires the schedules that app.schedule(...) declares"},
    "flag": {"-A": _TARGET, "--app": _TARGET},
    "worker flag": {
        "-Q": "-q, which serves the queues in strict order",
        "-l": "--log-level",
        "--max-tasks-per-child": "--max-jobs",
        "--max-memory-per-child": "--max-memory with a unit, as in 512MB",
    },
}


def hint(place: str, name: str) -> str:
    """A sentence that names the replacement, with a leading space; empty if Celery has no such name there."""
    replacement = _REPLACEMENTS.get(place, {}).get(name)
    return f" In place of Celery's {name}, use {replacement}." if replacement else ""


def explain_attributes(place: str) -> Callable[[C], C]:
    """A class decorator, after which reading one of Celery's attributes raises an AttributeError with the hint.

    A `__getattr__` would slow every attribute of the class, and make type checkers accept any name.
    """

    def decorate(cls: C) -> C:
        for name in _REPLACEMENTS[place]:
            setattr(cls, name, _MissingAttribute(place, name))
        return cls

    return decorate


class _MissingAttribute:
    """It has no `__set__`, so an instance or a subclass can still have an attribute of this name."""

    def __init__(self, place: str, name: str) -> None:
        self._place, self._name = place, name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(f"The {self._place} has no attribute {self._name!r}.{hint(self._place, self._name)}")
