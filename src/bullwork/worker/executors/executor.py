"""Runs handlers under their time limits, and turns whatever happens into an outcome."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, TypeAlias

from bullwork.client.runtime import Runtime
from bullwork.model.context import running_job
from bullwork.model.message import State
from bullwork.model.transitions import Finish, Outcome
from bullwork.support.bridge import fork_count
from bullwork.support.forks import end_forked_child
from bullwork.worker.executors.calling import call_handler, call_sync, encoded, handler_of
from bullwork.worker.executors.job_context import AppContext, own_decimal_context
from bullwork.worker.executors.threads import ThreadCall, Threads, set_done
from bullwork.worker.frameworks import framework_in_use
from bullwork.worker.policy import Policy
from bullwork.worker.pump import Pump
from bullwork.worker.run import Interruption, Run

if TYPE_CHECKING:
    from bullwork.worker.executors.processes import ProcessPool

log = logging.getLogger("bullwork.worker")

OnEnd: TypeAlias = Callable[[Run], None] | None

#: How long an interrupted handler has to return before the worker treats it as stuck.
UNWIND_TIME = 0.5
# Once this many more handlers than `concurrency` are stuck, the next ones keep their slots.
_MOST_STUCK = 100
# Looking up a member of an enum costs as much as a call.
_SUCCESS = State.SUCCESS
# These cancel a handler again, even if it has ignored an earlier cancellation.
_CANCELS_AGAIN = (Interruption.TIME_LIMIT, Interruption.SHUTDOWN)


def has_process_tasks(app: Runtime) -> bool:
    return any(task.options.executor == "process" for task in app.tasks.values())


class Executor:
    def __init__(self, app: Runtime, concurrency: int, policy: Policy, pump: Pump) -> None:
        self._loop = asyncio.get_running_loop()
        self._app = app
        self._middlewares = app.middlewares
        self._concurrency = concurrency
        self._policy = policy
        self._pump = pump
        self._threads = Threads()
        self._processes: ProcessPool | None = None
        self._forks = fork_count()
        self._opening = asyncio.Lock()
        self.free_slots = concurrency
        self._stuck = 0

    async def open(self, resources: object) -> None:
        """Call it inside the app's lifespan, with the resources that the lifespan yielded."""
        self._resources = resources
        self._context = AppContext()
        self._framework = framework_in_use()
        if has_process_tasks(self._app):
            await self._open_pool()

    async def _open_pool(self) -> ProcessPool:
        """The pool is opened when the worker starts, or else by the first job of a task that was declared later."""
        async with self._opening:
            if self._processes is None:
                from bullwork.worker.executors.processes import ProcessPool

                pool = ProcessPool(self._app, self._concurrency)
                try:
                    await pool.open()
                except BaseException:
                    await pool.close()
                    raise
                self._processes = pool
            return self._processes

    async def warm_up(self, count: int) -> None:
        """Gets processes ready for this many jobs."""
        if self._processes is not None:
            await self._processes.warm_up(count)

    async def close(self) -> None:
        self._threads.close()
        if self._processes is not None:
            await self._processes.close()

    def start(self, runs: list[Run], on_end: OnEnd) -> None:
        """`on_end` is called when a handler has really ended, or will never start."""
        self.free_slots -= len(runs)
        # The caller's context may be that of a job that has just ended, so it must not be inherited.
        self._context.variables.copy().run(self._start_each, runs, on_end)

    def interrupt(self, run: Run, why: Interruption) -> None:
        """Stops the handler as far as it can be stopped. If it is interrupted twice, the first reason is kept."""
        if run.outcome is not None:
            return
        first, run.interruption = run.interruption is None, run.interruption or why
        if run.thread_call is not None:
            if why is Interruption.TIME_LIMIT:
                run.thread_call.interrupt()
        elif run.future is not None and run.started_at and (first or why in _CANCELS_AGAIN):
            run.future.cancel()
        if why is Interruption.TIME_LIMIT:
            run.timer = self._loop.call_later(UNWIND_TIME, self._abandon, run)

    def _start_each(self, runs: list[Run], on_end: OnEnd) -> None:
        create_task, execute = self._loop.create_task, self._execute
        all_need_loop = self._middlewares or self._framework.needs_loop
        for run in runs:
            task = run.definition
            needs_loop = task.runs_on_loop or all_need_loop or task.options.durable
            if needs_loop or task.options.executor == "process" or run.interruption is not None:
                run.future = create_task(execute(run, on_end))
            else:
                self._start_in_thread(run, on_end, contextvars.copy_context())

    async def _execute(self, run: Run, on_end: OnEnd) -> None:
        """Runs a job in an asyncio task of its own, or finishes one that `_start_in_thread` began."""
        task, value, error = run.definition, b"", None
        try:
            if run.thread_call is not None:
                result = _take_thread_result(run)
                run.value, value = result if isinstance(result, tuple) else encoded(task, await result)
            elif run.interruption is None:
                self._begin(run)
                is_wrapped = self._middlewares or self._framework.middlewares
                if task.options.executor == "process":
                    pool = self._processes or await self._open_pool()
                    value = await pool.call(run, partial(self._start_clock, run))
                elif task.is_async and not (is_wrapped or task.options.durable):
                    run.value, value = encoded(task, await task.function(*run.arguments[0], **run.arguments[1]))
                else:
                    run.value, value = await call_handler(
                        task,
                        self._framework.managers_for(run, self._middlewares) if is_wrapped else (),
                        handler_of(self._app, run, *run.arguments),
                        partial(self._in_thread, run),
                        run.check_time_limit,
                    )
        except BaseException as raised:
            error = run.raised = raised
        if fork_count() != self._forks:
            end_forked_child(error)
        if run.journal is not None:
            error = await run.journal.close(error)
        self._end(run, on_end, value, error)
        del error  # Its traceback refers to this frame.

    def _start_in_thread(self, run: Run, on_end: OnEnd, context: contextvars.Context) -> None:
        """Starts a `def` job without an asyncio task, which would add a quarter to the cost of a quick one."""
        try:
            # Only one thread at a time can be in a context, so this one must have left it before the job is submitted.
            function = context.run(self._prepare_for_thread, run)
            on_done = partial(context.run, self._thread_returned, run, on_end)
            self._threads.submit(call := ThreadCall(function, context, on_done))
        except BaseException as error:  # For example, the system has no more threads to give.
            run.raised = error
            self._loop.call_soon(self._end, run, on_end, b"", error, context=context)
        else:
            run.thread_call = call

    def _prepare_for_thread(self, run: Run) -> Callable[[], Any]:
        self._begin(run)
        managers = self._framework.managers_for(run, ()) if self._framework.middlewares else ()
        handler = handler_of(self._app, run, *run.arguments)
        return partial(call_sync, run.definition, managers, handler, run.check_time_limit)

    def _thread_returned(self, run: Run, on_end: OnEnd) -> None:
        assert run.thread_call is not None
        result, error = run.thread_call.value, run.thread_call.error
        if run.journal is not None or isinstance(result, CoroutineType):
            # The handler ran steps or returned a coroutine, so the job needs a task after all.
            run.future = self._loop.create_task(self._execute(run, on_end))
            return
        run.thread_call.clear()
        run.thread_call, run.raised = None, error
        run.value, value = result or (None, b"")
        self._end(run, on_end, value, error)

    async def _in_thread(self, run: Run, function: Callable[[], Any]) -> Any:
        done: asyncio.Future[None] = self._loop.create_future()
        self._threads.submit(call := ThreadCall(function, contextvars.copy_context(), partial(set_done, done)))
        run.thread_call = call
        await done
        return _take_thread_result(run)

    def _begin(self, run: Run) -> None:
        """Call it in the job's own context, just before the handler."""
        options = run.definition.options
        running_job.set(run)
        if self._context.has_decimal:
            own_decimal_context()
        run.resources = self._resources
        run.started_at = time.time()
        if options.soft_time_limit:
            run.soft_deadline = time.monotonic() + options.soft_time_limit
        # The process pool starts the clock itself, once a process is ready for the job.
        if (options.time_limit or run.message.options.time_limit) and options.executor != "process":
            self._start_clock(run)

    def _end(self, run: Run, on_end: OnEnd, value: bytes, error: BaseException | None) -> None:
        """Chooses the outcome of a handler that has ended, frees its slot, and gives the outcome to the pump."""
        outcome: Outcome
        if run.timer is not None:
            run.stop_clock()
        if run.revoked:
            # The handler may have seen the flag and returned before the interruption reached this loop.
            run.interruption = run.interruption or run.flagged_for
        if run.interruption is not None:
            outcome = self._policy.interrupted(run, error)
        elif error is None:
            outcome = Finish(run.message, _SUCCESS, value)
        elif run.future and run.future.cancelling() and isinstance(error, asyncio.CancelledError):
            # The handler did not fail. Other code cancelled its task, as a loop does when it closes.
            outcome = self._policy.requeued(run.message, "cancelled from outside")
        else:
            outcome = self._policy.raised(run, error)
        run.future = None
        if run.has_slot:
            self.free_slots += 1
        else:
            self._stuck -= 1
        if on_end is not None:
            on_end(run)
        if run.outcome is None:
            run.finished_at = time.time()
            self._pump.finish(run, outcome)
        else:
            # The run was abandoned, and may have been released before the handler set its value or exception.
            run.retain()
            self._loop.call_soon(run.release)

    def _start_clock(self, run: Run) -> None:
        if limit := run.time_limit:
            # A loop keeps a cancelled timer for a while. With the job's context, that would keep the job's memory too.
            why, empty = Interruption.TIME_LIMIT, contextvars.Context()
            run.timer = self._loop.call_later(limit, self.interrupt, run, why, context=empty)

    def _abandon(self, run: Run) -> None:
        """Frees the slot of a handler that is stuck past its time limit. A retry still waits until it returns."""
        if self._stuck >= _MOST_STUCK + self._concurrency:
            run.timer = self._loop.call_later(1, self._abandon, run)
            return
        log.warning(
            "%s %s is past its time limit but cannot be stopped; any retry waits until it returns. "
            'Only executor="process" can kill a blocked call.',
            run.task,
            run.id,
        )
        self._stuck += 1
        self.free_slots += 1
        self._pump.release_slot(run)
        outcome = self._policy.interrupted(run)
        if outcome.state.is_final:
            run.finished_at = time.time()
            self._pump.finish(run, outcome)


def _take_thread_result(run: Run) -> Any:
    """Call it in the job's task, once the call in its thread has ended."""
    assert run.thread_call is not None and run.future is not None
    call, run.thread_call = run.thread_call, None
    result = call.result()
    # An interruption that arrived while the job was in the thread has not cancelled this task.
    if run.interruption is not None and isinstance(result, CoroutineType):
        run.future.cancel()
    return result
