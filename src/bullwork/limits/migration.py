"""Carries over the limits that were stored in the ledger, in format 1.

  limits-waiting-1          has a key for each group below that has a backlog
  limit-1:<task>:<key>      `gate` is JSON with the recent starts, and `t:<queue>@<priority>:<ticket>` is the id of a
                            job that waits as `scheduled`, under a distant ETA

Nothing is written in this format any more, and each group expires once its starts have.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH, Backend, Feature, Ledger, Permits, Write
from bullwork.brokers.contracts.permits import Answer, Change
from bullwork.brokers.slicing import slices
from bullwork.errors import BullworkError
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import State
from bullwork.support.stored import readable

log = logging.getLogger("bullwork.worker")

_BACKLOGS = "limits-waiting-1"
_AT_ONCE = 50
_MOST_REMEMBERED = 10_000


class _Gate(msgspec.Struct):
    #: (time, count), oldest first.
    starts: list[tuple[float, int]] = []


_decode_gate = msgspec.json.Decoder(_Gate).decode


def _read_gate(stored: bytes | None) -> _Gate:
    return readable(_decode_gate, stored) or _Gate()


async def release_backlogs(backend: Backend, tasks: Mapping[str, TaskDefinition]) -> None:
    """Puts each backlog of a known task at the front of its queue, in order, from where its jobs join the lines.

    Every step can be repeated, by this worker or by another at the same time. What fails is left to the next start.
    """
    try:
        backlogs = list((await backend.need_ledger("A limit").items(_BACKLOGS)).items())
    except BullworkError as error:
        log.warning("Could not look for throttled jobs that an earlier release left: %s", error)
        return
    known = []
    for group, entry in backlogs:
        if names := [name for name in tasks if group.startswith(f"limit-1:{name}:")]:
            known.append((group, entry, tasks[max(names, key=len)]))
    for some in slices(known, _AT_ONCE):
        results = await asyncio.gather(*(_release(backend, *each) for each in some), return_exceptions=True)
        if failure := next(filter(None, results), None):
            log.warning("Could not carry over throttled jobs that an earlier release left: %s", failure)


async def _release(backend: Backend, group: str, entry: bytes, task: TaskDefinition) -> None:
    ledger, jobs = backend.need_ledger("A limit"), backend.need_jobs("A limit")
    stored = await ledger.items(group)
    gate = stored.pop("gate", None)
    for queue, ids in _lines(stored):
        batches = list(slices(ids, MAX_BATCH))
        # A broker without LIFO keeps all that is sent to the front in the order of sending.
        for batch in reversed(batches) if Feature.LIFO in backend.features else batches:
            records = await jobs.get(queue, batch)
            if await ledger.get(_BACKLOGS, group) == [None]:
                return  # Another worker has finished, and the jobs may be in their new lines by now.
            parked = [each.message for each in records if each and each.state is State.SCHEDULED]
            await jobs.run_now(queue, [message.id for message in parked])
    rate = task.options.rate_limit
    # If a worker of the earlier release has changed the gate meanwhile, the next start comes here again.
    only_starts = Write(
        group, {"gate": msgspec.json.encode(_read_gate(gate))}, {"gate": gate}, ttl=rate.period if rate else 1
    )
    if await ledger.write([only_starts]) != [None]:
        await ledger.write([Write(_BACKLOGS, {group: None}, {group: entry})])
        for tickets in slices(list(stored)):
            await ledger.write([Write(group, dict.fromkeys(tickets))])


def _lines(stored: Mapping[str, bytes]) -> list[tuple[str, list[str]]]:
    """The queue of each line, and its jobs in order. A job whose ticket is unreadable comes back at its ETA."""
    lines = defaultdict[str, dict[int, str]](dict)
    for key, id in stored.items():
        line, _, ticket = key.rpartition(":")
        if line.startswith("t:") and ticket.isdecimal():
            lines[line[2:]][int(ticket)] = id.decode(errors="replace")
    return [(line.rpartition("@")[0], [ids[each] for each in sorted(ids)]) for line, ids in lines.items()]


class WithEarlierStarts:
    """Changes permits with the starts of format 1 taken off each rate, until they are older than its period.

    The old starts are not migrated but read in place, once for each key, because only keys with a backlog can be
    listed. Workers of that format stop before this one starts, so it stops looking once it has run for a rate's period.
    """

    def __init__(self, permits: Permits, ledger: Ledger) -> None:
        self._permits = permits
        self._ledger = ledger
        self._began = time.monotonic()
        #: The old starts of each group and key, as a time on the monotonic clock and a count.
        self._starts: dict[tuple[str, str], list[tuple[float, int]]] = {}

    async def change(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        if len(self._starts) > _MOST_REMEMBERED:
            self._starts.clear()
        age = time.monotonic() - self._began
        names = [(each.group, each.key) for each in changes if each.rule.starts and age < each.rule.period]
        if unread := [name for name in names if name not in self._starts]:
            reading = await self._ledger.read([(f"limit-1:{group}:{key}", ["gate"]) for group, key in unread])
            offset = time.monotonic() - reading.now
            for name, (stored,) in zip(unread, reading.values, strict=True):
                self._starts[name] = [(at + offset, count) for at, count in _read_gate(stored).starts]
        if not any(self._starts[name] for name in names):
            return await self._permits.change(changes, lease)
        return [await self._change(change, lease) for change in changes]

    async def _change(self, change: Change, lease: float) -> Answer:
        rule, since = change.rule, time.monotonic() - change.rule.period
        starts = self._starts.get((change.group, change.key), []) if rule.starts else []
        starts[:] = [start for start in starts if start[0] > since]
        left = rule.starts - sum(count for _, count in starts)
        if starts and left <= 0:
            [answer] = await self._permits.change([replace(change, requests=())], lease)
            return Answer([False] * len(change.requests), 0, starts[0][0] - since, answer.waiting)
        [answer] = await self._permits.change([replace(change, rule=replace(rule, starts=left))], lease)
        if starts:
            answer.wait = min(answer.wait, starts[0][0] - since)
        return answer
