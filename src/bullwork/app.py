"""The application: its settings, its tasks, and the way in to everything stored.

Methods import what they need themselves. So a program can declare its tasks without loading asyncio, a broker or any
feature that it does not use, which would nearly double the time that it takes to start.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

from bullwork.client.enqueue_middleware import EnqueueMiddleware
from bullwork.client.job_owner import JobOwner
from bullwork.client.runtime import Middleware, Runtime
from bullwork.client.task import with_options
from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.model.context import Current
from bullwork.model.definition import stored_names
from bullwork.model.journal import Journal
from bullwork.model.message import State
from bullwork.model.options import CallKeywords, CallOptions, TaskKeywords, TaskOptions
from bullwork.serialization import codec
from bullwork.support import checks
from bullwork.support.blocking import run_blocking
from bullwork.support.checks import Duration
from bullwork.task import AsyncTask, SyncTask, Task

if TYPE_CHECKING:
    from bullwork.admin.alerts import Alert
    from bullwork.admin.dead_groups import DeadLetterGroup
    from bullwork.admin.dead_letters import Selection, Which
    from bullwork.admin.schedules import Schedules
    from bullwork.admin.search import FoundJobs, SearchKeywords
    from bullwork.client.events import EventStream
    from bullwork.client.info import JobInfo
    from bullwork.client.job import Job
    from bullwork.client.presence import WorkerInfo
    from bullwork.client.producer import Route
    from bullwork.client.queue import Queue
    from bullwork.durable import AsyncStep, Step, StepKeywords, SyncStep
    from bullwork.durable.recorder import HistoryStore
    from bullwork.schedule import Schedule, ScheduleInfo, ScheduleKeywords, SchedulePage
    from bullwork.worker.settings import WorkerKeywords
    from bullwork.worker.worker import Worker
    from bullwork.workflow import Part, Workflow, WorkflowPage

P = ParamSpec("P")
R = TypeVar("R")

M = TypeVar("M", bound=Middleware)
E = TypeVar("E", bound=EnqueueMiddleware)
W = TypeVar("W", bound="Callable[[Worker], object]")


class _TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...


class _StepDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncStep[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncStep[P, R]: ...


class App(Runtime):
    """Your tasks, and the broker that holds their jobs. Nothing connects until the app is first used."""

    tasks: dict[str, Task[..., Any]]
    _sync_task: type[Task[..., Any]] = SyncTask
    _async_task: type[Task[..., Any]] = AsyncTask
    _has_worker = False

    @cached_property
    def declared_schedules(self) -> dict[str, Schedule]:
        return {}

    @cached_property
    def worker_setups(self) -> list[Callable[[Worker], object]]:
        return []

    @cached_property
    def job_owner(self) -> JobOwner:
        from bullwork.durable.owner import ParentOwner
        from bullwork.schedule.endings import ScheduleOwner

        class Owner(ScheduleOwner, ParentOwner): ...

        return Owner(self)

    @property
    def _schedules(self) -> Schedules:
        from bullwork.admin.schedules import Schedules

        return Schedules(self, self.declared_schedules)

    @cached_property
    def _history_store(self) -> HistoryStore:
        from bullwork.durable.recorder import HistoryStore

        return HistoryStore(self)

    def journal(self, job: Current) -> Journal:
        from bullwork.durable.journal import RunJournal

        return RunJournal(self, job, self._history_store)

    # Declaring

    @overload
    def task(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def task(self, function: Callable[P, R], /) -> SyncTask[P, R]: ...
    @overload
    def task(self, name: str, /, **options: Unpack[TaskKeywords]) -> _TaskDecorator: ...
    @overload
    def task(self, /, **options: Unpack[TaskKeywords]) -> _TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """Registers a function as a task. Write `@app.task`, or `@app.task(...)` with options."""
        if isinstance(function, str):
            function, options = None, {**options, "name": function}
        checked = TaskOptions.checked(options, self._task_defaults)

        def register(function: Callable[..., Any]) -> Task[..., Any]:
            kind = self._async_task if inspect.iscoroutinefunction(function) else self._sync_task
            task: Task[..., Any] = kind(self, function, checked)
            names = (task.name, *checked.aliases)
            replaced = {name: self.tasks[name] for name in names if name in self.tasks}
            for name, other in replaced.items():
                if not _redefines(function, other.function):
                    raise InvalidOption(
                        f"The task name {name!r} is taken by {other.function.__module__}."
                        f"{other.function.__qualname__}. Give one of them another with name=."
                    )
            if task.options.limit_group:
                task.check_group(self.tasks.values())
            self.tasks.update(dict.fromkeys(names, task))
            # An alias that the new definition has dropped must not go on running the old code.
            for name in [name for old in replaced.values() for name in (old.name, *old.options.aliases)]:
                if self.tasks.get(name) in replaced.values():
                    self.tasks[name] = task
            return task

        return register if function is None else register(function)

    @overload
    def step(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncStep[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def step(self, function: Callable[P, R], /) -> SyncStep[P, R]: ...
    @overload
    def step(self, name: str, /, **options: Unpack[StepKeywords]) -> _StepDecorator: ...
    @overload
    def step(self, /, **options: Unpack[StepKeywords]) -> _StepDecorator: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:
        """Makes a function a step: a job that calls it stores the result, and does not run it again."""
        from bullwork.durable import steps

        if isinstance(function, str):
            function, options = None, {**options, "name": function}

        def register(function: Callable[..., Any]) -> Step[..., Any]:
            step = steps.declare(self, function, options)
            other = self.steps.get(step.name)
            # One that is defined inside a function is made again at each call of that.
            if other and not (_redefines(function, other.function) or _has_same_code(function, other.function)):
                raise InvalidOption(
                    f"The step name {step.name!r} is taken by {other.function.__module__}."
                    f"{other.function.__qualname__}. Give one of them another with name=."
                )
            self.steps[step.name] = step.definition
            return step

        return register if function is None else register(function)

    def schedule(self, name: str, call: Part[Any], /, **options: Unpack[ScheduleKeywords]) -> Schedule:
        """Declares a periodic job or workflow, by `cron` or `every`. The workers that run this call fire it."""
        from bullwork.schedule.definition import checked, declare

        may_reach_worker = self._has_worker or self._was_made_on_demand
        return declare(checked(self, name, call, options), self.declared_schedules, may_reach_worker=may_reach_worker)

    def middleware(self, middleware: M) -> M:
        """Wraps every handler in the context manager that `middleware(current())` returns."""
        _add(self.middlewares, middleware)
        return middleware

    def enqueue_middleware(self, middleware: E) -> E:
        """Wraps each batch that the application enqueues in the context manager that `middleware(jobs)` returns."""
        _add(self.enqueue_middlewares, middleware)
        return middleware

    def on_worker(self, setup: W) -> W:
        """Calls `setup(worker)` for each worker of this app as it is made, to add hooks."""
        _add(self.worker_setups, setup)
        return setup

    def worker(self, **options: Unpack[WorkerKeywords]) -> Worker:
        """Creates a worker for this app. Await its `run()` to start it."""
        from bullwork.worker.worker import Worker

        return Worker(self, **options)

    def set_up_worker(self, worker: Worker) -> None:
        from bullwork.features import add_features

        self._has_worker = True
        add_features(worker, self, self.declared_schedules)
        for setup in self.worker_setups:
            setup(worker)

    # Sending

    def send(self, name: str, data: Any = ..., **options: Unpack[CallKeywords]) -> Job[Any]:
        """Enqueues a job by its task's name. The task may live in another service or language."""
        return run_blocking(self.asend(name, data, **options))

    async def asend(self, name: str, data: Any = ..., **options: Unpack[CallKeywords]) -> Job[Any]:
        route = self._route_for(name, options)
        return (await route.enqueue([self.encode_data(name, {} if data is ... else data)]))[0]

    def send_many(self, name: str, datas: Iterable[Any], **options: Unpack[CallKeywords]) -> list[Job[Any]]:
        """Enqueues a job for each item of `datas`. It checks them all before it stores any."""
        return run_blocking(self.asend_many(name, datas, **options))

    async def asend_many(self, name: str, datas: Iterable[Any], **options: Unpack[CallKeywords]) -> list[Job[Any]]:
        route = self._route_for(name, options)
        return await route.enqueue([self.encode_data(name, data) for data in checks.several("datas", datas)])

    def encode_data(self, name: str, data: Any) -> bytes:
        """The JSON that `send` would store. Raises InvalidArguments where `send` would."""
        if task := self.tasks.get(name.strip()):
            return task.parameters.encode_data(data)
        try:
            return codec.encode_faithfully(data)
        except codec.CodecError as error:
            raise InvalidArguments(f"Invalid data for {name}: {error}.") from None

    def _route_for(self, name: str, options: Mapping[str, Any]) -> Route:
        from bullwork.client.producer import Route

        name = checks.name("A task name", name)
        return Route(self, name, self.tasks.get(name), with_options(CallOptions(), "send()", options))

    # Schedules

    def save_schedule(self, name: str, call: Part[Any], /, **options: Unpack[ScheduleKeywords]) -> None:
        """Stores a schedule, or replaces the saved one with this name. You can call it from any process."""
        run_blocking(self.asave_schedule(name, call, **options))

    async def asave_schedule(self, name: str, call: Part[Any], /, **options: Unpack[ScheduleKeywords]) -> None:
        from bullwork.schedule.definition import checked

        await self._schedules.save([checked(self, name, call, options)])

    def delete_schedule(self, name: str) -> bool:
        """Deletes a saved schedule, but not the runs that it has enqueued. Returns False if there was none."""
        return run_blocking(self.adelete_schedule(name))

    async def adelete_schedule(self, name: str) -> bool:
        return await self._schedules.delete(name)

    def pause_schedule(self, name: str) -> None:
        """Stops a saved or declared schedule from firing, until it is resumed. Raises ScheduleNotFound."""
        run_blocking(self.apause_schedule(name))

    async def apause_schedule(self, name: str) -> None:
        await self._schedules.set_paused(name, True)

    def resume_schedule(self, name: str) -> None:
        """Lets a paused schedule fire again, from its next tick. Raises ScheduleNotFound."""
        run_blocking(self.aresume_schedule(name))

    async def aresume_schedule(self, name: str) -> None:
        await self._schedules.set_paused(name, False)

    def run_schedule(self, name: str) -> Job[Any] | Workflow[Any]:
        """Enqueues one run now, even if the schedule is paused, and moves no tick. Raises ScheduleNotFound."""
        return run_blocking(self.arun_schedule(name))

    async def arun_schedule(self, name: str) -> Job[Any] | Workflow[Any]:
        return await self._schedules.run(name)

    def schedule_info(self, name: str) -> ScheduleInfo:
        """Describes one schedule, with its last and its next run. Raises ScheduleNotFound."""
        return run_blocking(self.aschedule_info(name))

    async def aschedule_info(self, name: str) -> ScheduleInfo:
        return await self._schedules.info(name)

    def schedules(self, *, prefix: str = "", limit: int | None = None, cursor: str | None = None) -> SchedulePage:
        """Lists the schedules whose names start with `prefix`, in order of name. With `limit`, it gives one page."""
        return run_blocking(self.aschedules(prefix=prefix, limit=limit, cursor=cursor))

    async def aschedules(
        self, *, prefix: str = "", limit: int | None = None, cursor: str | None = None
    ) -> SchedulePage:
        return await self._schedules.page(prefix, cursor, limit)

    # Looking and operating

    def job(self, id: str, queue: str | None = None) -> Job[Any]:
        """Returns a handle on a job. You need `queue` only if several queues have a job with this id."""
        from bullwork.client.job import Job

        return Job(self, checks.wanted_id(id), None if queue is None else checks.queue_name(queue))

    def find_jobs(self, text: str | None = None, **options: Unpack[SearchKeywords]) -> FoundJobs:
        """One page of the jobs that match all that is given, over all queues and states unless narrowed.

        Each word of `text` may be in a job's task, arguments, error or id. Pass `cursor` back until it is None.
        """
        return run_blocking(self.afind_jobs(text, **options))

    async def afind_jobs(self, text: str | None = None, **options: Unpack[SearchKeywords]) -> FoundJobs:
        from bullwork.admin.search import find_jobs

        return await find_jobs(self, text, options)

    @overload
    def get_many(
        self, jobs: Iterable[Job[R]], timeout: Duration | None = None, *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    def get_many(
        self, jobs: Iterable[Job[R]], timeout: Duration | None = None, *, return_exceptions: bool
    ) -> list[R | Exception]: ...
    def get_many(
        self, jobs: Iterable[Job[Any]], timeout: Duration | None = None, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Waits for the jobs, and returns their values in order. `timeout` is for all of them together.

        It raises what `Job.get` would, for the first job that it finds to have no value. With `return_exceptions`
        it waits for every job, and each such error takes its job's place in the list.
        """
        return run_blocking(self.aget_many(jobs, timeout, return_exceptions=return_exceptions))

    @overload
    async def aget_many(
        self, jobs: Iterable[Job[R]], timeout: Duration | None = None, *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    async def aget_many(
        self, jobs: Iterable[Job[R]], timeout: Duration | None = None, *, return_exceptions: bool
    ) -> list[R | Exception]: ...
    async def aget_many(
        self, jobs: Iterable[Job[Any]], timeout: Duration | None = None, *, return_exceptions: bool = False
    ) -> list[Any]:
        from bullwork.client import results

        return await results.get_many(self, jobs, timeout, return_exceptions)

    def workflow(self, id: str) -> Workflow[Any]:
        """Returns a handle on a workflow. Each of its jobs has the workflow's id as `JobInfo.follow_up`."""
        from bullwork.workflow import Workflow

        return Workflow(self, checks.name("A workflow id", id))

    def workflows(
        self, *, state: State | str | None = None, match: str = "", limit: int = 50, cursor: str | None = None
    ) -> WorkflowPage:
        """Returns a page of the workflows that are running or can be resumed, newest first.

        `match` is part of the id of a workflow, or of the name of one of its tasks.
        """
        return run_blocking(self.aworkflows(state=state, match=match, limit=limit, cursor=cursor))

    async def aworkflows(
        self, *, state: State | str | None = None, match: str = "", limit: int = 50, cursor: str | None = None
    ) -> WorkflowPage:
        from bullwork.workflow import listing

        return await listing.page(self, state, match, limit, cursor)

    def queue(self, name: str | None = None) -> Queue:
        """Returns a handle on a queue, which is the default queue unless you name another."""
        from bullwork.client.queue import Queue

        return Queue(self, self.default_queue if name is None else checks.queue_name(name))

    def queues(self, *, discover: bool = True) -> list[Queue]:
        """Lists the namespace's queues. With `discover`, it also searches for those that only Node has used."""
        return run_blocking(self.aqueues(discover=discover))

    async def aqueues(self, *, discover: bool = True) -> list[Queue]:
        from bullwork.client.queue import Queue

        if discover:
            await self.backend.broker.search_queues()
        return [Queue(self, name) for name in sorted(await self.backend.broker.queues(discover=discover))]

    def run_again(self, job: str | JobInfo) -> Job[Any]:
        """Enqueues a copy of a finished job, with its data and options. Raises JobConflict for a dead letter, a
        workflow's step, or a job that has changed since the snapshot."""
        return run_blocking(self.arun_again(job))

    async def arun_again(self, job: str | JobInfo) -> Job[Any]:
        from bullwork.admin.run_again import run_again
        from bullwork.client.info import JobInfo

        return await run_again(self, job if isinstance(job, JobInfo) else await self.job(job).ainfo())

    def dead_letters(
        self, *, task: str | None = None, queue: str | None = None, error: str | None = None, limit: int | None = None
    ) -> list[JobInfo]:
        """Lists the jobs that failed and have no retry left, newest first, each with its `reason` and `queue`.

        `error` is a part of "Type: message", in any letter case.
        """
        return run_blocking(self.adead_letters(task=task, queue=queue, error=error, limit=limit))

    async def adead_letters(
        self, *, task: str | None = None, queue: str | None = None, error: str | None = None, limit: int | None = None
    ) -> list[JobInfo]:
        from bullwork.client.info import job_info

        limit = None if limit is None else checks.count("limit", limit, least=1)
        return [job_info(self, record) for record in await self._select_dead(None, task, queue, error).records(limit)]

    def dead_letter_groups(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> list[DeadLetterGroup]:
        """Counts dead letters by queue, task, error type and where it was raised. The largest group comes first."""
        return run_blocking(self.adead_letter_groups(id, task=task, queue=queue, error=error))

    async def adead_letter_groups(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> list[DeadLetterGroup]:
        return await self._select_dead(id, task, queue, error).groups()

    def replay_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        """Runs dead letters again, as the same jobs: all, or those that match. Returns how many.

        In place of ids it takes snapshots or groups, and then leaves alone each job that has changed since.
        """
        return run_blocking(self.areplay_dead_letters(id, task=task, queue=queue, error=error))

    async def areplay_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        return await self._select_dead(id, task, queue, error).replay()

    def delete_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        """Deletes dead letters for good, chosen as for `replay_dead_letters`. Returns how many."""
        return run_blocking(self.adelete_dead_letters(id, task=task, queue=queue, error=error))

    async def adelete_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        return await self._select_dead(id, task, queue, error).delete()

    def _select_dead(self, which: Which, task: str | None, queue: str | None, error: str | None) -> Selection:
        from bullwork.admin.dead_letters import Selection

        return Selection(self, which, task=task, queue=queue, error=error)

    def events(
        self, *, type: str | Iterable[str] | None = None, queue: str | None = None, task: str | None = None
    ) -> EventStream:
        """Events from every process, or only those of these types, about this queue, or about this task."""
        from bullwork.client.events import EventStream

        return EventStream(self.backend, type=type, queue=queue, tasks=stored_names(task, self.tasks))

    def workers(self) -> list[WorkerInfo]:
        """Lists the live workers of all processes, as of their last heartbeats."""
        return run_blocking(self.aworkers())

    async def aworkers(self) -> list[WorkerInfo]:
        from bullwork.client import presence

        return await presence.live_workers(self.backend)

    def alerts(self) -> list[Alert]:
        """What needs attention in any queue, the gravest first."""
        return run_blocking(self.aalerts())

    async def aalerts(self) -> list[Alert]:
        from bullwork.admin import alerts

        return await alerts.of_all_queues(self)

    def drain_worker(self, id: str) -> None:
        """Asks the worker with this id or holder to finish its running jobs and stop.

        Under `bullwork worker` they have its `--shutdown-timeout`, and then go back to their queues.
        """
        run_blocking(self.adrain_worker(id))

    async def adrain_worker(self, id: str) -> None:
        from bullwork.client import events

        await events.command(self.backend, events.Command("drain", id=id))

    def close(self) -> None:
        """Drops the app's connections. It connects again if it is used again."""
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        if self._backend is not None:
            await self._backend.broker.close()


def _add(functions: list[Any], new: Callable[..., Any]) -> None:
    """When a notebook's cell is run again, its function takes the place of the one that it added before."""
    for index, old in enumerate(functions):
        first, second = inspect.unwrap(old), inspect.unwrap(new)
        if inspect.isfunction(first) and inspect.isfunction(second) and _redefines(second, first):
            one, other = first.__code__, second.__code__
            # Further down the same file it is another function, as with `def _`.
            if one.co_filename != other.co_filename or one.co_firstlineno == other.co_firstlineno:
                functions[index] = new
                return
    functions.append(new)


def _has_same_code(new: Callable[..., Any], old: Callable[..., Any]) -> bool:
    return inspect.unwrap(new).__code__ is inspect.unwrap(old).__code__


def _redefines(new: Callable[..., Any], old: Callable[..., Any]) -> bool:
    """True when a definition was executed again, as on a module reload or in a notebook."""
    new, old = inspect.unwrap(new), inspect.unwrap(old)
    # A notebook gives each run of a cell a file name of its own, and a script that imports itself has two modules.
    same_place = new.__module__ == old.__module__ or new.__code__.co_filename == old.__code__.co_filename
    same_name = new.__qualname__ == old.__qualname__ and new.__name__ != "<lambda>"
    return same_place and same_name and new.__code__ is not old.__code__
