"""Runs handlers under their time limits, and turns whatever happens into an outcome."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from bullwork.client.runtime import Runtime
from bullwork.model.context import running_job
from bullwork.model.message import State
from bullwork.model.transitions import Finish, Outcome
from bullwork.support.bridge import fork_count
from bullwork.support.forks import end_forked_child
from bullwork.worker.executors.calling import call_handler, encoded, handler_of
from bullwork.worker.executors.job_context import AppContext, own_decimal_context
from bullwork.worker.executors.threads import Threads
from bullwork.worker.frameworks import framework_in_use
from bullwork.worker.policy import Policy
from bullwork.worker.pump import Pump
from bullwork.worker.run import Interruption, Run

if TYPE_CHECKING:
    from bullwork.worker.executors.processes import ProcessPool

log = logging.getLogger("bullwork.worker")

#: How long an interrupted handler gets to unwind before the worker stops counting on it.
UNWIND_TIME = 0.5
_MOST_STUCK = 100
# Looking up a member of an enum costs as much as a call.
_SUCCESS = State.SUCCESS
_INSISTENT = (Interruption.TIME_LIMIT, Interruption.SHUTDOWN)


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
        """Call it inside the lifespan, with what that yielded."""
        self._resources = resources
        self._context = AppContext()
        self._framework = framework_in_use()
        if any(task.options.executor == "process" for task in self._app.tasks.values()):
            await self._pool()

    async def _pool(self) -> ProcessPool:
        """Opened with the worker, or else by the first job of a task that was declared later."""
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

    def start(self, runs: list[Run], on_end: Callable[[Run], None] | None) -> None:
        """`on_end` is called when a handler has really ended, or will never start."""
        self.free_slots -= len(runs)
        # Not the caller's context, which may be that of a job that has just ended.
        self._context.variables.copy().run(self._create_tasks, runs, on_end)

    def _create_tasks(self, runs: list[Run], on_end: Callable[[Run], None] | None) -> None:
        create_task, execute = self._loop.create_task, self._execute
        for run in runs:
            run.future = create_task(execute(run, on_end))

    def interrupt(self, run: Run, why: Interruption) -> None:
        """Stops the handler as far as it can be stopped. The first reason stands."""
        if run.outcome is not None:
            return
        first, run.interruption = run.interruption is None, run.interruption or why
        if run.thread_call is not None:
            if why is Interruption.TIME_LIMIT:
                run.thread_call.interrupt()
        elif run.future is not None and run.started_at and (first or why in _INSISTENT):
            run.future.cancel()
        if why is Interruption.TIME_LIMIT:
            run.timer = self._loop.call_later(UNWIND_TIME, self._abandon, run)

    async def _execute(self, run: Run, on_end: Callable[[Run], None] | None) -> None:
        task = run.definition
        options = task.options
        outcome: Outcome
        exception = None
        try:
            if run.interruption is None:
                running_job.set(run)
                if self._context.has_decimal:
                    own_decimal_context()
                run.resources = self._resources
                run.started_at = time.time()
                if options.soft_time_limit:
                    run.soft_deadline = time.monotonic() + options.soft_time_limit
                if options.executor == "process":
                    # The pool starts the clock, once a process is ready for the job.
                    value = await (await self._pool()).call(run, partial(self._start_clock, run))
                else:
                    if options.time_limit or run.message.options.time_limit:
                        self._start_clock(run)
                    is_wrapped = self._middlewares or self._framework.middlewares
                    if task.is_async and not (is_wrapped or options.durable):
                        run.value, value = encoded(task, await task.function(*run.arguments[0], **run.arguments[1]))
                    else:
                        run.value, value = await call_handler(
                            task,
                            self._framework.managers_for(run, self._middlewares) if is_wrapped else (),
                            handler_of(self._app, run, *run.arguments),
                            partial(self._in_thread, run),
                            run.check_time_limit,
                        )
                outcome = Finish(run.message, _SUCCESS, value)
        except BaseException as error:
            exception = run.raised = error
        if fork_count() != self._forks:
            end_forked_child(exception)
        if run.journal is not None:
            exception = await run.journal.close(exception)
        if run.timer is not None:
            run.stop_clock()
        if run.revoked:
            # The handler may have seen the flag and returned before the interruption reached this loop.
            run.interruption = run.interruption or run.flagged_for
        if run.interruption is not None:
            outcome = self._policy.interrupted(run, exception)
        elif isinstance(exception, asyncio.CancelledError) and run.future and run.future.cancelling():
            # Not the handler's failure: someone else cancelled its task, as a closing loop does.
            outcome = self._policy.requeued(run.message, "cancelled from outside")
        elif exception is not None:
            outcome = self._policy.raised(run, exception)
        run.future = exception = None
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
            # It was abandoned, and may have been released before its handler left anything.
            run.retain()
            self._loop.call_soon(run.release)

    async def _in_thread(self, run: Run, handler: Callable[[], Any]) -> Any:
        call = run.thread_call = self._threads.submit(handler)
        await call.done
        run.thread_call = None
        return call.result()

    def _start_clock(self, run: Run) -> None:
        if limit := run.time_limit:
            # A loop keeps a cancelled timer for a while, and with it the variables of its context.
            why, empty = Interruption.TIME_LIMIT, contextvars.Context()
            run.timer = self._loop.call_later(limit, self.interrupt, run, why, context=empty)

    def _abandon(self, run: Run) -> None:
        """The handler has outlived its time limit. Its slot comes back, but no retry may overlap it."""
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
