"""Enqueued jobs as a test sees them, and matching them against an expected call."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from bullwork.client.job import Job
from bullwork.errors import InvalidArguments, InvalidOption, did_you_mean
from bullwork.model.definition import stored_names
from bullwork.model.message import Message
from bullwork.model.plain import as_datetime, plain
from bullwork.task import Task

if TYPE_CHECKING:
    from bullwork.app import App

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


@dataclass(frozen=True)
class Enqueued:
    """A job that was enqueued in a sandbox."""

    job: Job[Any]
    task: str
    queue: str
    #: By parameter name, as the handler will get them, defaults included. Empty if the data fits no call.
    arguments: dict[str, Any]
    #: As plain JSON values.
    data: Any
    #: Seconds from the enqueue until it is due.
    countdown: float
    eta: datetime | None
    priority: int | None
    headers: dict[str, str]
    fair_key: str | None
    order_key: str | None

    @classmethod
    def of(cls, app: App, message: Message) -> Enqueued:
        task, data, options = app.tasks.get(message.task), plain(message.data), message.options
        if task is None:
            arguments = data if isinstance(data, dict) else {}
        else:
            try:
                arguments = task.parameters.by_name(task.parameters.decode(message.data))
            except InvalidArguments:
                arguments = {}
        return cls(
            job=Job(app, message.id, message.queue),
            task=task.name if task else message.task,
            queue=message.queue,
            arguments=arguments,
            data=data,
            countdown=round(message.eta - message.enqueued_at, 3) if message.eta else 0.0,
            eta=as_datetime(message.eta),
            priority=options.priority or None,
            headers=dict(options.headers or {}),
            fair_key=options.fair_key,
            order_key=options.order_key,
        )

    def __str__(self) -> str:
        delay = f", due in {self.countdown:g} s" if self.countdown else ""
        return f"{_call(self.task, self.arguments)} on {self.queue!r}{delay}"


class Expected:
    """A call of a task. Arguments that it leaves out may be anything."""

    def __init__(self, app: App, task: Task[..., Any] | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # Each of these mistakes would let assert_not_enqueued pass whatever the code did.
        if not isinstance(task, Task | str):
            raise InvalidOption(f"Give a task or a task's name, not {task!r}.")
        if isinstance(task, Task) and task.app is not app:
            raise InvalidOption(f"{task.name} belongs to another app than this sandbox's.")
        known = task if isinstance(task, Task) else app.tasks.get(task.strip())
        self.task = known.name if known else str(task).strip()
        self._names = stored_names(self.task, app.tasks) if known else (self.task,)
        if known is None and args:
            raise InvalidArguments(f"This app has no task {self.task!r}, so give its arguments by name.")
        try:
            takes = known and known.parameters.interface._replace(required=())
            self._arguments = takes.bind(args, kwargs) if takes else dict(kwargs)
        except TypeError as error:
            assert known is not None
            names = known.parameters.names
            hint = "".join(did_you_mean(name, names) for name in kwargs if name not in names)
            raise InvalidArguments(f"No call of {self.task} can match: {error}.{hint}") from None

    def __str__(self) -> str:
        return _call(self.task, self._arguments) if self._arguments else self.task

    def matches(self, job: Enqueued) -> bool:
        return job.task in self._names and not self._differences(job)

    def compared_with(self, jobs: Sequence[Enqueued], most: int = 20) -> str:
        """Lists the jobs, this task's first, each with how it differs."""
        if not jobs:
            return "Nothing was enqueued."
        lines = ["Enqueued:"]
        for job in sorted(jobs, key=lambda job: (not self.matches(job), job.task not in self._names))[:most]:
            lines.append(f"  {job}")
            lines += [f"    {difference}" for difference in self._differences(job) if job.task in self._names]
        if len(jobs) > most:
            lines.append(f"  and {len(jobs) - most:,} more")
        return "\n".join(lines)

    def _differences(self, job: Enqueued) -> list[str]:
        return [
            f"{name} is {_short.repr(job.arguments[name]) if name in job.arguments else 'missing'}, "
            f"not {_short.repr(value)}"
            for name, value in self._arguments.items()
            if name not in job.arguments or value != job.arguments[name]
        ]


def _call(task: str, arguments: Mapping[str, Any]) -> str:
    return f"{task}({', '.join(f'{name}={_short.repr(value)}' for name, value in arguments.items())})"
