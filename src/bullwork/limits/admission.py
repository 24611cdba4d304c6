"""Admits the jobs of tasks with a `rate_limit` or `max_concurrency`, against limits that the fleet shares."""

from __future__ import annotations

import asyncio
import hashlib
import os
import random
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, Backend, Write
from bullwork.limits.state import Gate, Line, vouch
from bullwork.limits.waker import WAITING, GateName, Usher
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import State
from bullwork.model.options import TaskOptions
from bullwork.model.transitions import Delay, Outcome
from bullwork.worker.background import RetryLoop, in_background
from bullwork.worker.contracts import Limiter
from bullwork.worker.controls import Controls
from bullwork.worker.policy import handed_back
from bullwork.worker.run import Run

# A job that arrives just before its turn waits here for those ahead, which another worker is admitting.
_PATIENCE = 0.1
_MAX_LOOK_AHEAD_BYTES = 8 * 1024 * 1024


@dataclass
class _Verdicts:
    """What one try at one gate would do. It counts only if its write succeeds."""

    start: list[Run] = field(default_factory=list)
    park: list[Outcome] = field(default_factory=list)
    parked: list[Run] = field(default_factory=list)
    early: list[Run] = field(default_factory=list)
    no_slot: list[Run] = field(default_factory=list)
    changes: dict[str, bytes | None] = field(default_factory=dict)


