"""Wakes the jobs that wait at a limit when their turn comes. Any worker may do so for any gate."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, Backend, Write
from bullwork.limits.state import Gate, holder_group
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import Record, State
from bullwork.model.options import TaskOptions
from bullwork.worker.background import RetryLoop
from bullwork.worker.controls import Controls

#: The gates that have a line, so that none is forgotten when the worker that was timing it dies.
WAITING = "limits-waiting-1"
_PATROL_SIZE = 200


class GateName(NamedTuple):
    task: str
    key: str

    @property
    def group(self) -> str:
        return f"limit-1:{self.task}:{self.key}"


class Usher:
    def __init__(self, backend: Backend, tasks: Mapping[str, TaskDefinition], session: Controls) -> None:
        self._tasks = tasks
        self._session = session
        self._ledger = backend.need_ledger("A limit")
        self._jobs = backend.need_jobs("A task with a rate_limit or max_concurrency")
        self._due: set[GateName] = set()
        self._has_due = asyncio.Event()
        self._looking = False
        self._timers: dict[GateName, asyncio.TimerHandle] = {}
        self._patrol_cursor: str | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._due) or self._looking

    def look_at(self, name: GateName) -> None:
        self._due.add(name)
        self._has_due.set()

    async def run(self) -> None:
        try:
            await asyncio.gather(
                RetryLoop("wake throttled jobs").repeat(self._look),
                RetryLoop("patrol limits").repeat(self._patrol, self._session.settings.recovery_interval),
            )
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _look(self) -> None:
        await self._has_due.wait()
        self._has_due.clear()
        names, self._due, self._looking = list(self._due), set(), True
        try:
            reading = await self._ledger.read([(name.group, ["gate"]) for name in names])
            for name, (stored,) in zip(names, reading.values, strict=True):
                if stored is not None:
                    await self._serve(name, stored, reading.now)
        finally:
            self._looking = False

    async def _serve(self, name: GateName, stored: bytes, now: float) -> None:
        gate, limits = msgspec.json.decode(stored, type=Gate), self._limits(name)
        room = min(gate.room(limits, now), MAX_BATCH)
        if gate.lines and not room and (wait := gate.rate_reopens_in(limits, now)) and name not in self._timers:
            self._timers[name] = asyncio.get_running_loop().call_later(wait + 0.001, self._ring, name)
        for line_name, line in gate.lines.items() if room else ():
            ids, states = await self._first_in_line(name, gate, line_name, room)
            if states and states[0] is None:
                return await self._drop_departed(name, stored, gate, line_name)
            # Nobody is woken past a job that is already on its way, which would reverse the two.
            if parked := len(list(takewhile(lambda state: state is State.SCHEDULED, states))):
                await self._jobs.run_now(line.queue, ids[:parked])
                self._session.pump.look_for_work()

    def _ring(self, name: GateName) -> None:
        del self._timers[name]
        self.look_at(name)

    async def _first_in_line(
        self, name: GateName, gate: Gate, line_name: str, count: int
    ) -> tuple[list[str], list[State | None]]:
        """Their ids, and their states: None for a job that was revoked, purged or otherwise ended, or has expired."""
        line = gate.lines[line_name]
        tickets = range(line.head, min(line.tail, line.head + count))
        stored = await self._ledger.get(name.group, *(f"t:{line_name}:{ticket}" for ticket in tickets))
        ids = [id.decode() for id in takewhile(bool, stored) if id]
        records = await self._jobs.get(line.queue, ids)
        return ids, [record.state if record and _may_still_run(record) else None for record in records]

    async def _drop_departed(self, name: GateName, stored: bytes, gate: Gate, line_name: str) -> None:
        ids, states = await self._first_in_line(name, gate, line_name, MAX_BATCH // 2)
        line = gate.lines[line_name]
        changes: dict[str, bytes | None] = {}
        departed = [id for id, _ in takewhile(lambda job: job[1] is None, zip(ids, states, strict=True))]
        # Those that have expired need no turn, only a worker to record it.
        if departed and await self._jobs.run_now(line.queue, departed):
            self._session.pump.look_for_work()
        for id in departed:
            changes |= {f"t:{line_name}:{line.head}": None, f"j:{line_name}:{id}": None}
            line.head += 1
        if line.head == line.tail:
            del gate.lines[line_name]
        await self._store(name, stored, gate, changes)

    async def _store(self, name: GateName, stored: bytes, gate: Gate, changes: dict[str, bytes | None]) -> None:
        changes["gate"] = msgspec.json.encode(gate)
        await self._ledger.write([Write(name.group, changes, {"gate": stored}, ttl=gate.ttl(self._limits(name)))])
        self.look_at(name)

    async def _patrol(self) -> None:
        """Looks at some of the gates with a line, and takes back the permits of dead workers."""
        page = await self._ledger.scan(WAITING, self._patrol_cursor, _PATROL_SIZE)
        self._patrol_cursor = page.cursor
        if not page.items:
            return
        reading = await self._ledger.read([(group, ["gate"]) for group, _ in page.items])
        gates = [msgspec.json.decode(stored or b"{}", type=Gate) for (stored,) in reading.values]
        holders = list({holder for gate in gates for holder in gate.permits})
        alive = await self._ledger.read([(holder_group(holder), ["alive"]) for holder in holders])
        dead = {holder for holder, (sign,) in zip(holders, alive.values, strict=True) if sign is None}
        for (group, entry), (stored,), gate in zip(page.items, reading.values, gates, strict=True):
            name = GateName(*msgspec.json.decode(entry)[:2])
            task = self._tasks.get(name.task)
            if stored is None or not gate.lines:
                # The entry is rewritten whenever a line forms, so this cannot drop a newer one.
                await self._ledger.write([Write(WAITING, {group: None}, {group: entry})])
            elif task is None or not task.options.is_limited:
                continue
            elif dead & gate.permits.keys():
                gate.permits = {holder: count for holder, count in gate.permits.items() if holder not in dead}
                await self._store(name, stored, gate, {})
            else:
                self.look_at(name)

    def _limits(self, name: GateName) -> TaskOptions:
        return self._tasks[name.task].options


def _may_still_run(record: Record) -> bool:
    expires_at = record.message.options.expires_at
    return not record.state.is_final and (expires_at is None or expires_at > time.time())
