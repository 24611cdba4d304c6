"""One process of the pool, as the worker sees it."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import signal
import tempfile
import time
from contextlib import suppress

import msgspec

from bullwork.model.context import storable
from bullwork.support.subprocesses import Subprocess, describe_exit
from bullwork.worker.executors.processes import protocol
from bullwork.worker.executors.processes.protocol import AppLocation, Assignment, Ending, ProcessDied, Report
from bullwork.worker.run import Run

log = logging.getLogger("bullwork.worker")

_REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
_EXIT_TIME = 1.5


def did_not_start(why: object) -> str:
    return f'A process for executor="process" did not start: {why}'


class PoolProcess:
    """The process leads a session of its own, so that whatever its handlers start can be killed with it."""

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
        #: Its result is None once the process can take jobs, or else the reason why it never will.
        self.started: asyncio.Future[str | None] = loop.create_future()
        # This task outlives the job that may be starting it, so it must not hold that job's context.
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

            # A descendant may have left the process group, so each one is killed by its id.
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
                    del report  # Otherwise an idle process's last result would stay in memory.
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
            self.started.set_result(did_not_start(f"it {cause}"))
        self._end_job(ProcessDied(f"the handler's process {cause}"))
