"""Keeps a job that crashes its worker from taking other jobs down with it.

A job that was running at several worker deaths is a *suspect*. Only one of the suspects may be the cause, but if they
kept running together, they would all use up their redeliveries. So a worker runs one suspect at a time. A suspect with
no redelivery left is at its *last chance*, and runs with no other job beside it.

The other suspects wait in a line in the store. A death does not count against them there, and they do not go to the
back of the queue. The worker wakes that line when it is ready for the next suspect. If the worker dies first, which is
likely, the line's deadline lets the next one out.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias
from weakref import WeakSet

from bullwork.brokers.contracts import Backend, Feature, Wake
from bullwork.model.message import Line, State
from bullwork.model.transitions import Delay, Hold
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop, within
from bullwork.worker.contracts import Service
from bullwork.worker.policy import handed_back
from bullwork.worker.pump import Pump
from bullwork.worker.run import SUSPECTS_LINE, Run
from bullwork.worker.settings import Settings

Proceed: TypeAlias = Callable[[list[Run]], None]
QueueLine: TypeAlias = tuple[str, Line]

# Two deaths in a row happen to whole batches of healthy jobs, which should not then have to run one at a time.
_SUSPECT_FROM = 3
# After this long, the next suspect is offered to whichever worker claims first.
_TURN_TIME = 2.0
# A line of its own, so that a job which waits for an empty worker does not hold up the other suspects.
_LAST_CHANCE_LINE = Line(SUSPECTS_LINE.group, "last chance")
# How long a job at its last chance is reserved for the worker that is waiting to be empty for it.
_CLEARING_TIME = 10.0
# How long that worker at first leaves its free slots idle, waiting for its running jobs to end.
_FIRST_WAIT = 5.0


class CrashIsolation(Service):
    def __init__(self, settings: Settings, pump: Pump, backend: Backend) -> None:
        self._last_chance = settings.max_redeliveries
        #: The number of redeliveries that makes a job a suspect.
        self._threshold: float = max(min(_SUSPECT_FROM, settings.max_redeliveries - 1), 1)
        if settings.concurrency == 1:
            self._threshold = math.inf
        self._pump = pump
        self._broker = backend.broker
        self._has_lines = Feature.STORE in backend.features
        self._current: Run | None = None
        self._arrivals = asyncio.Queue[tuple[Run, Proceed]]()
        #: The lines that are known to hold jobs, and that this worker will wake.
        self._waiting: set[QueueLine] = set()
        #: The lines that let out a job which this worker did not treat as a suspect. Each is woken again.
        self._unused_turns = Batcher[QueueLine](self._wake)
        self._waking = RetryLoop("wake suspect jobs")
        #: The runs that outlasted the latest wait for an empty worker.
        self._in_the_way = WeakSet[Run]()
        #: When each suspect first tried to run alone, on the monotonic clock. The key is its queue and id.
        self._first_tries: dict[tuple[str, str], float] = {}
        #: Without lines, when the latest delayed suspect comes back, on the monotonic clock.
        self._last_return = 0.0

    def divert_suspects(self, runs: list[Run], claimed: list[Run], proceed: Proceed) -> list[Run]:
        """Returns the runs that may go on now. A suspect goes on later, through `proceed`."""
        threshold = self._threshold
        if suspects := [run for run in runs if run.message.redeliveries >= threshold]:
            runs = [run for run in runs if run.message.redeliveries < threshold]
            # One at its last chance goes first, since the worker may just have been emptied for it.
            for run in sorted(suspects, key=self._is_last_chance, reverse=True):
                if self._current is None:
                    self._current = run
                    self._arrivals.put_nowait((run, proceed))
                else:
                    self._hold(run, _line_of(run) or SUSPECTS_LINE, _TURN_TIME)
        if self._pump.rules:
            self._unused_turns.add(*[line for run in claimed if run not in suspects for line in _line_behind(run)])
        if self._current is None or not any(map(self._is_last_chance, (self._current, *claimed))):
            return runs
        # One of these could kill the worker, and that would count against the job that is at its last chance.
        for run in runs:
            self._pump.finish(run, handed_back(run.message))
        return []

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(RetryLoop("pass on suspects' turns").repeat(self._unused_turns.handle_next))
            while True:
                await self._take_turn(*await self._arrivals.get())

    def _is_last_chance(self, run: Run) -> bool:
        return run.redeliveries >= self._last_chance

    async def _take_turn(self, run: Run, proceed: Proceed) -> None:
        pump, alone = self._pump, self._is_last_chance(run)
        pump.pause_claims()
        try:
            if not alone or await self._wait_until_alone(run):
                # Letting this job out has put its line's deadline a whole lease away. A wake for no jobs brings the
                # deadline forward, so that the line moves on soon if this job kills the worker.
                self._waiting.update(behind := _line_behind(run))
                await self._wake(behind, count=0)
                await pump.until(lambda: not (pump.in_flight or pump.unsaved))
                proceed([run])
            if alone:
                await pump.until(lambda: run not in pump.held)
        finally:
            pump.resume_claims()
        if run in pump.held:
            # A long job must not keep all the other suspects waiting. With each further death, it is the only suspect
            # for longer.
            allowed = _TURN_TIME * 5 ** min(run.redeliveries - self._threshold, 3)
            await within(allowed, pump.until(lambda: run not in pump.held))
        self._current = None
        lines, self._waiting = self._waiting, set()
        await self._wake(lines)

    async def _wait_until_alone(self, run: Run) -> bool:
        """Waits, while claims are paused, for the running jobs to end. False if the suspect went back to the broker."""
        pump, key, now = self._pump, (run.queue, run.id), time.monotonic()
        first_try = self._first_tries.pop(key, now)
        if all(other is run or other.outcome is not None for other in pump.held):
            return True
        # Any running job may kill this worker. So the suspect waits in a line, if the store has lines to wake.
        if self._has_lines:
            self._waiting.update(_line_behind(run))
            self._hold(run, _LAST_CHANCE_LINE, _CLEARING_TIME)
        # While a job that outlasted the previous wait still runs, another wait would only leave slots idle.
        if self._in_the_way.isdisjoint(pump.held):
            # The wait grows, so that a worker that always has a long job running is empty in the end.
            is_clear = pump.until(lambda: run.interruption or not (pump.held - {run} or pump.in_flight))
            if await within(max(_FIRST_WAIT, now - first_try), is_clear):
                if not self._has_lines:
                    return True
                await pump.until(lambda: run not in pump.held)
                # Wake it before claims resume, or they would fill the worker with other jobs again.
                await self._wake([(run.queue, _LAST_CHANCE_LINE)])
                self._waiting.discard((run.queue, _LAST_CHANCE_LINE))
                return False
            self._in_the_way = WeakSet(pump.held - {run})
        self._first_tries[key] = first_try
        self._waiting.discard((run.queue, _LAST_CHANCE_LINE))
        if not self._has_lines:
            self._hold(run, _LAST_CHANCE_LINE, _CLEARING_TIME)
        return False

    def _hold(self, run: Run, line: Line, delay: float) -> None:
        if self._has_lines:
            self._waiting.add((run.queue, line))
            self._pump.finish(run, Hold(run.message, line, delay))
        else:
            # Without lines nothing can wake the suspects, so each is delayed a little longer than the one before.
            self._last_return = max(self._last_return + 0.05, time.monotonic() + 1)
            self._pump.finish(run, Delay(run.message, State.SCHEDULED, self._last_return - time.monotonic()))

    async def _wake(self, lines: Iterable[QueueLine], count: int = 1) -> None:
        """Never raises: a line that is not woken moves on at its deadline."""
        if wakes := [Wake(queue, line, count, _TURN_TIME) for queue, line in lines]:
            try:
                await self._broker.wake(wakes)
            except Exception as error:
                self._waking.failed(error)
            else:
                self._waking.worked()
                self._pump.look_for_work()


def _line_of(run: Run) -> Line | None:
    """The line of suspects that the job was let out of, if any."""
    turn = run.message.turn
    return turn.line if turn is not None and run.limit_turn is None else None


def _line_behind(run: Run) -> list[QueueLine]:
    """The line of suspects that the job was let out of, if other jobs still wait in it."""
    turn, line = run.message.turn, _line_of(run)
    return [(run.queue, line)] if turn and line and not turn.is_last else []
