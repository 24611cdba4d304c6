"""One worker process, as the supervisor sees it."""

from __future__ import annotations

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bullwork.supervisor import process_stats
from bullwork.supervisor.lease_keeper import LeaseKeeper
from bullwork.supervisor.protocol import (
    ChildMessage,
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
from bullwork.support.bridge import cancel_and_wait
from bullwork.support.subprocesses import Subprocess

log = logging.getLogger("bullwork.supervisor")

_MESSAGES: msgspec.msgpack.Decoder[ChildMessage] = msgspec.msgpack.Decoder(ChildMessage)
# Past its shutdown timeout, a process gets this long to hand its jobs back and leave its lifespan.
_CLEANUP_TIME = 4.0
# After its exit report, it gets this long to run its exit handlers, or less if a job's thread is still running.
_EXIT_TIME, _HURRIED_EXIT_TIME = 5.0, 0.5
# An event loop that has not run for this long is blocked, and will not be handing anything back.
_BLOCKED_AFTER = 1.5
# The background loop of such a process still gets this long, past the shutdown timeout, to hand them back.
_BLOCKED_CLEANUP_TIME = 1.0


class WorkerProcess:
    def __init__(
        self, plan: Plan, lease_keeper: LeaseKeeper, on_message: Callable[[WorkerProcess, Loaded | Metrics], None]
    ) -> None:
        self._plan = plan
        self._lease_keeper = lease_keeper
        self._on_message = on_message
        self._process = Subprocess("bullwork.supervisor.child", plan.target)
        self.pid = self._process.pid
        self.loaded: Loaded | None = None
        #: The latest status. It is None until the process is online.
        self.status: Status | None = None
        self.exit_report: ExitReport | None = None
        self.was_told_to_stop = False
        self.was_drained = False
        self.was_killed = False
        self.is_frozen = False
        self._commands: asyncio.Queue[Plan | Start | Stop] = asyncio.Queue()
        self._commands.put_nowait(plan)
        self._stop_by = self._kill_at = math.inf
        self._activity = process_stats.Activity(self.pid)

    @property
    def is_ready(self) -> bool:
        return bool(self.status and self.status.is_ready and not (self.is_frozen or self.exit_report))

    @property
    def may_hold_jobs(self) -> bool:
        return self.status is not None and (self.exit_report is None or self.exit_report.holds_jobs)

    @property
    def ended_as_planned(self) -> bool:
        """A sudden death during a stop is not planned: one of its jobs may be the cause. An error on the way out,
        as from a lifespan that closes what a thread still uses, is no job's fault."""
        if self.exit_report is None:
            return self.was_killed
        return self.was_told_to_stop or self.exit_report.reason is not ExitReason.CRASHED

    def stop(self, timeout: float | None, cleanup_time: float = _CLEANUP_TIME) -> None:
        """With no timeout, running jobs take as long as they need. A later call can only hasten the stop."""
        self.was_told_to_stop = True
        self._commands.put_nowait(Stop(timeout))
        if timeout is not None:
            self._stop_by = min(self._stop_by, time.monotonic() + timeout)
            self._kill_at = min(self._kill_at, self._stop_by + cleanup_time)
        if self.loaded is None:
            # It is still importing, and reads no commands until that is done.
            self._process.signal(signal.SIGTERM)

    async def watch(self) -> int:
        """Looks after the process until it ends, and returns its exit code."""
        loops = [self._send_commands(), self._enforce_deadlines(), self._keep_leases()]
        if self._plan.max_memory is not None:
            loops.append(self._limit_memory(self._plan.max_memory))
        if self._plan.health_port is not None:
            loops.append(self._notice_freezes())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            while (message := await self._process.receive(_MESSAGES)) is not None:
                await self._handle(message)
            return await self._process.wait()
        finally:
            self._process.signal(signal.SIGKILL)
            await cancel_and_wait(*tasks)
            self._process.close()

    async def _handle(self, message: ChildMessage) -> None:
        if isinstance(message, Status):
            self.status = message
            # The timeout is enforced from here, since a handler may have blocked the process's loop.
            if message.was_drained and not self.was_drained:
                self.was_drained = True
                self.stop(self._plan.shutdown_timeout)
        elif isinstance(message, Loaded):
            self.loaded = message
            self._commands.put_nowait(Start(await self._lease_keeper.prepare(message)))
            self._on_message(self, message)
        elif isinstance(message, Metrics):
            self._on_message(self, message)
        else:
            self.exit_report = message
            exit_time = _HURRIED_EXIT_TIME if message.holds_jobs else _EXIT_TIME
            self._kill_at = min(self._kill_at, time.monotonic() + exit_time)

    async def _send_commands(self) -> None:
        while True:
            await self._process.send(await self._commands.get())

    async def _enforce_deadlines(self) -> None:
        while (now := time.monotonic()) < self._kill_at:
            is_blocked = self.status and not self.exit_report and now > self.status.looped_at + _BLOCKED_AFTER
            if is_blocked and now > self._stop_by + _BLOCKED_CLEANUP_TIME:
                break
            await asyncio.sleep(0.1 if self._kill_at < math.inf else 0.5)
        if self.exit_report is None:
            log.warning("Killing worker process %d, which did not stop in time.", self.pid)
        self.was_killed = True
        self._process.signal(signal.SIGKILL)

    async def _keep_leases(self) -> None:
        """Renews the leases of a process that is late with its own renewal, because a handler is holding the GIL.

        A process that is stopped, as by SIGSTOP, may never continue, so its leases are left to run out.
        """
        while True:
            loaded, status = self.loaded, self.status
            if loaded and status and self.may_hold_jobs:
                is_late = time.monotonic() > status.renewed_at + loaded.lease / 2
                if is_late and not process_stats.is_stopped(self.pid):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(max(loaded.lease / 3, 2)):
                            await self._lease_keeper.renew(loaded)
                    await asyncio.sleep(loaded.lease / 6)
            await asyncio.sleep(status_interval(loaded.lease) if loaded else 0.1)

    async def _limit_memory(self, limit: int) -> None:
        # A process that has run no job is left alone, since its replacement would be just as large.
        while not (self.status and self.status.has_worked and (used := process_stats.memory(self.pid)) > limit):
            await asyncio.sleep(0.5)
        if not self.was_told_to_stop:
            log.info("Recycling worker process %d, which has grown to %d MB.", self.pid, used >> 20)
            self.stop(None)

    async def _notice_freezes(self) -> None:
        while True:
            await asyncio.sleep(min(self._plan.frozen_after / 4, 0.5))
            looped_at = self.status.looped_at if self.status and not self.exit_report else time.monotonic()
            active_at = max(looped_at, self._activity.last_busy())
            self.is_frozen = (
                process_stats.is_stopped(self.pid) or time.monotonic() > active_at + self._plan.frozen_after
            )
