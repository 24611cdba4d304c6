"""The tasks of `django.tasks` that an app may run, each as a bullwork task."""

from __future__ import annotations

import inspect
import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec
from django.tasks.base import Task, TaskContext, TaskResult
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_started

from bullwork.integrations.django import results
from bullwork.integrations.django.app import ProjectApp
from bullwork.integrations.django.lifecycle import FinishSignals
from bullwork.integrations.django.parameters import DjangoParameters
from bullwork.model.context import current
from bullwork.model.message import Record, State

if TYPE_CHECKING:
    from bullwork.worker.worker import Worker


class Registry:
    def __init__(self, sender: type, app: ProjectApp) -> None:
        self.sender = sender
        self.app = app
        #: By module path. A name from the queue is only ever looked up here, and never imported.
        self.tasks: dict[str, Task[..., Any]] = app.django_tasks
        app.worker_setups.append(self._prepare)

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

        # A module that is imported again defines its tasks again.
        if name in self.tasks:
            self.app.tasks.pop(name, None)
        self.tasks[name] = task
        runner = arun if inspect.iscoroutinefunction(task.func) else run
        registered = self.app.declare(runner, {"name": name, "queue": task.queue_name})
        registered.parameters = DjangoParameters(task, registered.function)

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
                backend=self.app.alias,
            )
        except msgspec.DecodeError:
            return None
        except InvalidTask:
            pass  # Its queue has left the settings since. That is no reason to fail the job.
        return results.stored(task, record, call, self.app.alias)

    def _prepare(self, worker: Worker) -> None:
        worker.extensions.append(lambda controls: FinishSignals(self.sender, self.tasks, self.result_of, controls.pump))

    def _running(self) -> TaskResult[..., Any]:
        result = self.result_of(Record(current().message, State.STARTED, started_at=time.time()))
        assert result is not None
        return result


def _context_for(result: TaskResult[..., Any]) -> list[TaskContext[..., Any]]:
    return [TaskContext(task_result=result)] if result.task.takes_context else []
