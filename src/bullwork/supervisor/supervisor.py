"""Keeps the planned number of worker processes running, until a signal or until they have finished."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from bullwork.supervisor.lease_keeper import LeaseKeeper
from bullwork.supervisor.logs import printable
from bullwork.supervisor.protocol import ExitReason, ExitReport, Loaded, Metrics, Plan
from bullwork.supervisor.worker_process import WorkerProcess
from bullwork.support.bridge import cancel_and_wait, wait_for_event
from bullwork.support.subprocesses import STOP_SIGNALS, describe_exit

if TYPE_CHECKING:
    from bullwork.integrations.prometheus import SupervisorCollector

log = logging.getLogger("bullwork.supervisor")

_FIRST_DELAY = 0.1
# A process that dies after it came online was most likely killed by one job. The other jobs are waiting, so its
# replacement is not delayed for long.
_LONGEST_DELAY, _LONGEST_DELAY_AT_WORK = 30.0, 2.0
_STABLE_AFTER = 10.0
_RELEASE_TIMEOUT = 3.0
# Wrappers such as `uv run` and `timeout` pass on a signal that has reached us directly as well.
_SAME_SIGNAL_WITHIN = 0.05
_HURRIED_CLEANUP_TIME = 1.0
_TASKS_SHOWN = 12


class Supervisor:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.processes: set[WorkerProcess] = set()
        self._lease_keeper = LeaseKeeper()
        self._releases: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        #: Set, and replaced, when the source changes or a stop begins.
        self._wake = asyncio.Event()
        self._signalled_at: float | None = None
        self._has_logged_banner = False
        self._was_online = False
        self._metrics: SupervisorCollector | None = None
        #: Why no worker could start, if that ended the run.
        self.error: str | None = None
        self._exit_code = 0

    def _is_live(self) -> bool:
        return not any(process.is_frozen for process in self.processes.copy())

    def _is_ready(self) -> bool:
        return not self._stopping.is_set() and any(process.is_ready for process in self.processes.copy())

    async def run(self) -> int:
        """Returns the command's exit code. Stop signals are ignored from then on."""
        plan = self._plan
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            # `loop.add_signal_handler` would restore the defaults when the loop closes. One more Ctrl-C would then end
            # the command with a traceback and another exit code.
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(self._signalled, number))
        loop.add_signal_handler(signal.SIGCHLD, self._reap_orphans)
        async with AsyncExitStack() as stack:
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.SIG_IGN)
            stack.push_async_callback(self._lease_keeper.close)
            if plan.health_port is not None:
                from bullwork.supervisor.health import serving

                self._metrics = stack.enter_context(
                    serving(self._is_live, self._is_ready, plan.health_host, plan.health_port)
                )
            if plan.reload:
                from bullwork.supervisor.reload import watching

                await stack.enter_async_context(watching(plan.target, self._reload))
            await asyncio.gather(*map(self._keep_process_running, range(plan.processes)))
            await cancel_and_wait(*self._releases)
        if self.error is None:
            log.info("Stopped.")
        return self._exit_code

    async def _keep_process_running(self, slot: int) -> None:
        plan, deaths = self._plan, 0
        if plan.processes > 1 and plan.options.get("id"):
            plan = replace(plan, options={**plan.options, "id": f"{plan.options['id']}-{slot + 1}"})
        while not self._stopping.is_set():
            wake, began = self._wake, time.monotonic()
            try:
                process = WorkerProcess(plan, self._lease_keeper, self._handle)
            except OSError as error:
                log.error("Could not start a worker process, and will keep trying: %s", error)
                await wait_for_event(wake, _LONGEST_DELAY_AT_WORK)
                continue
            code = await self._watch(process)
            report = process.exit_report or ExitReport(
                ExitReason.STOPPED if process.was_told_to_stop else ExitReason.CRASHED
            )
            if report.reason is ExitReason.FINISHED or (report.reason is ExitReason.STOPPED and process.was_drained):
                return
            if report.reason is ExitReason.STOPPED:
                deaths = 0
                if process.status and not (process.exit_report or process.was_killed):
                    log.warning("Worker process %d %s.", process.pid, describe_exit(code))
            elif self._stopping.is_set():
                if self.error is None and report.error:
                    log.error("%s", report.error)
                    self._exit_code = self._exit_code or 1
            elif self._cannot_start(process, report, code):
                reason = report.error or f"The worker process {describe_exit(code)} before it was ready."
                self._give_up(reason, report.exit_code)
                await wake.wait()
            else:
                deaths = 1 if process.status and time.monotonic() > began + _STABLE_AFTER else deaths + 1
                longest = _LONGEST_DELAY_AT_WORK if process.status else _LONGEST_DELAY
                delay = min(_FIRST_DELAY * 2 ** min(deaths - 1, 20), longest)
                cause = report.error and f"\n{report.error}"
                log.error(
                    "Worker process %d %s. Restarting in %.1f s.%s", process.pid, describe_exit(code), delay, cause
                )
                await wait_for_event(wake, delay)

    async def _watch(self, process: WorkerProcess) -> int:
        self.processes.add(process)
        try:
            code = await process.watch()
        finally:
            self.processes.remove(process)
            if self._metrics is not None:
                self._metrics.retire(process)
        self._reap_orphans()
        self._was_online |= process.status is not None
        if process.loaded and process.may_hold_jobs:
            release = asyncio.create_task(self._lease_keeper.release(process.loaded, planned=process.ended_as_planned))
            self._releases.add(release)
            release.add_done_callback(self._releases.discard)
            # Release them before a replacement starts, so that a replacement in burst mode finds them.
            await asyncio.wait([release], timeout=_RELEASE_TIMEOUT)
        return code

    def _reap_orphans(self) -> None:
        """As a container's first process, the supervisor inherits every orphaned process and must reap it."""
        if sys.platform == "linux":
            with suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if any(process.pid == ended.si_pid for process in self.processes):
                        break
                    os.waitpid(ended.si_pid, 0)

    def _cannot_start(self, process: WorkerProcess, report: ExitReport, code: int) -> bool:
        if report.reason is ExitReason.REFUSED:
            return True
        # What worked before may work again, and a kill from outside says nothing about the app.
        has_worked = self._was_online or any(other.status for other in self.processes)
        was_killed = process.exit_report is None and -code in (signal.SIGKILL, *STOP_SIGNALS)
        return not (has_worked or was_killed)

    def _give_up(self, error: str, exit_code: int) -> None:
        if self._plan.reload:
            log.error("%s\nWaiting for the source to change.", error)
        else:
            self.error, self._exit_code = error, exit_code
            self._stop()

    def _signalled(self, number: int) -> None:
        now, name = time.monotonic(), signal.Signals(number).name
        if self._signalled_at is None:
            self._signalled_at = now
            text = "Got %s. Running jobs have %g s to finish; a second signal stops them at once."
            log.info(text, name, self._plan.shutdown_timeout)
            self._stop()
        elif now > self._signalled_at + _SAME_SIGNAL_WITHIN:
            self._signalled_at = math.inf
            log.warning("Got a second signal. Stopping at once; running jobs will be delivered again.")
            self._exit_code = 128 + number
            for process in self.processes:
                process.stop(0, _HURRIED_CLEANUP_TIME)

    def _stop(self) -> None:
        self._stopping.set()
        self._replace_all()

    def _reload(self, path: str) -> None:
        if not self._stopping.is_set():
            log.info("Reloading, since %s changed.", os.path.relpath(path))
            self._has_logged_banner = self._was_online = False
            self._replace_all()

    def _replace_all(self) -> None:
        self._wake.set()
        self._wake = asyncio.Event()
        for process in self.processes:
            process.stop(self._plan.shutdown_timeout)

    def _handle(self, process: WorkerProcess, message: Loaded | Metrics) -> None:
        if isinstance(message, Metrics):
            if self._metrics is not None:
                self._metrics.update(process, message.snapshot)
        elif not self._has_logged_banner:
            self._has_logged_banner = True
            self._log_banner(message)
            if self._metrics is not None:
                self._metrics.watch(self._lease_keeper.backend(message), message.queues)

    def _log_banner(self, worker: Loaded) -> None:
        plan, tasks = self._plan, list(worker.tasks)
        facts: dict[str, object] = {
            "store": worker.store,
            "namespace": worker.connection[1],
            "queues": ", ".join(worker.queues),
            "tasks": ", ".join(tasks[:_TASKS_SHOWN]) or "none",
            "processes": f"{plan.processes}, with concurrency {worker.concurrency}",
        }
        if len(tasks) > _TASKS_SHOWN:
            facts["tasks"] = f"{facts['tasks']} and {len(tasks) - _TASKS_SHOWN} more"
        if plan.log_format == "json":
            facts |= {"queues": worker.queues, "tasks": tasks, "processes": plan.processes}
            log.info("bullwork worker %s", plan.target, extra={**facts, "concurrency": worker.concurrency})
        elif log.isEnabledFor(logging.INFO):
            lines = [f"bullwork worker {plan.target}", *(f"  {name:<10} {fact}" for name, fact in facts.items())]
            with suppress(OSError):  # A full disk, or a terminal that has hung up.
                sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
        if worker.notice is not None:
            log.warning("%s", worker.notice)
