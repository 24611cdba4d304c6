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
    Ending,
    Farewell,
    Loaded,
    Metrics,
    News,
    Plan,
    Pulse,
    Start,
    Stop,
    pulse_interval,
)
from bullwork.support.bridge import cancel_and_wait
from bullwork.support.subprocesses import Subprocess

log = logging.getLogger("bullwork.supervisor")

_NEWS: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)
# Past its shutdown timeout, a process gets this long to hand its jobs back and leave its lifespan.
_CLEANUP_TIME = 4.0
# After its farewell, this long for exit handlers; less if a handler's thread is still at work.
_EXIT_TIME, _HURRIED_EXIT_TIME = 5.0, 0.5
# A loop that has not turned for this long is blocked, and will not be handing anything back.
_BLOCKED_AFTER = 1.5
# Past the shutdown timeout, its background loop still gets this long to do so.
_BLOCKED_CLEANUP_TIME = 1.0


class WorkerProcess:
    def __init__(
        self, plan: Plan, lease_keeper: LeaseKeeper, on_news: Callable[[WorkerProcess, Loaded | Metrics], None]
    ) -> None:
        self._plan = plan
        self._lease_keeper = lease_keeper
        self._on_news = on_news
        self._process = Subprocess("bullwork.supervisor.child", plan.target)
        self.pid = self._process.pid
        self.loaded: Loaded | None = None
        #: The latest; None until it is online.
        self.pulse: Pulse | None = None
        self.farewell: Farewell | None = None
        self.was_told_to_stop = False
        self.was_drained = False
        self.was_killed = False
        self.is_frozen = False
        self._orders: asyncio.Queue[Plan | Start | Stop] = asyncio.Queue()
        self._orders.put_nowait(plan)
        self._stop_by = self._kill_at = math.inf
        self._activity = process_stats.Activity(self.pid)

    @property
    def is_ready(self) -> bool:
        return bool(self.pulse and self.pulse.is_ready and not (self.is_frozen or self.farewell))

    @property
    def may_hold_jobs(self) -> bool:
        return self.pulse is not None and (self.farewell is None or self.farewell.holds_jobs)

    @property
    def ended_as_planned(self) -> bool:
        """A sudden death during a stop is not planned: one of its jobs may be the cause. An error on the way out,
        as from a lifespan that closes what a thread still uses, is no job's fault."""
        if self.farewell is None:
            return self.was_killed
        return self.was_told_to_stop or self.farewell.ending is not Ending.CRASHED

    def stop(self, timeout: float | None, cleanup_time: float = _CLEANUP_TIME) -> None:
        """With no timeout, running jobs take as long as they need. A later call can only hasten the stop."""
        self.was_told_to_stop = True
        self._orders.put_nowait(Stop(timeout))
        if timeout is not None:
            self._stop_by = min(self._stop_by, time.monotonic() + timeout)
            self._kill_at = min(self._kill_at, self._stop_by + cleanup_time)
        if self.loaded is None:
            # It is still importing, and reads no orders until that is done.
            self._process.signal(signal.SIGTERM)

    async def watch(self) -> int:
        """Looks after the process until it ends, and returns its exit code."""
        chores = [self._give_orders(), self._enforce_deadlines(), self._keep_leases()]
        if self._plan.max_memory is not None:
            chores.append(self._limit_memory(self._plan.max_memory))
        if self._plan.health_port is not None:
            chores.append(self._notice_freezes())
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            while (news := await self._process.receive(_NEWS)) is not None:
                await self._hear(news)
            return await self._process.wait()
        finally:
            self._process.signal(signal.SIGKILL)
            await cancel_and_wait(*tasks)
            self._process.close()

    async def _hear(self, news: News) -> None:
        if isinstance(news, Pulse):
            self.pulse = news
            # The timeout is enforced from here, since a handler may have blocked the process's loop.
            if news.was_drained and not self.was_drained:
                self.was_drained = True
                self.stop(self._plan.shutdown_timeout)
        elif isinstance(news, Loaded):
            self.loaded = news
            self._orders.put_nowait(Start(await self._lease_keeper.prepare(news)))
            self._on_news(self, news)
        elif isinstance(news, Metrics):
            self._on_news(self, news)
        else:
            self.farewell = news
            patience = _HURRIED_EXIT_TIME if news.holds_jobs else _EXIT_TIME
            self._kill_at = min(self._kill_at, time.monotonic() + patience)

    async def _give_orders(self) -> None:
        while True:
            await self._process.send(await self._orders.get())

    async def _enforce_deadlines(self) -> None:
        while (now := time.monotonic()) < self._kill_at:
            is_blocked = self.pulse and not self.farewell and now > self.pulse.looped_at + _BLOCKED_AFTER
            if is_blocked and now > self._stop_by + _BLOCKED_CLEANUP_TIME:
                break
            await asyncio.sleep(0.1 if self._kill_at < math.inf else 0.5)
        if self.farewell is None:
            log.warning("Killing worker process %d, which did not stop in time.", self.pid)
        self.was_killed = True
        self._process.signal(signal.SIGKILL)

    async def _keep_leases(self) -> None:
        """A process renews its leases at a third of their length. One that is late although it can run is
        starved of the GIL by a handler. One that is stopped may never wake, so its leases must run out."""
        while True:
            loaded, pulse = self.loaded, self.pulse
            if loaded and pulse and self.may_hold_jobs:
                is_late = time.monotonic() > pulse.renewed_at + loaded.lease / 2
                if is_late and not process_stats.is_stopped(self.pid):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(max(loaded.lease / 3, 2)):
                            await self._lease_keeper.renew(loaded)
                    await asyncio.sleep(loaded.lease / 6)
            await asyncio.sleep(pulse_interval(loaded.lease) if loaded else 0.1)

    async def _limit_memory(self, limit: int) -> None:
        # One that has run no job would be replaced by one just as large, without end.
        while not (self.pulse and self.pulse.has_worked and (used := process_stats.memory(self.pid)) > limit):
            await asyncio.sleep(0.5)
        if not self.was_told_to_stop:
            log.info("Recycling worker process %d, which has grown to %d MB.", self.pid, used >> 20)
            self.stop(None)

    async def _notice_freezes(self) -> None:
        while True:
            await asyncio.sleep(min(self._plan.frozen_after / 4, 0.5))
            looped_at = self.pulse.looped_at if self.pulse and not self.farewell else time.monotonic()
            active_at = max(looped_at, self._activity.last_busy())
            self.is_frozen = (
                process_stats.is_stopped(self.pid) or time.monotonic() > active_at + self._plan.frozen_after
            )
