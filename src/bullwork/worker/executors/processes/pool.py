"""The worker's side of the process executor."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bullwork.client.runtime import Runtime
from bullwork.errors import BullworkError, InvalidOption, InvalidResult
from bullwork.model.context import storable
from bullwork.model.journal import Suspended
from bullwork.model.retry import Reject, Retry
from bullwork.support.subprocesses import Subprocess, describe_exit, usable_cores
from bullwork.worker.executors.processes import protocol
from bullwork.worker.executors.processes.app_locator import locate
from bullwork.worker.executors.processes.protocol import AppLocation, Assignment, Ending, ProcessDied, Report
from bullwork.worker.policy import DescribedError
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")

_REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
# A process beyond one for each core ends when it has had no job for this long.
_SPARE_LIFETIME = 60.0
_EXIT_TIME = 1.5
_WARM_UP_TIME = 10.0
# A job that no process can be started for goes back to its queue after these pauses. They let a short fault,
# such as a database that the lifespan needs, pass without using up the job's requeues.
_START_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0)


class ProcessPool:
    """One job at a time in each process. The worker's slots bound how many there are."""

    def __init__(self, app: Runtime, size: int) -> None:
        self._app = app
        self._warm = min(size, usable_cores())
        self._processes: set[_PoolProcess] = set()
        #: The most recently used is last, and is used next.
        self._idle: list[_PoolProcess] = []
        self._location: AppLocation | None = None
        self._trimming: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        """Raises if the app's tasks cannot run in another process."""
        main = sys.modules["__main__"].__spec__ if "__main__" in sys.modules else None
        if main is not None and main.name == protocol.PROGRAM:
            raise InvalidOption("It starts a worker when it is imported, and so would each process of that worker.")
        self._location = locate(self._app)
        try:
            self._start_idle(self._warm)
        except OSError as error:
            if not self._idle:
                raise BullworkError(_did_not_start(error)) from None
        if (reason := await asyncio.shield(self._idle[-1].started)) is not None:
            raise InvalidOption(reason)
        self._trim()

    async def warm_up(self, count: int) -> None:
        """Waits a while for this many idle processes to be ready. A job that finds none reports why."""
        with suppress(OSError):
            self._start_idle(count)
        if starting := [process.started for process in self._idle[-count:] if not process.started.done()]:
            await asyncio.wait(starting, timeout=_WARM_UP_TIME)

    def _start_idle(self, count: int) -> None:
        self._idle = [process for process in self._idle if process.is_alive]
        while len(self._idle) < count:
            self._idle.insert(0, self._start())

    async def close(self) -> None:
        self._location = None
        if self._trimming is not None:
            self._trimming.cancel()
        processes = list(self._processes)
        try:
            for process in processes:
                if process in self._idle:
                    process.ask_to_exit()
                else:
                    process.kill()
            if processes:
                await asyncio.wait([process.listening for process in processes])
        finally:
            for process in processes:
                process.kill()

    async def call(self, run: Run, start_clock: Callable[[], None]) -> bytes:
        """The handler's encoded result. Cancelling this kills the process that runs it."""
        try:
            ending = await self._perform(run, start_clock)
        except ProcessDied as death:
            if death.had_job:
                raise
            # The handler has not run. Only once, since it may be the size of this job that kills them.
            run.stop_clock()
            ending = await self._perform(run, start_clock)
        match ending:
            case protocol.Raised(error, retryable):
                raise DescribedError(error, retryable=retryable)
            case protocol.Retried(error, countdown):
                raise Retry(countdown) from DescribedError(error, retryable=True)
            case protocol.Rejected(requeue):
                raise Reject(requeue)
            case protocol.Waiting(wait, delay, seen):
                raise Suspended(wait, delay, seen)
        with suppress(InvalidResult):
            run.value = run.definition.parameters.decode_result(ending.value)
        return ending.value

    async def _perform(self, run: Run, start_clock: Callable[[], None]) -> Ending:
        process = await self._take()
        try:
            start_clock()
            if run.definition.options.soft_time_limit:
                run.soft_deadline = time.monotonic() + run.definition.options.soft_time_limit
            ending = await process.perform(run)
        except BaseException:
            process.kill()
            # A retry must not overlap it.
            await asyncio.wait([process.listening])
            if self._location is not None and len(self._processes) < self._warm:
                # The next job tries again, and reports it.
                with suppress(OSError):
                    self._idle.insert(0, self._start())
            raise
        process.idle_since = time.monotonic()
        self._idle.append(process)
        return ending

    async def _take(self) -> _PoolProcess:
        for pause in _START_PAUSES:
            if isinstance(found := await self._try_to_take(), _PoolProcess):
                return found
            log.error("%s", found)
            await asyncio.sleep(pause)
        # Not the job's fault, and its handler has not run. Another worker may do better.
        raise Reject(requeue=True)

    async def _try_to_take(self) -> _PoolProcess | str:
        """A process that is ready, or the reason why there is none."""
        while self._idle and not self._idle[-1].is_alive:
            self._idle.pop()
        try:
            process = self._idle.pop() if self._idle else self._start()
        except OSError as error:
            return _did_not_start(error)
        try:
            return await asyncio.shield(process.started) or process
        except asyncio.CancelledError:
            self._idle.append(process)
            raise

    def _start(self) -> _PoolProcess:
        assert self._location is not None
        process = _PoolProcess(self._location)
        self._processes.add(process)
        process.listening.add_done_callback(lambda _: self._processes.discard(process))
        return process

    def _trim(self) -> None:
        staying = sum(not process.is_exiting for process in self._processes)
        spare = self._idle[: max(staying - self._warm, 0)]
        for process in spare:
            if time.monotonic() > process.idle_since + _SPARE_LIFETIME:
                self._idle.remove(process)
                process.ask_to_exit()
        self._trimming = asyncio.get_running_loop().call_later(_SPARE_LIFETIME / 2, self._trim)


