"""Makes a queue in memory follow Django's transactions, as the queue in the database that it stands in for does.

Jobs are stored when their `atomic()` block commits. Inside a `TestCase` nothing ever does, so there the end of the
test's outermost own block counts as the commit.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from django.db import connections

from bullwork.brokers.contracts import MAX_BATCH, Backend, Transaction, UserConnection
from bullwork.integrations.django.database import in_djangos_thread
from bullwork.model.debounce import likeness
from bullwork.model.effects import Write
from bullwork.model.message import WAITING_STATES, Message, State
from bullwork.support.bridge import run_blocking
from bullwork.worker.django_sharing import blocks_of_test


def follow_transactions(backend: Backend, alias: str) -> None:
    transaction = _HeldBack(backend, alias)

    async def join(connection: UserConnection) -> Transaction:
        return transaction

    backend.broker.join = join  # type: ignore[method-assign]


class _Batch:
    """Only its connection keeps it, so a rollback is the end of it."""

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
        """Of those with one dedupe key, the one that owns it is the last."""
        held = [job for batch in self._held for job in batch.jobs if job.queue == queue]
        jobs = self._backend.need_jobs("Deduplication")
        pages = [await jobs.page(queue, state, None, MAX_BATCH) for state in (*WAITING_STATES, State.STARTED)]
        held.sort(key=attrgetter("enqueued_at", "id"), reverse=True)
        return held + [record.message for page in pages for record in page.items]


def at_commit(connection: Any, action: Callable[[], object]) -> bool:
    """False if there is no block to wait for."""
    if not (of_test := blocks_of_test(connection)):
        if connection.in_atomic_block:
            connection.on_commit(action)
        return bool(connection.in_atomic_block)
    # The outermost block is the transaction, and each other has an entry here, which is None without a savepoint.
    if not (savepoints := list(filter(None, connection.savepoint_ids[of_test - 1 :]))):
        return False
    watch = next((each for each in connection.execute_wrappers if isinstance(each, _SavepointWatch)), None)
    if watch is None:
        # At the front, because a block of `execute_wrapper()` takes the last one with it as it ends.
        connection.execute_wrappers.insert(0, watch := _SavepointWatch())
    commit = connection.ops.savepoint_commit_sql(savepoints[0])
    watch.waiting.append((commit, set(map(connection.ops.savepoint_rollback_sql, savepoints)), action))
    return True


class _SavepointWatch:
    """Not `on_commit`, whose callbacks a test may count, or may never run."""

    def __init__(self) -> None:
        #: The statement that commits each action, and those that roll it back.
        self.waiting: list[tuple[str, set[str], Callable[[], object]]] = []

    def __call__(self, execute: Callable[..., object], sql: object, *rest: object) -> object:
        result = execute(sql, *rest)
        if isinstance(sql, str) and "SAVEPOINT" in sql:
            due = [action for commit, _, action in self.waiting if sql == commit]
            self.waiting = [each for each in self.waiting if sql != each[0] and sql not in each[1]]
            for action in due:
                action()
        return result
