"""Makes a queue in memory follow Django's transactions, like the queue in the database that it replaces in tests.

Jobs are stored when their `atomic()` block commits. Inside a `TestCase` nothing ever commits, so there the end of the
outermost block that the test itself opened counts as the commit.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from django.db import connections

from bullwork.brokers.contracts import MAX_BATCH, Backend, Transaction, UserConnection
from bullwork.integrations.django.database import in_djangos_thread
from bullwork.model.debounce import likeness
from bullwork.model.effects import Write
from bullwork.model.message import WAITING_STATES, Message, State
from bullwork.support.bridge import run_blocking
from bullwork.worker.django_transactions import at_commit


def follow_transactions(backend: Backend, alias: str) -> None:
    transaction = _HeldBack(backend, alias)

    async def join(connection: UserConnection) -> Transaction:
        return transaction

    backend.broker.join = join  # type: ignore[method-assign]


class _Batch:
    """Jobs and writes that wait for a commit. Only its connection refers to it, so a rollback discards it."""

    def __init__(self, backend: Backend, writes: Sequence[Write], jobs: Sequence[Message]) -> None:
        self._backend = backend
        self.writes = writes
        self.jobs = jobs

    async def store(self) -> Mapping[str, str]:
        writes, jobs, self.writes, self.jobs = self.writes, self.jobs, (), ()
        if writes:
            await self._backend.need_ledger("A workflow").write(writes)
        existing: dict[str, str] = {}
        for _, alike in groupby(jobs, attrgetter("queue")):
            existing |= await self._backend.broker.enqueue(list(alike))
        return existing


class _HeldBack(Transaction):
    def __init__(self, backend: Backend, alias: str) -> None:
        self._backend = backend
        self._alias = alias
        self._held: weakref.WeakSet[_Batch] = weakref.WeakSet()

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        if not await self._hold(batch := _Batch(self._backend, (), messages)):
            return await batch.store()
        if not any(message.options.dedupe_key for message in messages):
            return {}
        batch.jobs = ()
        unfinished = await self._unfinished(messages[0].queue)
        if (first := messages[0]).options.debounce:
            like = likeness(first.task, first.options)
            unfinished = [job for job in unfinished if not job.token and likeness(job.task, job.options) == like]
        owners = {job.options.dedupe_key: job.id for job in unfinished}
        batch.jobs = messages
        found = {job.id: owners.setdefault(key, job.id) for job in messages if (key := job.options.dedupe_key)}
        return {id: owner for id, owner in found.items() if id != owner}

    async def take_numbers(self, queue: str, count: int) -> int:
        return await self._backend.broker.take_numbers(queue, count)

    async def write(self, writes: Sequence[Write], jobs: Sequence[Message] = ()) -> bool:
        held = {(write.group, key) for batch in self._held for write in batch.writes for key in write.expect or ()}
        for group, key in [(write.group, key) for write in writes for key in write.expect or ()]:
            if (group, key) in held or await self._backend.need_ledger("A workflow").get(group, key) != [None]:
                return False
        if not await self._hold(batch := _Batch(self._backend, writes, jobs)):
            await batch.store()
        return True

    async def _hold(self, batch: _Batch) -> bool:
        self._held.add(batch)
        return await in_djangos_thread(lambda: at_commit(connections[self._alias], lambda: run_blocking(batch.store())))

    async def _unfinished(self, queue: str) -> list[Message]:
        """The queue's unfinished jobs, held back or stored. Among those with one dedupe key, its owner comes last."""
        held = [job for batch in self._held for job in batch.jobs if job.queue == queue]
        jobs = self._backend.need_jobs("Deduplication")
        pages = [await jobs.page(queue, state, None, MAX_BATCH) for state in (*WAITING_STATES, State.STARTED)]
        held.sort(key=attrgetter("enqueued_at", "id"), reverse=True)
        return held + [record.message for page in pages for record in page.items]