def _did_not_start(why: object) -> str:
    return f'A process for executor="process" did not start: {why}'


class _PoolProcess:
    """One process. It leads a session of its own, so that whatever its handlers start can be killed with it."""

    def __init__(self, location: AppLocation) -> None:
        loop = asyncio.get_running_loop()
        # At a fatal signal the process writes its Python stack here.
        self._crash_log = tempfile.TemporaryFile()  # noqa: SIM115
        descriptor = self._crash_log.fileno()
        try:
            self._process = Subprocess(protocol.PROGRAM, str(descriptor), own_session=True, pass_fds=[descriptor])
        except BaseException:
            self._crash_log.close()
            raise
        #: None once it can take jobs, or the reason why it never will.
        self.started: asyncio.Future[str | None] = loop.create_future()
        # It outlives the job that may be starting it, so it must not hold that job's context.
        self.listening = loop.create_task(self._listen(location), context=contextvars.Context())
        self.idle_since = time.monotonic()
        self.is_exiting = False
        self._jobs = 0
        self._run: Run | None = None
        self._ending: asyncio.Future[Ending | ProcessDied] | None = None

    @property
    def is_alive(self) -> bool:
        return self._process.exit_code is None

    async def perform(self, run: Run) -> Ending:
        self._jobs += 1
        self._run, self._ending = run, asyncio.get_running_loop().create_future()
        try:
            await self._process.send(Assignment(self._jobs, run.message, run.soft_deadline))
            ending = await self._ending
        finally:
            self._run = self._ending = None
        if isinstance(ending, ProcessDied):
            ending.had_job = not self._process.left_unread
            raise ending
        return ending

    def ask_to_exit(self) -> None:
        """Lets an idle process leave its lifespan and exit."""
        self.is_exiting = True
        self._process.hang_up()
        asyncio.get_running_loop().call_later(_EXIT_TIME if self.started.done() else 0, self.kill)

    def kill(self) -> None:
        if self.listening.done():
            return
        if self.is_alive:
            import psutil

            # These may have left its process group.
            with suppress(psutil.Error):
                for descendant in psutil.Process(self._process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
        self._kill_group()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _listen(self, location: AppLocation) -> None:
        try:
            await self._process.send(location)
            # A handler can write to any descriptor, ours included.
            with suppress(msgspec.DecodeError):
                while (report := await self._process.receive(_REPORTS)) is not None:
                    self._handle(report)
                    del report  # Or an idle process's last result would stay in memory.
        finally:
            self._kill_group()
            try:
                self._report_exit(await self._process.wait())
            finally:
                self._process.close()
                self._crash_log.close()

    def _handle(self, report: Report) -> None:
        match report:
            case protocol.Ready():
                self.started.set_result(None)
            case protocol.StartFailed(reason):
                self.started.set_result(reason)
            case protocol.Progress(job, value):
                if self._run is not None and job == self._jobs:
                    self._run.report_progress(value)
            case protocol.Line(job, text):
                if self._run is not None and job == self._jobs:
                    self._run.report_line(text)
            case protocol.Logged(fields):
                try:
                    logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))
                except Exception:
                    log.exception("A log filter failed on a record from a handler's process.")
            case _:
                self._end_job(report)

    def _end_job(self, ending: Ending | ProcessDied) -> None:
        if self._ending is not None and not self._ending.done():
            self._ending.set_result(ending)

    def _report_exit(self, code: int) -> None:
        stack = os.pread(self._crash_log.fileno(), 8000, 0).decode(errors="replace").strip()
        cause = storable(f"{describe_exit(code)}\n{stack}".strip(), 4000)
        if not self.started.done():
            self.started.set_result(_did_not_start(f"it {cause}"))
        self._end_job(ProcessDied(f"the handler's process {cause}"))
