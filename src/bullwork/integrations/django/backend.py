"""The face that Django sees."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import Task, TaskResult
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.json import normalize_json

from bullwork import checks
from bullwork.app import App
from bullwork.bridge import run_blocking
from bullwork.brokers.contracts import Feature
from bullwork.errors import InvalidOption
from bullwork.integrations.django import results
from bullwork.integrations.django.project import Project
from bullwork.message import Record

P = ParamSpec("P")
R = TypeVar("R")

# Django makes a backend for each thread and async context. They share one app, and so its connections.
_projects: list[tuple[str, Mapping[str, Any], Project]] = []
_projects_lock = threading.RLock()


class Backend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        #: A worker drains earlier queues first.
        self.queue_order: list[str] = list(params.get("QUEUES", self.queues))
        with _projects_lock:
            known = (project for name, options, project in _projects if (name, options) == (alias, self.options))
            if (project := next(known, None)) is None:
                _projects.append((alias, self.options, project := Project(type(self), alias, self.options)))
        self.project = project
        features = project.app.backend.features
        self.supports_priority = Feature.PRIORITY in features
        self.supports_get_result = Feature.RESULTS in features

    def validate_task(self, task: Task[..., Any]) -> None:
        super().validate_task(task)
        # Django validates each task as it is defined, which is the only word of it that a backend gets.
        self.project.register(task)

    def enqueue(self, task: Task[P, R], args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult[P, R]:
        result = run_blocking(self._enqueue(task, args, kwargs))
        task_enqueued.send(type(self), task_result=result)
        return result

    async def aenqueue(self, task: Task[P, R], args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult[P, R]:
        result = await self._enqueue(task, args, kwargs)
        await task_enqueued.asend(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        return run_blocking(self.aget_result(result_id))

    async def aget_result(self, result_id: str) -> TaskResult[..., Any]:
        if not self.supports_get_result:
            raise NotImplementedError("This backend keeps no results. Give it a store with the 'results' option.")
        record = await self._record(str(result_id))
        if record is not None and record.message.task not in self.project.tasks:
            self.project.discover()
        result = None if record is None else self.project.result_of(record)
        if result is None:
            raise TaskResultDoesNotExist(result_id)
        return result

    async def _enqueue(self, task: Task[P, R], args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult[P, R]:
        self.validate_task(task)
        run_after = task.run_after
        if run_after is not None and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after, timezone.get_default_timezone())
        plain: Any = normalize_json([args, kwargs])
        call = results.Call(plain[0], plain[1], run_after)
        priority = results.to_bullwork_priority(task.priority) if self.supports_priority else None
        routed = self.project.app.tasks[task.module_path].using(queue=task.queue_name, eta=run_after, priority=priority)
        job = await routed.adelay(call.args, call.kwargs, *([run_after] if run_after else []))
        return results.just_enqueued(task, job.id, call, self.alias)

    async def _record(self, id: str) -> Record | None:
        try:
            id = checks.job_id(id)
        except InvalidOption:
            return None
        backend = self.project.app.backend
        for queue in sorted(self.queues or await backend.broker.queues()):
            if record := (await backend.need_jobs("Reading a result").get(queue, [id]))[0]:
                return record
        return None


def get_backend(alias: str) -> Backend:
    backend = task_backends[alias]
    if not isinstance(backend, Backend):
        raise ImproperlyConfigured(
            f"TASKS[{alias!r}] uses {type(backend).__name__}. "
            'Set its BACKEND to "bullwork.integrations.django.Backend", or name another alias.'
        )
    return backend


def get_app(alias: str = "default") -> App:
    """The bullwork app behind a backend. It imports no tasks, so any module may call it as it loads."""
    return get_backend(alias).project.app
