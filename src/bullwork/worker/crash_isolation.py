"""Runs apart the jobs that were in progress at several worker deaths.

One of them may be the cause. If they kept running together, its neighbours would use up their redeliveries
with it. So a worker holds one suspect at a time, and on its last chance a suspect runs entirely alone.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from weakref import WeakSet

from bullwork.brokers.contracts import Backend
from bullwork.support.bridge import wait_for_event
from bullwork.worker.background import RetryLoop, within
from bullwork.worker.contracts import Service
from bullwork.worker.policy import handed_back
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run
from bullwork.worker.settings import Settings
from bullwork.worker.waiting_room import WaitingRoom

# Two deaths in a row happen to whole batches of healthy jobs, which should not then have to run one at a time.
_SUSPECT_FROM = 3
# How long a job at its last chance is left to the worker that is clearing the way for it.
_CLEARING_TIME = 10.0
# How long that worker at first leaves its free slots idle, waiting for its running jobs to end.
_FIRST_PATIENCE = 5.0


class CrashIsolation(Service):
    def __init__(self, settings: Settings, pump: Pump, backend: Backend) -> None:
        self._last_chance = settings.max_redeliveries
        #: Redeliveries that make a job a suspect.
        self._threshold: float = max(min(_SUSPECT_FROM, settings.max_redeliveries - 1), 1)
        if settings.concurrency == 1:
            self._threshold = math.inf
        self._pump = pump
        self._jobs = backend.jobs
        self._current: Run | None = None
        self._in_the_way = WeakSet[Run]()
        #: By queue and id: since when a suspect has been kept from running alone, on the monotonic clock.
        self._first_tries: dict[tuple[str, str], float] = {}
        self._arrived = asyncio.Event()
        self._waiting_room = WaitingRoom(backend, pump, settings.queues)
        self._look_every = settings.recovery_interval

    def divert_suspects(self, runs: list[Run], claimed: list[Run], proceed: Callable[[list[Run]], None]) -> list[Run]:
        """Returns the runs that may go on now. A suspect goes on later, through `proceed`."""
        threshold = self._threshold
        if suspects := [run for run in runs if run.message.redeliveries >= threshold]:
            runs = [run for run in runs if run.message.redeliveries < threshold]
            for run in suspects:
                self._take(run, proceed)
        if self._current is None or all(run.redeliveries < self._last_chance for run in (self._current, *claimed)):
            return runs
        # A job at its last chance must not share the blame for one of these.
        for run in runs:
            self._pump.finish(run, handed_back(run.message))
        return []

    def _take(self, run: Run, proceed: Callable[[list[Run]], None]) -> None:
        if self._current is None:
            self._current, self._proceed = run, proceed
            self._arrived.set()
        else:
            # It must wait in the broker: held here, it would share the blame for the next death.
            self._waiting_room.send_in(run)

    async def run(self) -> None:
        await asyncio.gather(
            RetryLoop("run suspect jobs apart").repeat(self._try_one),
            RetryLoop("note waiting suspects").repeat(self._waiting_room.write_notes),
        )

    async def _try_one(self) -> None:
        if self._current is None:
            await self._waiting_room.call_next()
        if await wait_for_event(self._arrived, self._look_every):
            self._arrived.clear()
            assert self._current is not None
            try:
                await self._run_apart(self._current)
            finally:
                self._current = None

    async def _run_apart(self, run: Run) -> None:
        pump, alone = self._pump, run.redeliveries >= self._last_chance
        pump.pause_claims()
        try:
            if alone and not await self._clear_the_way(run):
                return
            await pump.until(lambda: not (pump.in_flight or pump.unsaved))
            await pump.until(lambda: not self._waiting_room.is_noting, 0.005)
            self._proceed([run])
            if alone:
                await pump.until(lambda: run not in pump.held)
        finally:
            pump.resume_claims()
        # A long job must not keep all the others waiting. Each further death buys it more time by itself.
        await within(2 * 5 ** min(run.redeliveries - self._threshold, 3), pump.until(lambda: run not in pump.held))

    async def _clear_the_way(self, run: Run) -> bool:
        """Waits, while claims are paused, for the running jobs to end. False if the suspect went back to the broker."""
        pump, key, now = self._pump, (run.queue, run.id), time.monotonic()
        first_try = self._first_tries.pop(key, now)
        if all(other is run or other.outcome is not None for other in pump.held):
            return True
        # Any of them may kill this worker, so it waits in the broker, if it can be called back from there.
        if self._jobs is not None:
            self._waiting_room.send_in(run, _CLEARING_TIME)
        # While a job that outlasted the previous wait still runs, another wait would only leave slots idle.
        if self._in_the_way.isdisjoint(pump.held):
            # The patience grows, so that a worker that always has a long job running gets clear in the end.
            is_clear = pump.until(lambda: run.interruption or not (pump.held - {run} or pump.in_flight))
            if await within(max(_FIRST_PATIENCE, now - first_try), is_clear):
                if self._jobs is None:
                    return True
                await pump.until(lambda: run not in pump.held)
                await self._jobs.run_now(run.queue, [run.id])
                return False
            self._in_the_way = WeakSet(pump.held - {run})
        self._first_tries[key] = first_try
        if self._jobs is None:
            self._waiting_room.send_in(run)
        return False
