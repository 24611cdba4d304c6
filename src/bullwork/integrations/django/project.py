"""One backend's bullwork app, and the Django tasks that it may run."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.tasks.base import Task, TaskContext, TaskResult
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_started

from bullwork.app import App
from bullwork.errors import InvalidOption, did_you_mean
from bullwork.integrations.django import discovery, results
from bullwork.integrations.django.lifecycle import FinishSignals
from bullwork.integrations.django.parameters import DjangoParameters
from bullwork.model.context import current
from bullwork.model.message import Record, State
from bullwork.model.options import TaskOptions
from bullwork.support import checks

if TYPE_CHECKING:
    from bullwork.worker.worker import Worker

_APP_OPTIONS = ("url", "namespace", "results", "lifespan", "visibility_timeout", "result_ttl", "include")
_TASK_OPTIONS = ("retries", "retry_on", "backoff", "time_limit", "soft_time_limit", "rate_limit", "max_concurrency")


class Project:
    def __init__(self, sender: type, alias: str, options: Mapping[str, Any]) -> None:
        self.sender = sender
        self._alias = alias
        given = {str(key).strip().lower(): value for key, value in options.items()}
        try:
            checks.keywords("OPTIONS", given, (*_APP_OPTIONS, "task_options"))
            self._task_options: Mapping[str, Mapping[str, Any]] = given.pop("task_options", {})
            for path, each in self._task_options.items():
                if not isinstance(each, Mapping):
                    raise InvalidOption("task_options maps a task's path or '*' to options: {'*': {'retries': 3}}.")
                checks.keywords(f"task_options[{path!r}]", each, _TASK_OPTIONS)
                TaskOptions.checked(each)
            self.app = App(given.pop("url", None) or _default_url(), **given)
        except InvalidOption as error:
            raise ImproperlyConfigured(f"TASKS[{alias!r}]: {error}") from None
        #: By module path. A name from the queue is only ever looked up here, and never imported.
        self.tasks: dict[str, Task[..., Any]] = {}
        self._has_discovered = False
        self.app.on_worker(self._prepare)

    def discover(self) -> None:
        if not self._has_discovered:
            self.app.import_tasks()
            # Also those declared for another backend, which `using(backend=...)` can send here.
            for task in discovery.find_tasks():
                self.register(task)
            self._has_discovered = True

    def register(self, task: Task[..., Any]) -> None:
        name = task.module_path
        if name in self.tasks and self.tasks[name].func is task.func:
            return

        def run(args: dict[str, Any], kwargs: dict[str, Any], run_after: datetime | None = None) -> Any:
            result = self._running()
            task_started.send_robust(self.sender, task_result=result)
            return results.as_json(task.func(*_context_for(result), *results.Call(args).positional(task), **kwargs))

        async def arun(args: dict[str, Any], kwargs: dict[str, Any], run_after: datetime | None = None) -> Any:
            result = self._running()
            await task_started.asend_robust(self.sender, task_result=result)
            return results.as_json(
                await task.func(*_context_for(result), *results.Call(args).positional(task), **kwargs)
            )

        options = {**self._task_options.get("*", {}), **self._task_options.get(name, {})}
        # A module that is imported again defines its tasks again.
        if name in self.tasks:
            del self.app.tasks[name]
        register = self.app.task(name, queue=task.queue_name, **options)
        registered = register(arun if inspect.iscoroutinefunction(task.func) else run)
        registered.parameters = DjangoParameters(task, registered.function)
        self.tasks[name] = task

    def result_of(self, record: Record) -> TaskResult[..., Any] | None:
        """None for a job that is not a call of a Django task."""
        message = record.message
        if (task := self.tasks.get(message.task)) is None:
            return None
        try:
            call = msgspec.json.decode(message.data, type=results.Call)
            task = task.using(
                priority=results.to_django_priority(message.options.priority),
                queue_name=message.queue,
                run_after=results.in_projects_zone(call.run_after),
                backend=self._alias,
            )
        except msgspec.DecodeError:
            return None
        except InvalidTask:
            pass  # Its queue has left the settings since. That is no reason to fail the job.
        return results.stored(task, record, call, self._alias)

    def _prepare(self, worker: Worker) -> None:
        self.discover()
        for path in self._task_options.keys() - {"*", *self.tasks}:
            hint = did_you_mean(path, self.tasks)
            raise InvalidOption(f"TASKS[{self._alias!r}] has task_options for {path!r}, which is not a task.{hint}")
        worker.extensions.append(lambda controls: FinishSignals(self.sender, self.tasks, self.result_of, controls.pump))

    def _running(self) -> TaskResult[..., Any]:
        result = self.result_of(Record(current().message, State.STARTED, started_at=time.time()))
        assert result is not None
        return result


def _context_for(result: TaskResult[..., Any]) -> list[TaskContext[..., Any]]:
    return [TaskContext(task_result=result)] if result.task.takes_context else []


def _default_url() -> str | None:
    """A web server and a worker rarely share a working directory, so the file goes in the project's."""
    folder = getattr(settings, "BASE_DIR", None)
    if folder is None or os.environ.get("BULLWORK_URL", "").strip():
        return None
    return f"sqlite:///{os.path.join(folder, 'bullwork.db')}"
