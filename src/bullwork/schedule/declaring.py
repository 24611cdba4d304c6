"""One worker's declared schedules. It keeps them alive in the store, and knows when to check each one next."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Ledger, Write
from bullwork.schedule import calls, state
from bullwork.schedule.definition import Schedule
from bullwork.schedule.state import Declarers, Entry

# All in milliseconds.
#: How long a definition holds after the last worker that declares it has gone.
DECLARED_FOR = 15_000
RENEW_EVERY = DECLARED_FOR // 3
# Workers of release 0.1 know only `declared_until`, and forget a schedule 30 days after it.
_MARK_EVERY = 86_400_000

_DEFINITIONS_REMEMBERED = 5


class Declaring:
    def __init__(self, ledger: Ledger, schedules: Mapping[str, Schedule]) -> None:
        self._ledger = ledger
        self._schedules = schedules
        self._digest = ""
        self._declarers: Declarers = {}
        self._running: set[str] = set()
        self._renew_at = 0
        #: The schedules for which this worker's definition has had its one chance to take over.
        self.offered: set[str] = set()
        self.calls: dict[str, calls.Call] = {}
        #: When this worker first checked each schedule, and when it must check it next.
        self.since: dict[str, int] = {}
        self.look_at: dict[str, int] = {}

    async def due(self, now: int) -> list[str]:
        """Returns the names of the schedules to check now, and renews this worker's declaration when it is time."""
        if len(self._schedules) != len(self.look_at):
            own = dict(self._schedules)
            self.calls = {name: self.calls.get(name) or calls.call_of(each.call) for name, each in own.items()}
            definitions = msgspec.json.encode({name: each.definition for name, each in own.items()}, order="sorted")
            self._digest, self._renew_at = hashlib.sha256(definitions).hexdigest()[:16], 0
            self.since = {name: self.since.get(name, now) for name in own}
            self.look_at = dict.fromkeys(own, 0)
        # The store's clock may have been set back.
        if self.look_at and not 0 < self._renew_at - now <= RENEW_EVERY:
            await self._renew(now)
        return [name for name, at in self.look_at.items() if at <= now]

    async def _renew(self, now: int) -> None:
        await self.read_declarers()
        await self._ledger.write([Write(state.DECLARERS, {self._digest: b"%d" % (now + DECLARED_FOR)})])
        running = {digest for digest, until in self._declarers.items() if until > now}
        if running != self._running:
            # Workers with other code have started or stopped, or this worker lost its connection. Any schedule may now
            # have another definition.
            self.look_at = dict.fromkeys(self.look_at, 0)
        self._running, self._renew_at = running | {self._digest}, now + RENEW_EVERY

    async def read_declarers(self) -> None:
        self._declarers = await state.declarers(self._ledger)

    def is_contested(self, name: str, entry: Entry | None) -> bool:
        return entry is not None and entry.definition != self._schedules[name].definition

    def adopted(self, name: str, entry: Entry | None, now: int) -> Entry | None:
        """Returns the entry with this worker's definition in it, or None if another worker's definition holds.

        A starting worker takes over if the schedule has never had its definition. Any other worker must wait until no
        worker declares the current one. So old code never takes a schedule back during a deploy, but a rollback does.
        """
        definition = self._schedules[name].definition
        if entry is None:
            entry = Entry(definition, through=now, declared_until=0)
        elif entry.definition == definition:
            self.offered.add(name)
        elif entry.held_until(self._declarers) > now and (name in self.offered or definition in entry.replaced):
            self.offered.add(name)
            return None
        else:
            replaced = (entry.definition, *(each for each in entry.replaced if each != definition))
            entry = entry.with_definition(definition, now)
            entry = replace(entry, declared_by=(), replaced=replaced[:_DEFINITIONS_REMEMBERED])
        if self._digest not in entry.declared_by or entry.declared_until + _MARK_EVERY < now:
            others = (each for each in entry.declared_by if each in self._running and each != self._digest)
            call = calls.encode(self.calls[name])
            entry = replace(
                entry,
                declared_by=(self._digest, *others),
                declared_until=now + DECLARED_FOR,
                call=call if len(call) <= calls.MAX_BYTES else None,
            )
        return entry
