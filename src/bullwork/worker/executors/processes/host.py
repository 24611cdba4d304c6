"""The program that each process of the pool runs."""

from __future__ import annotations

import asyncio
import contextvars
import faulthandler
import inspect
import io
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.model.context import Current, running_job, storable
from bullwork.model.journal import Suspended
from bullwork.model.retry import Reject, Retry
from bullwork.support.bridge import fork_count
from bullwork.support.forks import end_forked_child
from bullwork.support.importing import users_traceback
from bullwork.support.messages import Inbox
from bullwork.support.subprocesses import Parent, on_stop_signals
from bullwork.worker.executors.calling import call_handler, handler_of
from bullwork.worker.executors.frames import clear_locals
from bullwork.worker.executors.job_context import own_decimal_context
from bullwork.worker.executors.processes import protocol
from bullwork.worker.executors.processes.app_locator import import_app
from bullwork.worker.executors.processes.main_thread import MainThread
from bullwork.worker.executors.processes.protocol import AppLocation, Assignment, Ending
from bullwork.worker.executors.processes.sender import LogForwarder, Sender
from bullwork.worker.frameworks import framework_in_use
from bullwork.worker.lifespan import enter_lifespan
from bullwork.worker.observers.job_log import label_log_records
from bullwork.worker.policy import describe, is_retryable, unwrapped

_ASSIGNMENTS = msgspec.msgpack.Decoder(Assignment)


class HostedJob(Current):
    def __init__(self, app: Runtime, assignment: Assignment, resources: object, sender: Sender) -> None:
        self.message = assignment.message
        self.definition = app.tasks[self.task]
        self.soft_deadline = assignment.soft_deadline
        self.resources = resources
        self._number = assignment.job
        self._sender = sender

    def report_progress(self, value: bytes) -> None:
        self._sender.put(protocol.Progress(self._number, value))

    def report_line(self, line: str) -> None:
        self._sender.put(protocol.Line(self._number, line))


class Host:
    """Runs handlers on the main thread. An `async def` runs on the lifespan's loop, and a `def` outside any loop."""

    def __init__(self, app: Runtime, parent: Parent, sender: Sender) -> None:
        app.step_settings.has_only_jobs = True
        self._app = app
        self._parent = parent
        self._sender = sender
        has_async = any(task.runs_on_loop and task.options.executor == "process" for task in app.tasks.values())
        self._main_thread = MainThread(loop_has_work=bool(has_async or app.lifespan))

    def run(self, on_entered: Callable[[], None]) -> None:
        self._main_thread.run(self._serve(on_entered))

    async def _serve(self, on_entered: Callable[[], None]) -> None:
        async with AsyncExitStack() as stack:
            try:
                self._resources = await stack.enter_async_context(enter_lifespan(self._app))
            except (Exception, SystemExit) as error:
                reason = f'The lifespan failed in a process for executor="process":\n{users_traceback(error)}'
                return self._sender.put(protocol.StartFailed(storable(reason, 16_000)))
            self._framework = framework_in_use()
            label_log_records()
            on_entered()
            self._sender.put(protocol.Ready())
            while not self._main_thread.loop_has_work:
                if (begun := await self._main_thread.call(self._serve_without_loop)) is None:
                    return
                await asyncio.create_task(begun[0], context=begun[1])
                del begun
            inbox = Inbox(self._parent.socket)
            stack.callback(inbox.stop_watching)
            while (assignment := await inbox.receive(_ASSIGNMENTS)) is not None:
                # Each job gets a task, so that its context variables do not reach the next job.
                await asyncio.create_task(self._perform(assignment))
                del assignment

    def _serve_without_loop(self) -> tuple[Coroutine[Any, Any, None], contextvars.Context] | None:
        """Runs jobs until one needs the loop, and returns its coroutine and context. It returns None at the hang-up.

        Starting and stopping the loop around a `def` handler costs more than all the rest of a quick job.
        """
        while (assignment := self._parent.receive(_ASSIGNMENTS)) is not None:
            job, context = self._perform(assignment), contextvars.copy_context()
            try:
                context.run(job.send, None)
            except StopIteration:
                pass
            else:
                return job, context
            del assignment, job, context
        return None

    async def _perform(self, assignment: Assignment) -> None:
        """Runs the job, and sends its ending to the worker."""
        job = HostedJob(self._app, assignment, self._resources, self._sender)
        running_job.set(job)
        own_decimal_context()
        forks, raised, value = fork_count(), None, b""
        try:
            value = await self._call(job)
        except BaseException as error:
            raised = error
        if fork_count() != forks:
            end_forked_child(raised)
        cause = raised
        if job.journal is not None:
            await _move_to_loop()
            cause = await job.journal.close(raised)
        ending = protocol.Returned(value) if cause is None else _ending_for(cause, job)
        clear_locals(raised, cause)
        del raised, cause
        self._sender.put(ending)

    async def _call(self, job: HostedJob) -> bytes:
        task, in_thread = job.definition, _call_here
        if self._main_thread.loop_has_work:  # Then every job starts in a task.
            in_thread = self._main_thread.call
        elif self._app.middlewares or task.options.durable or task.runs_on_loop:
            await _move_to_loop()
            in_thread = self._main_thread.call
        args, kwargs = task.parameters.decode(job.message.data)
        managers = self._framework.managers_for(job, self._app.middlewares)
        if not all(hasattr(manager, "__enter__") for manager in managers):
            self._main_thread.loop_has_work = True
        _, value = await call_handler(task, managers, handler_of(self._app, job, args, kwargs), in_thread)
        return value


async def _move_to_loop() -> None:
    """Suspends the job's coroutine, which `Host` then continues in a task. `sleep(0)` works without a running loop."""
    await asyncio.sleep(0)


async def _call_here(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutine(value := function()):
        await _move_to_loop()
    return value


def _ending_for(raised: BaseException, job: Current) -> Ending:
    if isinstance(raised, Suspended):
        return protocol.Waiting(raised.wait, raised.delay, raised.seen)
    error = unwrapped(raised)
    if isinstance(error, Reject):
        return protocol.Rejected(error.requeue)
    if isinstance(error, Retry):
        return protocol.Retried(describe(error.__cause__ or error.__context__ or error), error.countdown)
    return protocol.Raised(describe(error), is_retryable(error, job.definition))


def main() -> None:
    parent = Parent()
    crash_log = int(sys.argv[1])
    os.set_inheritable(crash_log, False)
    faulthandler.enable(crash_log, all_threads=False)
    # systemd can signal every process of a service. When to end this one is the worker's decision.
    on_stop_signals(lambda: None)
    if (location := parent.receive(msgspec.msgpack.Decoder(AppLocation))) is None:
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    sender = Sender(parent.socket)
    take_over_logging = partial(LogForwarder(sender).take_over, location.log_levels)
    label_log_records()
    take_over_logging()
    try:
        app = import_app(location)
    except InvalidOption as error:
        sender.put(protocol.StartFailed(storable(str(error), 16_000)))
    else:
        take_over_logging()
        Host(app, parent, sender).run(take_over_logging)
    sender.flush()


if __name__ == "__main__":
    main()
