"""The application: its settings, its tasks, and the way in to everything stored.

Methods import what they need themselves. So a program can declare its tasks without loading asyncio, a broker or any
feature that it does not use, which would make it take half as long again to start.
"""

from __future__ import annotations

import importlib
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
from bullwork.support import celery_names, checks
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

#: What a job may need that a worker has not otherwise imported. A worker loads these as it starts, because a deploy may
#: later replace or delete the installed files while it still runs.
_LOADED_BY_WORKERS = (
    "admin.alerts", "admin.dead_letters", "admin.run_again", "admin.schedules", "admin.search", "admin.workflows",
    "client.results", "durable.journal", "durable.owner", "durable.steps", "schedule.endings", "workflow.listing",
)  # fmt: skip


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


@celery_names.explain_attributes("app")
class App(Runtime):
    """Your tasks, and the broker that holds their jobs. Nothing connects until the app is first used.

    `url` names the broker. Without it, the app uses `$BULLWORK_URL`, or else the SQLite file `bullwork.db` in the
    current folder.

    Every call that does I/O has a sync form, and an async form with the prefix `a`. Any of them raises
    BrokerUnavailable if the broker or store cannot be reached, Unsupported if they cannot do what was asked, and
    InvalidOption for an option, name or id that cannot be used.
    """

    #: The registered tasks, by name and by alias.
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
        """Registers a function as a task, and returns the `Task`. Write `@app.task`, or `@app.task(...)` with options.

        Raises InvalidOption for a bad option, for a generator, or if another function already has the task's name.
        """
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
        """Makes a function a step, and returns the `Step`. Write `@app.step`, or `@app.step(...)` with options.

        A job that calls a step stores its result. If the job runs again, it gets that result and the function is not
        called again. Raises InvalidOption for a bad option, or if another function already has the step's name.
        """
        from bullwork.durable import steps

        if isinstance(function, str):
            function, options = None, {**options, "name": function}

        def register(function: Callable[..., Any]) -> Step[..., Any]:
            step = steps.declare(self, function, options)
            other = self.steps.get(step.name)
            # A step that is defined inside a function is declared again, with the same code, at each call of that
            # function.
            if other and not (_redefines(function, other.function) or _has_same_code(function, other.function)):
                raise InvalidOption(
                    f"The step name {step.name!r} is taken by {other.function.__module__}."
                    f"{other.function.__qualname__}. Give one of them another with name=."
                )
            self.steps[step.name] = step.definition
            return step

        return register if function is None else register(function)

    def schedule(self, name: str, call: Part[Any], /, **options: Unpack[ScheduleKeywords]) -> Schedule:
        """Declares a periodic job or workflow, and returns the schedule. Give it either `cron` or `every`.

        `call` is what to run, such as `report.s()`. Only workers that have run this declaration fire the schedule, so
        make it when the module is imported. Use `save_schedule` to add one while the program runs. Raises InvalidOption
        for a bad option or a name that is taken, and InvalidArguments if the call does not fit its task.
        """
        from bullwork.schedule.definition import checked, declare

        may_reach_worker = self._has_worker or self._was_made_on_demand
        return declare(checked(self, name, call, options), self.declared_schedules, may_reach_worker=may_reach_worker)

    def middleware(self, middleware: M) -> M:
        """Adds middleware around every handler, and returns it, so that this works as a decorator.

        Before each attempt, the worker calls `middleware(current())` and runs the handler inside the context manager
        that it returns. That context manager cannot suppress the handler's error.
        """
        _add(self.middlewares, middleware)
        return middleware

    def enqueue_middleware(self, middleware: E) -> E:
        """Adds middleware around the enqueues that your code makes, and returns it, so that this works as a decorator.

        For each batch, `middleware(jobs)` gets a list of `NewJob` and returns a context manager, inside which the jobs
        are stored. It can add headers to them, or raise to refuse them.
        """
        _add(self.enqueue_middlewares, middleware)
        return middleware

    def on_worker(self, setup: W) -> W:
        """Has `setup(worker)` called for each worker of this app as it is made, which is the place to add hooks.

        Returns `setup`, so that this works as a decorator.
        """
        _add(self.worker_setups, setup)
        return setup

    def worker(self, **options: Unpack[WorkerKeywords]) -> Worker:
        """Returns a new `Worker` for this app, to run inside your own program. Await its `run()` to start it."""
        from bullwork.worker.worker import Worker

        return Worker(self, **options)

    def set_up_worker(self, worker: Worker) -> None:
        from bullwork.features import add_features

        for module in _LOADED_BY_WORKERS:
            importlib.import_module(f"bullwork.{module}")
        self._has_worker = True
        add_features(worker, self, self.declared_schedules)
        for setup in self.worker_setups:
            setup(worker)

    # Sending

    def send(self, name: str, data: Any = ..., **options: Unpack[CallKeywords]) -> Job[Any]:
        """Enqueues a job by its task's name, and returns its handle. The task may be in another service or language.

        `data` is a dict of the arguments by name, and the options are those of `Task.using`. Raises InvalidArguments if
        the data cannot be stored as JSON, or if this app knows the task and the data does not fit it.
        """
        return run_blocking(self.asend(name, data, **options))

    async def asend(self, name: str, data: Any = ..., **options: Unpack[CallKeywords]) -> Job[Any]:
        route = self._route_for(name, options)
        return (await route.enqueue([self.encode_data(name, {} if data is ... else data)]))[0]

    def send_many(self, name: str, datas: Iterable[Any], **options: Unpack[CallKeywords]) -> list[Job[Any]]:
        """Like `send`, but enqueues a job for each item of `datas`, and returns their handles in order.

        It checks all the items before it stores any. If the broker fails partway, the `enqueued` attribute of the
        BrokerUnavailable lists the jobs that were stored.
        """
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
        """Stores a schedule, or replaces the saved one that has this name. You can call it from any process.

        It takes the same arguments as `schedule`. Raises InvalidOption for a bad option or the name of a schedule that
        is declared in code, and InvalidArguments if the call does not fit its task.
        """
        run_blocking(self.asave_schedule(name, call, **options))

    async def asave_schedule(self, name: str, call: Part[Any], /, **options: Unpack[ScheduleKeywords]) -> None:
        from bullwork.schedule.definition import checked

        await self._schedules.save([checked(self, name, call, options)])

    def delete_schedule(self, name: str) -> bool:
        """Deletes a saved schedule, but not the runs that it has enqueued. Returns False if there was none.

        Raises InvalidOption for a schedule that is declared in code, since workers would bring that back.
        """
        return run_blocking(self.adelete_schedule(name))

    async def adelete_schedule(self, name: str) -> bool:
        return await self._schedules.delete(name)

    def pause_schedule(self, name: str) -> None:
        """Stops a saved or declared schedule from firing until it is resumed. Raises ScheduleNotFound."""
        run_blocking(self.apause_schedule(name))

    async def apause_schedule(self, name: str) -> None:
        await self._schedules.set_paused(name, True)

    def resume_schedule(self, name: str) -> None:
        """Lets a paused schedule fire again, from its next tick. Raises ScheduleNotFound."""
        run_blocking(self.aresume_schedule(name))

    async def aresume_schedule(self, name: str) -> None:
        await self._schedules.set_paused(name, False)

    def run_schedule(self, name: str) -> Job[Any] | Workflow[Any]:
        """Enqueues one run of a schedule now, even if it is paused, and returns the handle of the job or workflow.

        The times of the schedule's regular runs do not change. Raises ScheduleNotFound.
        """
        return run_blocking(self.arun_schedule(name))

    async def arun_schedule(self, name: str) -> Job[Any] | Workflow[Any]:
        return await self._schedules.run(name)

    def schedule_info(self, name: str) -> ScheduleInfo:
        """Returns a snapshot of one schedule, with its last and its next run. Raises ScheduleNotFound."""
        return run_blocking(self.aschedule_info(name))

    async def aschedule_info(self, name: str) -> ScheduleInfo:
        return await self._schedules.info(name)

    def schedules(self, *, prefix: str = "", limit: int | None = None, cursor: str | None = None) -> SchedulePage:
        """Returns snapshots of the schedules whose names start with `prefix`, in order of name.

        With `limit`, the list is one page. Pass its `cursor` back to get the next page, until that is None.
        """
        return run_blocking(self.aschedules(prefix=prefix, limit=limit, cursor=cursor))

    async def aschedules(
        self, *, prefix: str = "", limit: int | None = None, cursor: str | None = None
    ) -> SchedulePage:
        return await self._schedules.page(prefix, cursor, limit)

    # Looking and operating

    def job(self, id: str, queue: str | None = None) -> Job[Any]:
        """Returns a handle on the job with this id. You need `queue` only if several queues have such a job.

        This does no I/O. If there is no such job, the handle's methods raise JobNotFound.
        """
        from bullwork.client.job import Job

        return Job(self, checks.wanted_id(id), None if queue is None else checks.queue_name(queue))

    def find_jobs(self, text: str | None = None, **options: Unpack[SearchKeywords]) -> FoundJobs:
        """Searches all queues and states, and returns one page of snapshots of the jobs that match everything given.

        Each word of `text` must be in a job's task name, arguments, error or id. A page can be short or empty without
        being the last, so pass its `cursor` back until that is None.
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

        As soon as it finds a job that ended without a value, it raises what that job's `get` would. With
        `return_exceptions` it waits for every job instead, and puts each error in its job's place in the list.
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
        """Returns a handle on the workflow with this id, without any I/O.

        Each job of a workflow has that id as `JobInfo.follow_up`.
        """
        from bullwork.workflow import Workflow

        return Workflow(self, checks.name("A workflow id", id))

    def workflows(
        self, *, state: State | str | None = None, match: str = "", limit: int = 50, cursor: str | None = None
    ) -> WorkflowPage:
        """Returns a page of the workflows that are running or can be resumed, newest first.

        `match` is part of the id of a workflow, or of the name of one of its tasks. Pass the page's `cursor` back to
        get the next page, until that is None.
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
        """Returns a handle on each queue of the namespace, in order of name.

        With `discover`, it also searches for queues that only Node's Bull has used, which takes longer.
        """
        return run_blocking(self.aqueues(discover=discover))

    async def aqueues(self, *, discover: bool = True) -> list[Queue]:
        from bullwork.client.queue import Queue

        if discover:
            await self.backend.broker.search_queues()
        return [Queue(self, name) for name in sorted(await self.backend.broker.queues(discover=discover))]

    def run_again(self, job: str | JobInfo) -> Job[Any]:
        """Enqueues a copy of a finished job, with the same data and options, and returns the copy's handle.

        `job` is an id or a snapshot. Raises JobNotFound for an unknown id. Raises JobConflict if the job is unfinished,
        is a dead letter or a step of a workflow, or has changed since the snapshot, and if an unfinished job has the
        same dedupe key.
        """
        return run_blocking(self.arun_again(job))

    async def arun_again(self, job: str | JobInfo) -> Job[Any]:
        from bullwork.admin.run_again import run_again
        from bullwork.client.info import JobInfo

        return await run_again(self, job if isinstance(job, JobInfo) else await self.job(job).ainfo())

    def dead_letters(
        self, *, task: str | None = None, queue: str | None = None, error: str | None = None, limit: int | None = None
    ) -> list[JobInfo]:
        """Returns snapshots of the jobs that failed and have no retry left, newest first.

        `task` is a task's name, and also finds the jobs that are stored under that task's aliases. `error` is any part
        of the text "Type: message", in any letter case. Without `limit`, all the matching jobs are returned.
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
        """Groups dead letters by queue, task, error type and the line that raised the error.

        Returns the groups, largest first. The arguments choose the jobs as they do for `replay_dead_letters`.
        """
        return run_blocking(self.adead_letter_groups(id, task=task, queue=queue, error=error))

    async def adead_letter_groups(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> list[DeadLetterGroup]:
        return await self._select_dead(id, task, queue, error).groups()

    def replay_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        """Puts dead letters back in their queues to run again under the same ids, and returns how many.

        With no arguments it replays all of them. `id` is one id or several, and the other filters are those of
        `dead_letters`. In place of ids you can give snapshots or groups. A job that has changed since those were taken
        is then left alone.
        """
        return run_blocking(self.areplay_dead_letters(id, task=task, queue=queue, error=error))

    async def areplay_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        return await self._select_dead(id, task, queue, error).replay()

    def delete_dead_letters(
        self, id: Which = None, *, task: str | None = None, queue: str | None = None, error: str | None = None
    ) -> int:
        """Deletes dead letters for good, and returns how many.

        The arguments choose the jobs as they do for `replay_dead_letters`, so with none it deletes all of them.
        """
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
        """Returns a stream of the `Event` objects from every process. Read it with `for` or `async for`.

        The arguments narrow it to some types of event, one queue or one task. A type may have `*` as a wildcard. The
        stream starts when you first read it, or earlier if you enter it with `with` or `async with`. Events are not
        stored, so some can be lost.
        """
        from bullwork.client.events import EventStream

        return EventStream(self.backend, type=type, queue=queue, tasks=stored_names(task, self.tasks))

    def workers(self) -> list[WorkerInfo]:
        """Returns a snapshot of each live worker in any process, as of its last heartbeat."""
        return run_blocking(self.aworkers())

    async def aworkers(self) -> list[WorkerInfo]:
        from bullwork.client import presence

        return await presence.live_workers(self.backend)

    def alerts(self) -> list[Alert]:
        """Returns an `Alert` for each thing that needs attention in any queue, most serious first."""
        return run_blocking(self.aalerts())

    async def aalerts(self) -> list[Alert]:
        from bullwork.admin import alerts

        return await alerts.of_all_queues(self)

    def drain_worker(self, id: str) -> None:
        """Asks the worker with this `WorkerInfo.id` or `holder` to finish its running jobs and stop.

        This is a broadcast. It does not wait for the worker, and raises nothing if there is none. Under `bullwork
        worker`, jobs that are still running after `--shutdown-timeout` go back to their queues.
        """
        run_blocking(self.adrain_worker(id))

    async def adrain_worker(self, id: str) -> None:
        from bullwork.client import events

        await events.command(self.backend, events.Command("drain", id=id))

    def close(self) -> None:
        """Closes the app's connections. It connects again if it is used again."""
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        if self._backend is not None:
            await self._backend.broker.close()


def _add(functions: list[Any], new: Callable[..., Any]) -> None:
    """Appends a function, or replaces the earlier version of it if a notebook's cell has been run again."""
    for index, old in enumerate(functions):
        first, second = inspect.unwrap(old), inspect.unwrap(new)
        if inspect.isfunction(first) and inspect.isfunction(second) and _redefines(second, first):
            one, other = first.__code__, second.__code__
            # A function with the same name on another line of the same file is a different one, as with `def _`.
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
