"""An app moved onto a queue in memory, for the length of a test."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from bullwork.brokers import open_backend
from bullwork.brokers.contracts import Backend, Feature, UserConnection
from bullwork.client.info import JobInfo
from bullwork.errors import InvalidOption
from bullwork.model.message import Message
from bullwork.support import checks
from bullwork.support.bridge import is_on_a_loop
from bullwork.support.checks import Duration
from bullwork.task import Task
from bullwork.testing.drain import Drain
from bullwork.testing.enqueued import Enqueued, Expected
from bullwork.testing.timeline import Timeline
from bullwork.worker.frameworks import is_django_set_up

if TYPE_CHECKING:
    from bullwork.app import App


class Sandbox:
    """Inside `with Sandbox(app)`, the app's jobs go to an empty queue in memory and wait for `drain()`."""

    def __init__(self, app: App) -> None:
        self.app = app
        self._real: Backend | None = None
        self._messages: dict[tuple[str, str], Message] = {}

    def __enter__(self) -> Self:
        if self._real is not None:
            raise InvalidOption("This sandbox is already in use. Make another with Sandbox(app).")
        real, memory = self.app.backend, open_backend("memory://", self.app.namespace)
        store = memory.broker.enqueue

        async def enqueue(messages: Sequence[Message]) -> Mapping[str, str]:
            duplicates = await store(messages)
            for message in messages:
                if message.id not in duplicates:
                    self._messages.setdefault((message.queue, message.id), message)
                elif message.options.debounce:
                    self._note_merged(message, duplicates[message.id])
            return duplicates

        async def join(connection: UserConnection) -> None:
            """The test's database holds no queue, so the job is recorded at once."""

        memory.broker.enqueue = enqueue  # type: ignore[method-assign]
        memory.broker.join = join  # type: ignore[method-assign]
        self._real, self._messages, self._timeline = real, {}, Timeline(self.app)
        # The real broker's features apply, so that what it refuses, such as a priority on RabbitMQ, is refused here
        # too. Effects are off, since the jobs that they make would not pass through `enqueue`.
        features = real.features - {Feature.EFFECTS} | {Feature.STORE}
        self.app.backend = dataclasses.replace(memory, features=features, is_sandbox=True)
        return self

    def __exit__(self, *_: object) -> None:
        assert self._real is not None
        try:
            self.app.close()
        finally:
            self.app.backend, self._real = self._real, None

    def enqueued(self, task: Task[..., Any] | str | None = None, /, *args: Any, **kwargs: Any) -> list[Enqueued]:
        """The jobs enqueued so far, run or not, in order: all, or those of a task with these arguments."""
        jobs = [Enqueued.of(self.app, message) for message in list(self._messages.values())]
        return jobs if task is None else list(filter(Expected(self.app, task, args, kwargs).matches, jobs))

    def clear(self) -> None:
        """Forgets what was enqueued, and deletes the jobs that are waiting."""
        self._require_open()
        # Purging a job enqueues its `on_error` handlers.
        while sum([queue.purge() for queue in self.app.queues()]):
            pass
        self._messages.clear()

    def assert_enqueued(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> Enqueued:
        """Returns the first job of the task with these arguments. Those left out may be anything."""
        __tracebackhide__ = True
        return self._expect(Expected(self.app, task, args, kwargs), None)[0]

    def assert_enqueued_once(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> Enqueued:
        """Checks that exactly one job of the task has these arguments, and returns it."""
        __tracebackhide__ = True
        return self._expect(Expected(self.app, task, args, kwargs), 1)[0]

    def assert_not_enqueued(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> None:
        """Checks that no job of the task has these arguments."""
        __tracebackhide__ = True
        self._expect(Expected(self.app, task, args, kwargs), 0)

    def drain(
        self,
        *,
        queues: str | Sequence[str] | None = None,
        raise_errors: bool = True,
        concurrency: int = 1,
        max_runs: int = 10_000,
        advance: Duration | None = None,
        replay_steps: bool = False,
    ) -> list[JobInfo]:
        """Runs every job, and those that they enqueue, without waiting for delays, backoff or rate limits.

        A durable job stops at a `receive`. With `advance`, the clock moves only that far, and timeouts fire too.
        With `replay_steps`, a durable handler is run again from its top after each step.

        Returns the jobs in the order they finished. If any failed for good, raises the first one's own error.
        """
        __tracebackhide__ = True
        drain = self._drain(queues, concurrency, max_runs, advance, replay_steps)
        _run_on_new_loop(drain)
        return _result(drain, raise_errors)

    async def adrain(
        self,
        *,
        queues: str | Sequence[str] | None = None,
        raise_errors: bool = True,
        concurrency: int = 1,
        max_runs: int = 10_000,
        advance: Duration | None = None,
        replay_steps: bool = False,
    ) -> list[JobInfo]:
        """Async handlers run on the caller's loop, so they can use the test's async fixtures."""
        __tracebackhide__ = True
        drain = self._drain(queues, concurrency, max_runs, advance, replay_steps)
        await _run_on_this_loop(drain)
        return _result(drain, raise_errors)

    def _drain(
        self,
        queues: str | Sequence[str] | None,
        concurrency: int,
        max_runs: int,
        advance: Duration | None,
        replay_steps: bool,
    ) -> Drain:
        self._require_open()
        return Drain(
            self.app,
            queues,
            concurrency,
            checks.count("max_runs", max_runs, least=1),
            timeline=self._timeline,
            advance=None if advance is None else checks.seconds("advance", advance),
            replay_steps=checks.flag("replay_steps", replay_steps),
        )

    def _note_merged(self, call: Message, id: str) -> None:
        """A debounced job runs with the arguments and headers of its latest call."""
        self._messages[call.queue, id] = replace(call, id=id)

    def _require_open(self) -> None:
        if self._real is None:
            raise InvalidOption("This would touch the app's real queues. Do it inside `with Sandbox(app) as sandbox:`.")

    def _expect(self, expected: Expected, times: int | None) -> list[Enqueued]:
        __tracebackhide__ = True
        jobs = self.enqueued()
        found = [job for job in jobs if expected.matches(job)]
        if len(found) == times or (found and times is None):
            return found
        wanted = {None: "a job", 0: "no job", 1: "exactly one job"}[times]
        raise AssertionError(f"Expected {wanted} of {expected}, found {len(found)}.\n{expected.compared_with(jobs)}")


def _result(drain: Drain, raise_errors: bool) -> list[JobInfo]:
    __tracebackhide__ = True
    if raise_errors and (error := drain.first_error()) is not None:
        raise error
    return drain.finished


async def _run_on_this_loop(drain: Drain) -> None:
    if not is_django_set_up():
        return await drain.run()
    from bullwork.worker.django_sharing import run_sharing

    await run_sharing(drain.run)


def _run_on_new_loop(drain: Drain) -> None:
    def run() -> None:
        if is_django_set_up():
            from asgiref.sync import async_to_sync

            from bullwork.worker.django_transactions import in_transaction

            if in_transaction():
                # So that this thread, which has the transaction, is the one that `sync_to_async` uses.
                return async_to_sync(_run_on_this_loop)(drain)
        # With a factory, the thread's own event loop setting is left alone.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(drain.run())

    if is_on_a_loop():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(contextvars.copy_context().run, run).result()
    else:
        run()
