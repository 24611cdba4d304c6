"""Where suspects wait for their turn.

A delayed job that falls due joins the back of its queue, behind any backlog. So a suspect's delay is only a last
resort, and it is called to the front by id. The ids are in the store, since the worker that turned a suspect away is
the likeliest to die next.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque

import msgspec

from bullwork.brokers.contracts import Backend, Write
from bullwork.model.message import State
from bullwork.model.transitions import Delay
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run

#: By queue and id: from when the job may be called, on the store's clock.
_GROUP = "suspects-1"
_GROUP_TTL = 3600.0
_LAST_RESORT = 60.0
# A note can be stored ahead of the outcome that delays its job, so it outlives calls that come this early.
_SETTLING_TIME = 10.0


class WaitingRoom:
    def __init__(self, backend: Backend, pump: Pump, queues: tuple[str, ...]) -> None:
        self._jobs, self._ledger = backend.jobs, backend.ledger
        self._clock = backend.broker.clock
        self._pump = pump
        self._queues = queues
        self._unnoted: dict[str, bytes | None] = {}
        self._has_unnoted = asyncio.Event()
        #: Notes are on their way to the store. Not so after a failure: a full store must not stop the worker.
        self.is_noting = False
        self._line: deque[tuple[str, bytes]] = deque()
        self._last_return = 0.0

    def send_in(self, run: Run, at_least: float = 0.0) -> None:
        if self._ledger is None:
            # Nobody can call them, so they come back by themselves, one after the other.
            self._last_return = max(self._last_return + 0.05, time.monotonic() + 1)
            delay = self._last_return - time.monotonic()
        else:
            delay = _LAST_RESORT
            key = msgspec.json.encode((run.queue, run.id)).decode()
            self._unnoted[key] = b"%r" % (self._clock.estimate() + at_least)
            self.is_noting = True
            self._has_unnoted.set()
        self._pump.finish(run, Delay(run.message, State.SCHEDULED, delay=delay))

    async def write_notes(self) -> None:
        await self._has_unnoted.wait()
        assert self._ledger is not None
        try:
            while notes := dict(self._unnoted):
                await self._ledger.write([Write(_GROUP, notes, ttl=_GROUP_TTL)])
                self._unnoted = {key: note for key, note in self._unnoted.items() if notes.get(key) != note}
            self._has_unnoted.clear()
        finally:
            self.is_noting = False

    async def call_next(self) -> None:
        if self._jobs is None or self._ledger is None:
            return
        # The rest of an earlier reading may all have been called by others.
        if not await self._call_from_line():
            self._line.extend(sorted((await self._ledger.items(_GROUP)).items(), key=lambda note: float(note[1])))
            await self._call_from_line()

    async def _call_from_line(self) -> bool:
        assert self._jobs is not None and self._ledger is not None
        while self._line:
            key, note = self._line.popleft()
            (queue, id), waited = msgspec.json.decode(key, type=tuple[str, str]), self._clock.estimate() - float(note)
            if queue not in self._queues or waited < 0:
                continue
            called = await self._jobs.run_now(queue, [id])
            if called or waited > _SETTLING_TIME:
                await self._ledger.write([Write(_GROUP, {key: None}, {key: note})])
            if called:
                self._pump.look_for_work()
                return True
        return False
