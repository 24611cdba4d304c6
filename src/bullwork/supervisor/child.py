"""The program that each worker process runs."""

from __future__ import annotations

import asyncio
import faulthandler
import io
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Sequence

import msgspec

from bullwork.errors import BrokerUnavailable, BullworkError, InvalidOption
from bullwork.loading import load_app
from bullwork.model.context import storable
from bullwork.stats.recorder import snapshot
from bullwork.supervisor.logs import DefaultLog
from bullwork.supervisor.protocol import (
    ExitReason,
    ExitReport,
    Loaded,
    Metrics,
    Plan,
    Start,
    Status,
    Stop,
    status_interval,
)
from bullwork.support.importing import users_traceback
from bullwork.support.main_loop import collect_garbage_less_often, run_main
from bullwork.support.subprocesses import Parent, on_stop_signals
from bullwork.worker.contracts import Service
from bullwork.worker.controls import Controls
from bullwork.worker.run import Run
from bullwork.worker.stop import Stop as WorkerStop
from bullwork.worker.unserved import unserved_notice
from bullwork.worker.worker import Worker

log = logging.getLogger("bullwork.worker")


class Supervised(Service):
    """Runs the worker, keeps the supervisor informed, and obeys it."""

    def __init__(self, parent: Parent, plan: Plan, worker: Worker, default_log: DefaultLog) -> None:
        self._parent = parent
        self._default_log = default_log
        self._plan = plan
        self._worker = worker
        self._interval = status_interval(worker.settings.visibility_timeout)
        self._run_stop: WorkerStop | None = None
        self._was_online = False
        self._stops: list[float | None] = []
        self._jobs = 0
        self._looped_at = self._measured_at = self._renewed_at = time.monotonic()
        worker.is_supervised = worker.app.step_settings.has_only_jobs = True
        worker.extensions.append(self._join)

    async def work(self) -> ExitReport:
        worker = self._worker
        on_stop_signals(lambda: self._stop(self._plan.shutdown_timeout))
        threading.Thread(target=self._talk_to_supervisor, name="bullwork-supervisor", daemon=True).start()
        ticking = asyncio.create_task(self._tick())
        try:
            await worker.run()
        except (Exception, SystemExit) as error:
            report = _failure(error, was_online=self._was_online)
        else:
            is_finished = worker.was_drained or (worker.settings.burst and not self._stops)
            report = ExitReport(ExitReason.FINISHED if is_finished else ExitReason.STOPPED)
        ticking.cancel()
        self._send_metrics()
        report.holds_jobs = worker.left_jobs
        # It is sent now, because closing the loop and the interpreter waits for whatever threads handlers left.
        self._parent.send(report)
        return report

    def prepare(self) -> None:
        self._default_log.install()

    async def run(self) -> None:
        # Report at once, before any handler can hold the GIL.
        self._was_online = True
        self._send_status()
        log.info("Worker %s is ready.", self._worker.id)

    def settled(self, runs: Sequence[Run]) -> None:
        if (most := self._plan.max_jobs) is None:
            self._jobs += len(runs)
            return
        self._jobs += sum([run.started_at > 0 for run in runs])
        if self._jobs >= most and self._run_stop is not None and not self._run_stop.is_requested:
            log.info("Recycling this process after %d jobs.", self._jobs)
            self._stops.append(None)
            # Stop at once, so that jobs claimed in this same exchange are handed back unstarted.
            self._run_stop.request()

    def _join(self, controls: Controls) -> Service:
        self._run_stop = controls.stop
        for timeout in self._stops:
            controls.stop.request_threadsafe(timeout)
        return self

    def _stop(self, timeout: float | None) -> None:
        """It is safe to repeat, which matters because Ctrl-C arrives both directly and from the supervisor."""
        self._stops.append(timeout)
        if self._run_stop is not None:
            self._run_stop.request_threadsafe(timeout)

    async def _tick(self) -> None:
        while True:
            self._looped_at = time.monotonic()
            await asyncio.sleep(0.25)

    def _talk_to_supervisor(self) -> None:
        stops = msgspec.msgpack.Decoder(Stop)
        while True:
            if select.select([self._parent.socket], [], [], self._interval)[0]:
                if (stop := self._parent.receive(stops)) is None:
                    return
                self._stop(stop.timeout)
                if stop.timeout is not None:
                    self._worker.expect_kill(stop.timeout)
            self._send_status()
            if time.monotonic() > self._measured_at + 1:
                self._send_metrics()

    def _send_metrics(self) -> None:
        self._measured_at = time.monotonic()
        if self._plan.health_port is not None:
            self._parent.send(Metrics(snapshot(self._worker)))

    def _send_status(self) -> None:
        if self._was_online:
            worker = self._worker
            self._renewed_at = renewed_at = worker.renewed_at or self._renewed_at
            self._parent.send(Status(worker.is_ready, self._looped_at, renewed_at, self._jobs > 0, worker.was_drained))


def _failure(error: BaseException, *, was_online: bool) -> ExitReport:
    if was_online:
        log.error("The worker failed.", exc_info=error)
        return ExitReport(ExitReason.CRASHED, "The worker ended with an error.")
    # The worker itself waits until an outage is over. So a plain BrokerUnavailable comes from the app's lifespan, and a
    # restart may succeed.
    if isinstance(error, BullworkError) and type(error) is not BrokerUnavailable:
        # These are the exit codes that every other command uses.
        code = 2 if isinstance(error, InvalidOption) else 3 if isinstance(error, BrokerUnavailable) else 1
        return ExitReport(ExitReason.REFUSED, storable(str(error), 16_000), exit_code=code)
    return ExitReport(ExitReason.CRASHED, storable(f"The worker could not start:\n{users_traceback(error)}", 16_000))


def _describe(worker: Worker) -> Loaded:
    app, settings = worker.app, worker.settings
    return Loaded(
        id=worker.id,
        holder=worker.holder,
        connection=app.connection,
        store=app.backend.label,
        queues=settings.queues,
        tasks=tuple(sorted({task.name for task in app.tasks.values()})),
        concurrency=settings.concurrency,
        lease=settings.visibility_timeout,
        notice=unserved_notice(app, settings.queues, as_flag=True),
    )


def main() -> int:
    parent = Parent()
    # Until there is a worker there is nothing to drain, so a stop signal just ends the process.
    on_stop_signals(None)
    if (plan := parent.receive(msgspec.msgpack.Decoder(Plan))) is None:
        return 1
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    default_log = DefaultLog(plan.log_level, plan.log_format)
    default_log.stand_by()
    try:
        app = load_app(plan.target)
        default_log.apply_flags()
        worker = app.worker(**plan.options)
        parent.send(_describe(worker))
    except Exception as error:
        parent.send(_failure(error, was_online=False))
        return 1
    if not isinstance(start := parent.receive(msgspec.msgpack.Decoder(Start | Stop)), Start):
        return 0
    os.environ.update(start.environment)
    collect_garbage_less_often()
    report = run_main(Supervised(parent, plan, worker, default_log).work())
    return int(report.reason in (ExitReason.CRASHED, ExitReason.REFUSED))


if __name__ == "__main__":
    sys.exit(main())
