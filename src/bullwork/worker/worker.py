"""The worker as users hold it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Unpack

from bullwork.errors import InvalidOption
from bullwork.model.context import running_job
from bullwork.model.message import State
from bullwork.serialization.hints import signature_of
from bullwork.support import checks
from bullwork.support.checks import Duration
from bullwork.worker.background import Extension
from bullwork.worker.lifecycle import Session
from bullwork.worker.observers.hooks import HookList, HookPoint, in_hook
from bullwork.worker.observers.job_log import label_log_records
from bullwork.worker.preload import preload
from bullwork.worker.settings import Settings, WorkerKeywords

if TYPE_CHECKING:
    from bullwork.app import App


class Worker:
    """Runs an app's jobs on the event loop that awaits `run()`."""

    on_success = HookPoint(State.SUCCESS)
    on_failure = HookPoint(State.FAILURE)
    on_retry = HookPoint(State.RETRY)

    def __init__(self, app: App, **options: Unpack[WorkerKeywords]) -> None:
        self.app = app
        self.settings = Settings.checked(app, options)
        #: Starts every lease token of the current or next run.
        self.holder = _new_holder()
        #: True once a `drain_worker` command has stopped it.
        self.was_drained = False
        self.hooks = {state: HookList() for state in (State.SUCCESS, State.FAILURE, State.RETRY)}
        #: Each is called at the start of a run. Not a stable API.
        self.extensions: list[Callable[[Session], Extension]] = []
        #: A supervisor speaks for it at the start, and ends its process after a stop. Not a stable API.
        self.is_supervised = False
        self._session: Session | None = None
        self._stopped: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._counters: dict[str, int] = {}
        app.import_tasks()
        for setup in app.worker_setups:
            setup(self)

    def __repr__(self) -> str:
        return f"<Worker {self.id!r} on {', '.join(self.settings.queues)}>"

    @property
    def id(self) -> str:
        return self.settings.id

    @property
    def is_running(self) -> bool:
        return self._session is not None

    @property
    def is_ready(self) -> bool:
        """In touch with its broker, and not stopping."""
        session = self._session
        return session is not None and session.is_online and not (session.is_stopping or session.is_cut_off)

    @property
    def counters(self) -> dict[str, int]:
        """Outcomes of the current or latest run, by state."""
        return dict(self._counters)

    async def run(self) -> None:
        """Works until `stop()`. A second call while it runs does nothing."""
        if self._session is not None:
            return
        label_log_records()
        preload(self.app)
        self._stopped = stopped = concurrent.futures.Future[None]()
        stopped.set_running_or_notify_cancel()
        self._session = session = Session(self)
        self._counters = session.journal.counters
        try:
            async with enter_lifespan(self.app) as resources:
                label_log_records()  # Again, in case the lifespan set a record factory of its own.
                await session.run(resources)
        finally:
            self._session, self.holder = None, _new_holder()
            stopped.set_result(None)

    def request_stop(self, timeout: Duration | None = None) -> None:
        """Begins a stop without waiting for it. Safe from any thread; a later call can shorten the timeout."""
        seconds = None if timeout is None else checks.seconds("timeout", timeout)
        if (session := self._session) is not None:
            session.soon(session.request_stop, seconds)

    async def stop(self, timeout: Duration | None = None) -> None:
        """Claims nothing more and waits for running jobs. After `timeout`, they are delivered again."""
        if self._session is None:
            await asyncio.sleep(0)  # Lets a run() that was just put in a task begin.
        session, stopped = self._session, self._stopped
        if session is None:
            return
        if session.loop is asyncio.get_running_loop():
            session.request_stop(None)
        self.request_stop(timeout)
        # The stop waits for its own handlers and hooks, so they cannot wait for it.
        if running_job.get() not in session.pump.held and not in_hook.get():
            await asyncio.wrap_future(stopped)


def enter_lifespan(app: App) -> AbstractAsyncContextManager[Any]:
    lifespan: Any = app.lifespan or nullcontext()
    if not hasattr(type(lifespan), "__aenter__"):
        lifespan = lifespan(app) if signature_of(lifespan).parameters else lifespan()
    if not hasattr(type(lifespan), "__aenter__"):
        if inspect.iscoroutine(lifespan):
            lifespan.close()
        raise InvalidOption(
            f"lifespan returned a {type(lifespan).__name__}, not an async context manager. "
            "Write it as an `async def` that yields, under @contextlib.asynccontextmanager."
        )
    manager: AbstractAsyncContextManager[Any] = lifespan
    return manager


def _new_holder() -> str:
    return os.urandom(6).hex()