class Limits(Limiter):
    def __init__(self, backend: Backend, tasks: Mapping[str, TaskDefinition], session: Controls) -> None:
        self._tasks = tasks
        self._session = session
        self._ledger = backend.need_ledger("A limit")
        self._start = session.start
        self._usher = Usher(backend, tasks, session)
        #: The gates to visit next, with the runs that ask to pass each.
        self._visits: defaultdict[GateName, list[Run]] = defaultdict(list)
        self._has_visits = asyncio.Event()
        self._visiting = False
        self._permits: Counter[GateName] = Counter()
        self._gate_of: dict[Run, GateName] = {}
        self._permit_of: dict[Run, GateName] = {}
        self._early_since: dict[Run, float] = {}

    def admit(self, runs: list[Run]) -> None:
        for run in runs:
            self._admit(run)

    def refused(self, runs: Sequence[Run]) -> None:
        self.settled(runs)

    def _admit(self, run: Run) -> None:
        task, key = run.definition, ""
        if task.options.limit_key:
            try:
                value = task.parameters.key_of(run.call, task.options.limit_key)
            except Exception as error:  # Encoding runs users' serializers.
                self._session.pump.finish(run, self._session.policy.invalid(run, error))
                return
            key = value.decode() if len(value) <= 64 else hashlib.sha256(value).hexdigest()
        name = self._gate_of[run] = GateName(task.name, key)
        self._visits[name].append(run)
        self._has_visits.set()

    def ended(self, run: Run) -> None:
        if (name := self._permit_of.pop(run, None)) is not None:
            self._permits[name] -= 1
            if not self._permits[name]:
                del self._permits[name]
            self._visits.setdefault(name, [])
            self._has_visits.set()

    def settled(self, runs: Sequence[Run]) -> None:
        if self._gate_of:
            for run in runs:
                name = self._gate_of.pop(run, None)
                # Only now is a parked job in the broker, where it can be woken.
                if name is not None and not run.started_at:
                    self._usher.look_at(name)

    def is_busy(self) -> bool:
        return bool(self._visits) or self._visiting or self._usher.is_busy

    async def run(self) -> None:
        # A worker whose tasks have no limits sends nothing to the store for them.
        if not any(task.options.is_limited for task in self._tasks.values()):
            await self._has_visits.wait()
        interval = self._session.settings.renewal_interval
        await asyncio.gather(
            RetryLoop("check limits").repeat(self._visit_all),
            RetryLoop("check limits").repeat(self._restate_permits, interval),
            in_background(lambda: RetryLoop("renew permits").repeat(self._vouch, interval)),
            self._usher.run(),
        )

    async def _vouch(self) -> None:
        if self._permit_of:
            await self._ledger.write([vouch(self._session.holder, self._session.settings.visibility_timeout)])

    async def _restate_permits(self) -> None:
        """After an outage, others may have taken this worker for dead and dropped its permits."""
        for name in self._permits:
            self._visits.setdefault(name, [])
            self._has_visits.set()

    async def _visit_all(self) -> None:
        await self._has_visits.wait()
        self._has_visits.clear()
        visits, self._visits = self._visits, defaultdict(list)
        self._visiting = True
        try:
            self._drop_unwanted(visits)
            await self._visit(visits)
        finally:
            # What is left met a conflict, came early or hit an error. It stays ahead of newer arrivals.
            for name, runs in visits.items():
                self._visits[name][:0] = runs
                self._has_visits.set()
            self._visiting = False
        if visits:
            await asyncio.sleep(random.uniform(0.0005, 0.004))

    def _drop_unwanted(self, visits: dict[GateName, list[Run]]) -> None:
        session = self._session
        for runs in visits.values():
            if unwanted := [run for run in runs if session.is_stopping() or run.interruption]:
                runs[:] = [run for run in runs if run not in unwanted]
                for run in unwanted:
                    self._early_since.pop(run, None)
                    session.pump.finish(run, session.policy.interrupted(run))

    async def _visit(self, visits: dict[GateName, list[Run]]) -> None:
        """Removes from `visits` what it has dealt with."""
        session = self._session
        reading = await self._ledger.read(
            [(name.group, ["gate", *(f"j:{_line_of(run)}:{run.id}" for run in runs)]) for name, runs in visits.items()]
        )
        slots = session.free_slots()
        tried: list[tuple[GateName, Gate, _Verdicts, int | None]] = []
        writes: list[Write] = []
        for (name, runs), (stored, *tickets) in zip(visits.items(), reading.values, strict=True):
            limits = self._tasks[name.task].options
            gate = msgspec.json.decode(stored or b"{}", type=Gate)
            had_lines = bool(gate.lines)
            verdicts = self._judge(name, gate, limits, runs, tickets, slots, reading.now)
            slots -= len(verdicts.start)
            if gate.lines and not had_lines:
                writes.append(Write(WAITING, {name.group: msgspec.json.encode((*name, os.urandom(4).hex()))}))
            state = msgspec.json.encode(gate)
            changed = bool(verdicts.changes) or state != (stored or b"{}")
            tried.append((name, gate, verdicts, len(writes) if changed else None))
            if changed:
                verdicts.changes["gate"] = None if state == b"{}" else state
                writes.append(Write(name.group, verdicts.changes, {"gate": stored}, ttl=gate.ttl(limits)))
        if any(gate.permits for _, gate, _, _ in tried):
            writes.append(vouch(session.holder, session.settings.visibility_timeout))
        sizes = await self._ledger.write(writes) if writes else []
        done = [each for each in tried if each[3] is None or sizes[each[3]] is not None]
        for name, gate, verdicts, _ in done:
            self._carry_out(name, verdicts)
            if gate.lines:
                self._usher.look_at(name)
            visits[name] = verdicts.early
            if not verdicts.early:
                del visits[name]
        self._adjust_look_ahead([verdicts for _, _, verdicts, _ in done])

    def _judge(
        self,
        name: GateName,
        gate: Gate,
        limits: TaskOptions,
        runs: list[Run],
        stored_tickets: list[bytes | None],
        slots: int,
        now: float,
    ) -> _Verdicts:
        verdicts, holder = _Verdicts(), self._session.holder
        gate.set_permits(holder, self._permits[name])
        room = gate.room(limits, now)
        tickets = {run: int(ticket) for run, ticket in zip(runs, stored_tickets, strict=True) if ticket}
        for run in sorted(runs, key=lambda run: tickets.get(run, 2**63)) if tickets else runs:
            line_name, ticket = _line_of(run), tickets.get(run)
            line = gate.lines.get(line_name)
            ahead = 0 if line is None else (line.tail if ticket is None else ticket) - line.head
            if verdicts.no_slot or (room and not ahead and len(verdicts.start) >= slots):
                verdicts.no_slot.append(run)
            elif room and not ahead:
                room -= 1
                verdicts.start.append(run)
                if line is not None:
                    verdicts.changes |= {f"t:{line_name}:{ticket}": None, f"j:{line_name}:{run.id}": None}
                    line.head += 1
                    if line.head == line.tail:
                        del gate.lines[line_name]
            elif ticket is not None and ahead < room and self._is_patient(run):
                verdicts.early.append(run)
            else:
                if ticket is None:
                    line = gate.lines.setdefault(line_name, Line(run.queue))
                    verdicts.changes[f"t:{line_name}:{line.tail}"] = run.id.encode()
                    verdicts.changes[f"j:{line_name}:{run.id}"] = b"%d" % line.tail
                    line.tail += 1
                delay = gate.expected_wait(limits, ahead, now - run.message.enqueued_at, now)
                verdicts.park.append(Delay(run.message, State.SCHEDULED, delay=delay))
                verdicts.parked.append(run)
        gate.count_starts(limits, len(verdicts.start), now)
        if limits.max_concurrency:
            gate.set_permits(holder, self._permits[name] + len(verdicts.start))
        return verdicts

    def _is_patient(self, run: Run) -> bool:
        return time.monotonic() - self._early_since.setdefault(run, time.monotonic()) < _PATIENCE

    def _carry_out(self, name: GateName, verdicts: _Verdicts) -> None:
        pump = self._session.pump
        for run in (*verdicts.start, *verdicts.parked, *verdicts.no_slot) if self._early_since else ():
            self._early_since.pop(run, None)
        for run, outcome in zip(verdicts.parked, verdicts.park, strict=True):
            pump.finish(run, outcome)
        for run in verdicts.no_slot:
            pump.finish(run, handed_back(run.message))
        for run in verdicts.start:
            if run.definition.options.max_concurrency:
                self._permits[name] += 1
                self._permit_of[run] = name
        self._start(verdicts.start)

    def _adjust_look_ahead(self, done: list[_Verdicts]) -> None:
        """A wall of throttled jobs is skipped in growing strides, to reach the jobs behind it soon."""
        pump, parked = self._session.pump, sum(len(verdicts.park) for verdicts in done)
        if any(verdicts.no_slot for verdicts in done):
            pump.look_ahead = 0
        elif parked > sum(len(verdicts.start) for verdicts in done):
            size = sum(len(run.message.data) for verdicts in done for run in verdicts.parked)
            pump.look_ahead = min(4 * parked, MAX_BATCH, _MAX_LOOK_AHEAD_BYTES * parked // (size + 1))


def _line_of(run: Run) -> str:
    return f"{run.message.queue}@{run.message.options.priority}"
