"""The backend that `django.tasks` sees."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.tasks import task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import Task, TaskResult
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued

import bullwork
from bullwork.brokers.contracts import Feature
from bullwork.brokers.registry import check_job_id
from bullwork.errors import InvalidOption
from bullwork.integrations.django import results
from bullwork.integrations.django.app import get_app
from bullwork.integrations.django.registry import Registry
from bullwork.model.message import Record
from bullwork.support import checks
from bullwork.support.bridge import run_blocking

if TYPE_CHECKING:
    from bullwork.workflow import Signature

P = ParamSpec("P")
R = TypeVar("R")

# Django makes a backend for each thread and async context. They share one app, and so its connections.
_registries: dict[str, Registry] = {}
_lock = threading.Lock()


class Backend(BaseTaskBackend):
    supports_defer = True
    supports_async_task = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.app = get_app(alias)
        with _lock:
            if alias not in _registries:
                _registries[alias] = Registry(type(self), self.app)
        self.registry = _registries[alias]
        self.registry.sender = type(self)
        features = self.app.backend.features
        self.supports_priority = Feature.PRIORITY in features
        self.supports_get_result = Feature.RESULTS in features

    def validate_task(self, task: Task[..., Any]) -> None:
        super().validate_task(task)
        # Django validates each task as it is defined, and a backend has no other way to learn of it.
        self.registry.register(task)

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
        if record is not None and record.message.task not in self.registry.tasks:
            self.app.import_tasks()
        result = None if record is None else self.registry.result_of(record)
        if result is None:
            raise TaskResultDoesNotExist(result_id)
        return result

    async def _enqueue(self, task: Task[P, R], args: Sequence[Any], kwargs: dict[str, Any]) -> TaskResult[P, R]:
        call = results.Call.of(task, args, kwargs)
        job = await self._routed(task, call).adelay(*call.as_arguments())
        return results.just_enqueued(task, job.id, call, self.alias)

    def signature(self, task: Task[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Signature[Any]:
        call = results.Call.of(task, args, kwargs)
        return self._routed(task, call).si(*call.as_arguments())

    def _routed(self, task: Task[..., Any], call: results.Call) -> bullwork.Task[..., Any]:
        self.validate_task(task)
        priority = results.to_bullwork_priority(task.priority) if self.supports_priority else None
        registered = self.app.tasks[task.module_path]
        return registered.using(queue=task.queue_name, eta=call.run_after, priority=priority)

    async def _record(self, id: str) -> Record | None:
        try:
            check_job_id(id := checks.job_id(id))
        except InvalidOption:
            return None
        backend = self.app.backend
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


def signature(task: Task[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Signature[Any]:
    """A call of a Django task, for a schedule or a workflow. It ignores the previous result, like `si`."""
    return get_backend(task.backend).signature(task, args, kwargs)
