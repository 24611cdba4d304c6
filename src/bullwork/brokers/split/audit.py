"""Finds jobs that are waiting in the store although no message for them is on its way, and sends them again.

That happens to a job that ran after the snapshot to which the store has gone back, to one whose message was deleted
with the transport's own tools, and to one whose message is stuck in a delay queue. Neither side can tell that it has
lost something, so an audit compares them: when the transport has nothing ready, no job should be overdue. A needless
message is harmless.

If an audit finds that every job is due later, its result stays valid until the first of them is due or another job is
delayed. That saves reading the same sleeping jobs again and again.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from bullwork.brokers.contracts import EVEN_IF_FULL, MAX_BATCH, Write
from bullwork.brokers.contracts.ledger import Pages
from bullwork.brokers.slicing import slices
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import DELAYED_STATES, DELAYS, Groups, entries_in
from bullwork.brokers.split.outbox import Outbox
from bullwork.model.message import WAITING_STATES, State

#: The least time between two audits of a queue, by any of its workers.
INTERVAL = 10.0
#: A job that has been due for less time than this may simply be on its way.
OVERDUE = 3.0
#: A worker that had just taken a job's message has started the job within this time.
SECOND_LOOK = 1.0
# An audit reads all of a queue's jobs, so the next one waits this many times the CPU time that it took. If the elapsed
# time counted instead, an outage of a few seconds would put off for minutes the audit that must repair its damage.
_PAUSE_FACTOR = 100
# The same loop recovers dead workers' jobs, which must not be held up.
_LONGEST_STEP = 0.5
_STATUS_TIMEOUT = 3.0
_MOST_OVERDUE = 10 * MAX_BATCH
_LONGEST_VALIDITY = 86_400.0


class Audit:
    """One worker's part in the audits of one queue."""

    def __init__(self, outbox: Outbox, queue: str) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger
        self._queue = queue
        self._groups = Groups(queue)
        self._next_at = 0.0
        self._scan: Pages | None = None
        self._had_pending_jobs = False
        self._is_transport_empty = False
        self._overdue_before = 0.0
        self._cpu_time = 0.0
        #: The counts of delayed jobs when the scan began. They change whenever a job is delayed.
        self._delayed_counts = b""
        #: How many of those jobs the scan has yet to meet, and the earliest time at which one that it has met is due.
        self._unseen, self._first_due = 0, 0.0
        #: The overdue jobs, each with the generation that it had.
        self._overdue: dict[str, int] = {}

    async def step(self, *, has_backlog: bool) -> bool:
        """Does a bounded part of an audit, if one is due. Returns True while it is likely to bring jobs back."""
        if time.monotonic() >= self._next_at:
            await self._send_overdue()
            if self._scan is None and not has_backlog:
                await self._begin()
            if self._scan is not None:
                await self._search(self._scan)
        return bool(self._overdue) or (self._scan is not None and self._had_pending_jobs)

    async def _begin(self) -> None:
        self._next_at = time.monotonic() + INTERVAL
        counts = await self._outbox.counts(self._queue)
        if not any(counts[state] for state in WAITING_STATES):
            return
        self._had_pending_jobs = counts[State.PENDING] > 0
        self._delayed_counts = b"%d %d %d" % (counts[DELAYS], counts[State.SCHEDULED], counts[State.RETRY])
        if not self._had_pending_jobs and [self._delayed_counts] == await self._ledger.get(
            self._groups.audited, "delayed"
        ):
            return
        if not await self._lock(INTERVAL, if_free=True):
            return
        now = await self._ledger.now()
        self._overdue_before, self._first_due = now - OVERDUE, now + _LONGEST_VALIDITY
        self._scan, self._cpu_time, self._is_transport_empty = self._ledger.pages(self._groups.jobs), 0.0, False
        self._unseen = sum(counts[state] for state in DELAYED_STATES)

    async def _search(self, scan: Pages) -> None:
        overdue = await self._read_some(scan)
        # The transport is asked only now, because proving that it is empty can disturb the order of new messages.
        if overdue and not self._is_transport_empty:
            self._scan = None
            self._is_transport_empty = await self._has_nothing_ready()
            if not self._is_transport_empty:
                return
        self._scan, self._overdue = None if scan.is_over else scan, overdue
        self._next_at = time.monotonic() + (SECOND_LOOK if overdue else 0)
        await self._lock(max(INTERVAL, _PAUSE_FACTOR * self._cpu_time), if_free=False)
        # A scan can miss jobs if Redis restarts in the middle of it. Its result must then not be relied on.
        is_whole = scan.is_over and not self._unseen
        if is_whole and not self._had_pending_jobs and (valid_for := self._first_due - await self._ledger.now()) > 0:
            audited = Write(self._groups.audited, {"delayed": self._delayed_counts}, ttl=valid_for)
            await self._ledger.write([EVEN_IF_FULL, audited])

    async def _read_some(self, scan: Pages) -> dict[str, int]:
        """Returns the overdue jobs. It stops at the first page with any, unless the transport is known to be empty."""
        began, cpu_before, overdue = time.monotonic(), time.thread_time(), dict[str, int]()
        while not scan.is_over and time.monotonic() < began + _LONGEST_STEP and len(overdue) < _MOST_OVERDUE:
            for id, entry in entries_in(await anext(scan)).items():
                self._unseen -= entry.state in DELAYED_STATES
                if entry.has_message:
                    self._first_due = min(self._first_due, due := entry.eta or entry.enqueued_at)
                    if due < self._overdue_before:
                        overdue[id] = entry.generation
            if overdue and not self._is_transport_empty:
                break
        self._cpu_time += time.thread_time() - cpu_before
        return overdue

    async def _has_nothing_ready(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_TIMEOUT):
                return not await self._outbox.transport.has_ready(self._queue)
        return False

    async def _send_overdue(self) -> None:
        for ids in slices(list(self._overdue)):
            await (change := Change(self._ledger, self._queue)).load(ids)
            same = [id for id, entry in change.entries.items() if entry.generation == self._overdue[id]]
            await self._outbox.send_stored(change, same, front=False)
            for id in ids:
                del self._overdue[id]

    async def _lock(self, seconds: float, *, if_free: bool) -> bool:
        """Keeps any worker from beginning another audit of the queue for this long."""
        lock = Write(self._groups.audit, {"turn": b"1"}, {"turn": None} if if_free else {}, ttl=seconds)
        return None not in await self._ledger.write([EVEN_IF_FULL, lock])
