"""The public `Worker` class."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
from typing import Any, Unpack

from bullwork.client.runtime import Runtime
from bullwork.model.context import running_job
from bullwork.model.message import State
from bullwork.support import checks
from bullwork.support.checks import Duration
from bullwork.worker.controls import Extension
from bullwork.worker.lifecycle import RunSummary, Session
from bullwork.worker.lifespan import enter_lifespan
from bullwork.worker.observers.hooks import HookList, HookPoint, in_hook
from bullwork.worker.observers.job_log import label_log_records
from bullwork.worker.preload import preload
from bullwork.worker.settings import Settings, WorkerKeywords


class Worker:
    """Runs an app's jobs on the event loop that awaits `run()`."""

    #: Decorate a function of `(message, result)` with this to have it called once a job has succeeded.
    on_success = HookPoint(State.SUCCESS)
    #: Decorate a function of `(message, result)` with this to have it called once a job has failed with no retry left.
    on_failure = HookPoint(State.FAILURE)
    #: Decorate a function of `(message, result)` with this to have it called once a retry has been stored.
    on_retry = HookPoint(State.RETRY)

    def __init__(self, app: Runtime, **options: Unpack[WorkerKeywords]) -> None:
        #: The `App` that it was given. That class is a layer above this one, so it cannot be named here.
        self.app: Any = app
        self.settings = Settings.checked(app, options)
        #: The prefix of every lease token in the current or next run.
        self.holder = _new_holder()
        self.hooks = {state: HookList() for state in (State.SUCCESS, State.FAILURE, State.RETRY)}
        #: Each is called at the start of a run. Not a stable API.
        self.extensions: list[Extension] = []
        #: True if a supervisor logs the start-up notices, and ends this process after a stop. Not a stable API.
        self.is_supervised = False
        self._session: Session | None = None
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._latest = RunSummary()
        #: The timeouts of the stops that were requested before the first run. None once that has begun.
        self._early_stops: list[float | None] | None = []
        app.import_tasks()
        app.set_up_worker(self)

    def __repr__(self) -> str:
        return f"<Worker {self.id!r} on {', '.join(self.settings.queues)}>"

    @property
    def id(self) -> str:
        """The worker's name in events and logs."""
        return self.settings.id

    @property
    def is_running(self) -> bool:
        """True while `run()` is in progress."""
        return self._session is not None

    @property
    def is_ready(self) -> bool:
        """True if the worker is running, is in touch with its broker, and is not stopping."""
        return (session := self._session) is not None and session.is_ready

    @property
    def was_drained(self) -> bool:
        """True once a `drain_worker` command has stopped the current or latest run."""
        return self._latest.was_drained

    @property
    def left_jobs(self) -> bool:
        """True if the latest run stopped before all of its claims were answered and all of its outcomes stored."""
        return self._latest.left_jobs

    @property
    def renewed_at(self) -> float | None:
        """When the latest successful renewal of leases began, on the monotonic clock. None outside a run."""
        return None if (session := self._session) is None else session.leases.renewed_at

    @property
    def counters(self) -> dict[str, int]:
        """Outcomes of the current or latest run, by state."""
        return dict(self._latest.counters)

    async def run(self) -> None:
        """Works until `stop()`. A second call while it runs does nothing."""
        if self._session is not None:
            return
        label_log_records()
        preload(self.app)
        self._stopped = stopped = concurrent.futures.Future[None]()
        stopped.set_running_or_notify_cancel()
        self._session = session = Session(
            self.app, self.settings, self.holder, self.hooks, self.extensions, is_supervised=self.is_supervised
        )
        self._latest = session.summary
        early_stops, self._early_stops = self._early_stops, None
        for timeout in early_stops or ():
            session.stop.request(timeout)
        try:
            async with enter_lifespan(self.app) as resources:
                label_log_records()  # Again, in case the lifespan set a record factory of its own.
                await session.run(resources)
        finally:
            self._session, self.holder = None, _new_holder()
            stopped.set_result(None)

    def request_stop(self, timeout: Duration | None = None) -> None:
        """Begins a stop without waiting for it. Safe from any thread; a later call can shorten the timeout.

        Before the first `run()`, it makes that run stop at once. After a run has ended, it does nothing.
        """
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        # `run` sets the session and then reads this list. With the opposite order here, one of the two sees the other.
        if (early_stops := self._early_stops) is not None:
            early_stops.append(seconds)
        if (session := self._session) is not None:
            session.stop.request_threadsafe(seconds)

    def expect_kill(self, timeout: float) -> None:
        """Says, from any thread, that a supervisor will end this process soon after `timeout`. Not a stable API."""
        if (session := self._session) is not None:
            session.drain.expect_kill(timeout)

    async def stop(self, timeout: Duration | None = None) -> None:
        """Claims nothing more and waits for running jobs. After `timeout`, they are delivered again."""
        if self._session is None:
            await asyncio.sleep(0)  # Lets a run() that was just put in a task begin.
        session, stopped = self._session, self._stopped
        if session is None:
            return
        if session.stop.loop is asyncio.get_running_loop():
            session.stop.request()
        self.request_stop(timeout)
        # A stop waits for this worker's handlers and hooks, so one of them that waited for the stop would deadlock.
        if running_job.get() not in session.pump.held and not in_hook.get():
            await asyncio.wrap_future(stopped)


def _new_holder() -> str:
    return os.urandom(6).hex()
