"""Runs a real worker until nothing is left, and moves the clock on whenever no job is ready."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from bullwork.client.info import JobInfo, job_info
from bullwork.errors import JobFailed, JobNotFound
from bullwork.model.message import WAITING_STATES, Message, State
from bullwork.model.transitions import Delay, Finish, Hold
from bullwork.support.bridge import io_loop
from bullwork.support.checks import MAX_DURATION
from bullwork.support.clock import monotonic
from bullwork.testing.timeline import Timeline
from bullwork.worker.contracts import Service
from bullwork.worker.frameworks import sandbox_turn
from bullwork.worker.lifespan import enter_lifespan
from bullwork.worker.policy import handed_back

if TYPE_CHECKING:
    from bullwork.app import App
    from bullwork.worker.controls import Controls
    from bullwork.worker.run import Run


class Drain:
    def __init__(
        self,
        app: App,
        queues: str | Sequence[str] | None,
        concurrency: int,
        max_runs: int,
        *,
        timeline: Timeline | None = None,
        advance: float | None = None,
        replay_steps: bool = False,
    ) -> None:
        self._app = app
        self._timeline = timeline or Timeline(app)
        #: How far the clock may move. With None it moves as far as any delay takes it, and no signal times out.
        self.horizon = None if advance is None else self._timeline.now + advance
        self._replay_steps = replay_steps
        self.is_done = False
        self._queues = queues
        self._concurrency = concurrency
        self._max_runs = max_runs
        self._runs: Counter[str] = Counter()
        self.finished: list[JobInfo] = []
        self._failures: list[tuple[JobInfo, BaseException | None]] = []

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with _in_real_time(loop, since=loop.time()), _in_real_time(io_loop(), since=monotonic()), self._test_settings():
            await self._run_rounds()
        if self.horizon is not None:
            self._timeline.now = max(self._timeline.now, self.horizon)

    @contextmanager
    def _test_settings(self) -> Iterator[None]:
        app, steps = self._app, self._app.step_settings
        before = steps.resume_after_each, steps.waits_in_place, steps.has_only_jobs
        steps.resume_after_each, steps.waits_in_place, steps.has_only_jobs = self._replay_steps, False, True
        app.enqueue_wrappers.append(self._enqueuing)
        token = sandbox_turn.set(asyncio.Lock() if self._concurrency == 1 else None)
        try:
            yield
        finally:
            sandbox_turn.reset(token)
            app.enqueue_wrappers.remove(self._enqueuing)
            steps.resume_after_each, steps.waits_in_place, steps.has_only_jobs = before

    @contextmanager
    def _enqueuing(self, messages: Sequence[Message]) -> Iterator[None]:
        yield
        self._timeline.note((message.queue, message.id) for message in messages if message.eta)

    async def _run_rounds(self) -> None:
        app = self._app
        async with _one_lifespan(app):
            # A worker's queues are fixed, so a handler that uses a new one calls for another round.
            while True:
                runs = self._runs.total()
                await self._timeline.look_at(await self._all())
                worker = app.worker(
                    queues=self._queues or await self._all(),
                    concurrency=self._concurrency,
                    burst=True,
                    # No lease may run out because the test has moved the clock.
                    visibility_timeout=MAX_DURATION,
                )
                worker.extensions.append(partial(_FastForward, self, self._timeline))
                with _in_process_and_unthrottled(app):
                    await worker.run()
                if self.is_overrun:
                    [(task, runs)] = self._runs.most_common(1)
                    raise AssertionError(
                        f"The queues were not empty after {self._max_runs:,} runs, {runs:,} of them of {task}. "
                        "If it does not enqueue itself for ever, raise max_runs."
                    )
                queues = worker.settings.queues if self._queues else await self._all()
                has_moved = self._runs.total() > runs or await self.has_queues_beyond(worker.settings.queues)
                if self.is_done or not (has_moved and await self._has_work(queues)):
                    return await self._note_refused_steps()

    @property
    def is_overrun(self) -> bool:
        return self._runs.total() > self._max_runs

    def note(self, run: Run) -> None:
        outcome = run.outcome
        if isinstance(outcome, Delay):
            self._timeline.note([(run.queue, run.id)], outcome.delay)
        # A replay after a step is part of one run, and the history's limit bounds those.
        is_replay = self._replay_steps and outcome == handed_back(run.message)
        if not (isinstance(outcome, Hold) or is_replay):
            self._runs[run.task] += 1
        if isinstance(outcome, Finish):
            self.finished.append(info := job_info(self._app, run.record()))
            if outcome.state is State.FAILURE:
                # It is never released, so that a debugger finds the handler's variables in the error that the test
                # gets.
                run.retain()
                self._failures.append((info, run.exception))

    def first_error(self) -> BaseException | None:
        if not self._failures:
            return None
        (info, error), *others = self._failures
        if error is None:
            assert info.error is not None
            error = JobFailed(info.error.type, info.error.message, info.error.traceback, info.id)
        error.add_note(f"In job {info.id} of {info.task}, after {info.retries} retries.")
        for other, _ in others[:10]:
            error.add_note(f"Job {other.id} of {other.task} also failed: {other.error}")
        return error

    async def _note_refused_steps(self) -> None:
        """A step that could not be given its input fails without a job, so no worker has seen it."""
        seen = {info.id for info in self.finished}
        for workflow in dict.fromkeys(info.follow_up for info in self.finished if info.follow_up):
            with suppress(JobNotFound):
                flow = await self._app.workflow(workflow).ainfo()
                if flow.state is State.FAILURE and flow.failed_job and flow.failed_job not in seen:
                    step = await self._app.job(flow.failed_job).ainfo()
                    if step.started_at is None:
                        self._failures.append((step, None))

    async def has_queues_beyond(self, served: Sequence[str]) -> bool:
        return not (self._queues or set(served).issuperset(await self._all()))

    async def _all(self) -> list[str]:
        return sorted({self._app.default_queue, *await self._app.backend.broker.queues()})

    async def _has_work(self, queues: Sequence[str]) -> bool:
        statuses = [await self._app.backend.broker.status(queue) for queue in queues]
        return any(status.counts[state] for status in statuses if not status.paused for state in WAITING_STATES)


class _FastForward(Service):
    """Ends the next wait whenever the worker is idle, and stops the worker when there is none."""

    def __init__(self, drain: Drain, timeline: Timeline, controls: Controls) -> None:
        self._drain = drain
        self._timeline = timeline
        self._controls = controls
        self._may_be_delayed = asyncio.Event()
        self._may_be_delayed.set()
        self._looking = False

    def settled(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._drain.note(run)
        self._may_be_delayed.set()
        if self._drain.is_overrun:
            self._controls.stop.request()

    def is_busy(self) -> bool:
        return (self._looking or self._may_be_delayed.is_set()) and not self._controls.is_stopping()

    async def run(self) -> None:
        pump, queues = self._controls.pump, self._controls.settings.queues
        while await self._may_be_delayed.wait():
            await self._until_idle()
            self._may_be_delayed.clear()
            self._looking = True
            # A follow-up may have enqueued a job that is ready, and that comes before the clock moves.
            pump.look_for_work()
            await self._until_idle()
            if not self._may_be_delayed.is_set():
                if await self._drain.has_queues_beyond(queues):
                    # Their jobs may come first, and need the worker of another round.
                    self._controls.stop.request()
                elif await self._timeline.end_next(queues, self._drain.horizon):
                    self._may_be_delayed.set()
                # Only the burst worker can tell when held jobs are done, so it is left to stop by itself if there are
                # limits. But it would wait for a retry that lies beyond the horizon.
                elif self._timeline.has_delays or not pump.rules:
                    self._drain.is_done = not pump.rules
                    self._controls.stop.request()
            self._looking = False

    async def _until_idle(self) -> None:
        pump, parts = self._controls.pump, self._controls.parts
        await pump.until(lambda: pump.is_idle and not parts.is_busy(apart_from=self), 0.002)


@contextmanager
def _in_real_time(loop: asyncio.AbstractEventLoop, since: float) -> Iterator[None]:
    """A test that freezes `time.monotonic`, as freezegun does, would stop every timer of asyncio's own loop."""
    if not isinstance(loop, asyncio.BaseEventLoop) or "time" in vars(loop):
        yield
        return
    offset = since - monotonic()
    vars(loop)["time"] = lambda: monotonic() + offset
    try:
        yield
    finally:
        del vars(loop)["time"]


@asynccontextmanager
async def _one_lifespan(app: App) -> AsyncIterator[None]:
    lifespan = app.lifespan
    async with enter_lifespan(app) as resources:
        app.lifespan = nullcontext(resources)
        try:
            yield
        finally:
            app.lifespan = lifespan


@contextmanager
def _in_process_and_unthrottled(app: App) -> Iterator[None]:
    """Another process would see neither the sandbox nor the test's mocks."""
    options = {task: task.options for task in app.tasks.values()}
    for task in options:
        task.options = replace(task.options, rate_limit=None, executor=None)
    try:
        yield
    finally:
        for task, original in options.items():
            task.options = original
