"""Finds jobs that wait in the store though the transport has no message for them, and sends them again.

That is the state of a job that ran after the snapshot to which the store has gone back, and of one whose message
was deleted with the transport's own tools. Neither side can tell that it has lost something, so they are compared:
when the transport has nothing ready, no job should be overdue. A needless message is harmless.

An audit that finds every job due later stands until the first of them is due, or another is delayed. So jobs that sleep
are not read again and again.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from bullwork.brokers.contracts import EVEN_IF_FULL, MAX_BATCH, Write
from bullwork.brokers.contracts.ledger import Pages
from bullwork.brokers.slicing import slices
from bullwork.brokers.split.entries import DELAYS, Change, Groups, entries_in
from bullwork.brokers.split.outbox import Outbox
from bullwork.model.message import WAITING_STATES, State

#: The least time between two audits of a queue, by any of its workers.
INTERVAL = 10.0
#: A job that has been due for less time than this may simply be on its way.
OVERDUE = 3.0
#: A worker that had just taken a job's message has started the job within this time.
SECOND_LOOK = 1.0
# An audit reads all of a queue's jobs, so the next waits this many times the CPU time that it took. By the clock, an
# outage of a few seconds would put off for minutes the very audit that has to mend its damage.
_REST = 100
# The same loop recovers dead workers' jobs, which must not be held up.
_LONGEST_STEP = 0.5
_STATUS_TIMEOUT = 3.0
_MOST_SUSPECTS = 10 * MAX_BATCH
_LONGEST_STANDING = 86_400.0


class Audit:
    """One worker's part in the audits of one queue."""

    def __init__(self, outbox: Outbox, queue: str) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger
        self._queue = queue
        self._groups = Groups(queue)
        self._next_at = 0.0
        self._scan: Pages | None = None
        self._expects_some = False
        self._found_empty = False
        self._due_before = 0.0
        self._spent = 0.0
        #: The counts of delayed jobs when the scan began, and the first time at which a job that it has read is due.
        self._delayed, self._first_due = b"", 0.0
        #: The overdue jobs, each with the generation that it had.
        self._suspects: dict[str, int] = {}

    async def step(self, *, has_backlog: bool) -> bool:
        """Does a bounded part of an audit, if one is due. True while it is likely to bring jobs back."""
        if time.monotonic() >= self._next_at:
            await self._send_suspects()
            if self._scan is None and not has_backlog:
                await self._begin()
            if self._scan is not None:
                await self._search(self._scan)
        return bool(self._suspects) or (self._scan is not None and self._expects_some)

    async def _begin(self) -> None:
        self._next_at = time.monotonic() + INTERVAL
        counts = await self._outbox.counts(self._queue)
        if not any(counts[state] for state in WAITING_STATES):
            return
        self._delayed = b"%d %d %d" % (counts[DELAYS], counts[State.SCHEDULED], counts[State.RETRY])
        if not counts[State.PENDING] and self._delayed in await self._ledger.get(self._groups.audited, "delayed"):
            return
        if not await self._take_turn(INTERVAL, if_free=True):
            return
        now = await self._ledger.now()
        self._due_before, self._first_due = now - OVERDUE, now + _LONGEST_STANDING
        self._scan, self._spent = self._ledger.pages(self._groups.jobs), 0.0
        self._expects_some, self._found_empty = counts[State.PENDING] > 0, False

    async def _search(self, scan: Pages) -> None:
        began, cpu_before, overdue = time.monotonic(), time.thread_time(), dict[str, int]()
        while not scan.is_over and time.monotonic() < began + _LONGEST_STEP and len(overdue) < _MOST_SUSPECTS:
            for id, entry in entries_in(await anext(scan)).items():
                if entry.has_message:
                    self._first_due = min(self._first_due, due := entry.eta or entry.enqueued_at)
                    if due < self._due_before:
                        overdue[id] = entry.generation
            if overdue and not self._found_empty:
                break
        self._spent += time.thread_time() - cpu_before
        # The transport is asked only now, because proving that it is empty can disturb the order of new messages.
        if overdue and not self._found_empty:
            self._scan = None
            self._found_empty = await self._has_nothing_ready()
            if not self._found_empty:
                return
        self._scan, self._suspects = None if scan.is_over else scan, overdue
        self._next_at = time.monotonic() + (SECOND_LOOK if self._suspects else 0)
        await self._take_turn(max(INTERVAL, _REST * self._spent), if_free=False)
        if scan.is_over and not self._expects_some and (standing := self._first_due - await self._ledger.now()) > 0:
            audited = Write(self._groups.audited, {"delayed": self._delayed}, ttl=standing)
            await self._ledger.write([EVEN_IF_FULL, audited])

    async def _has_nothing_ready(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_TIMEOUT):
                return not await self._outbox.transport.has_ready(self._queue)
        return False

    async def _send_suspects(self) -> None:
        for ids in slices(list(self._suspects)):
            await (change := Change(self._ledger, self._queue)).load(ids)
            same = [id for id, entry in change.entries.items() if entry.generation == self._suspects[id]]
            await self._outbox.send_stored(change, same, front=False)
            for id in ids:
                del self._suspects[id]

    async def _take_turn(self, seconds: float, *, if_free: bool) -> bool:
        turn = Write(self._groups.audit, {"turn": b"1"}, {"turn": None} if if_free else {}, ttl=seconds)
        return None not in await self._ledger.write([EVEN_IF_FULL, turn])
