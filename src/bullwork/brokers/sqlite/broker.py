"""The broker contract on SQLite."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from bullwork.brokers.contracts import (
    MAX_BATCH,
    Broker,
    Consumer,
    Page,
    QueueStatus,
    Subscriber,
    Transaction,
    UserConnection,
    Wake,
    Write,
)
from bullwork.brokers.contracts.endings import Endings, is_as_seen
from bullwork.brokers.sql.ranks import DEAD_LETTER, FAIR, NO_PRIORITY
from bullwork.brokers.sql.rows import Ending, read_options
from bullwork.brokers.sqlite import dedupe, lines, listing, rows
from bullwork.brokers.sqlite.consumer import SqliteConsumer
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.ledger import SqliteLedger
from bullwork.brokers.sqlite.retention import Retention
from bullwork.brokers.sqlite.settling import Settler
from bullwork.brokers.sqlite.slices import write_in_slices
from bullwork.brokers.sqlite.transaction import SqliteTransaction
from bullwork.model.effects import Effects
from bullwork.model.history import waits_for_child
from bullwork.model.message import PURGED_ERROR, WAITING_STATES, Message, Reason, Record, State

_DeadLetterAction = Callable[[Connection, int, list[tuple[int, Message]]], None]


class SqliteBroker(Broker):
    def __init__(
        self, database: Database, queues: rows.Queues, retention: Retention, ledger: SqliteLedger, settler: Settler
    ) -> None:
        self._database = database
        self._queues = queues
        self._retention = retention
        self._ledger = ledger
        self._settler = settler

    @property
    def result_ttl(self) -> float | None:
        return self._retention.result_ttl

    @result_ttl.setter
    def result_ttl(self, seconds: float | None) -> None:
        self._retention.result_ttl = seconds

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        return await self._database.write(lambda db: self._queues.enqueue(db, messages, time.time()))

    async def enqueue_with(self, writes: Sequence[Write], jobs: Sequence[Message]) -> bool:
        def work(db: Connection) -> bool:
            now = time.time()
            self._ledger.delete_expired(db, MAX_BATCH + len(writes), now)
            return self._settler.apply_effects(db, Effects(writes, jobs), now)

        return await self._database.write(work)

    async def take_numbers(self, queue: str, count: int) -> int:
        return await self._database.write(lambda db: rows.take_numbers(db, self._queues.make(db, queue), count))

    async def join(self, connection: UserConnection) -> Transaction:
        return SqliteTransaction(connection, self._database, self._queues, self._settler)

    def consumer(self, subscriber: Subscriber) -> Consumer:
        return SqliteConsumer(self._database, self._queues, self._retention, self._settler, subscriber)

    async def reset_leases(self, queues: Sequence[str], holder: str, lease: float, *, planned: bool = False) -> None:
        def work(db: Connection) -> None:
            held = "queue = ?1 AND state = 'started' AND substr(token, 1, length(?2)) = ?2"
            for name in queues:
                mine = (self._queues.find(db, name), f"{holder}:")
                if lease:
                    sql = f"UPDATE bullwork_jobs SET position = ?3, suspected_at = NULL WHERE {held}"
                    db.execute(sql, (*mine, time.time() + lease))
                else:
                    found = db.execute(f"SELECT key FROM bullwork_jobs WHERE {held} ORDER BY key", mine)
                    rows.redeliver(db, mine[0], [key for (key,) in found], counted=not planned)

        await self._database.write(work)

    async def wake(self, wakes: Sequence[Wake]) -> None:
        def work(db: Connection) -> None:
            queues = {name: self._queues.make(db, name) for name in {each.queue for each in wakes}}
            for each in wakes:
                # The clock is read for each, so that the lines become due in this order.
                lines.wake(db, queues[each.queue], each, time.time())

        await self._database.write(work)

    async def reopen_lines(self, queue: str, group: str, rule: str) -> None:
        def reopen_slice(start: str, db: Connection) -> str | None:
            key = self._queues.find(db, queue)
            if (following := lines.reopen(db, key, group, start, time.time())) is None:
                lines.record_rule(db, key, group, rule)
            return following

        start: str | None = ""
        while start is not None:
            start = await self._database.write(partial(reopen_slice, start))

    async def queues(self, *, discover: bool = False) -> list[str]:
        sql = "SELECT name FROM bullwork_queues WHERE namespace = ?"
        return await self._database.read(lambda db: [name for (name,) in db.execute(sql, (self._queues.namespace,))])

    async def status(self, queue: str) -> QueueStatus:
        def work(db: Connection) -> QueueStatus:
            key = self._queues.find(db, queue)

            def one(sql: str, *more: object) -> Any:
                found = db.execute(sql, (key, *more)).fetchall()
                return found[0][0] if found else None

            count = "SELECT count(*) FROM bullwork_jobs WHERE queue = ? AND state = ?"
            succeeded = one("SELECT succeeded FROM bullwork_queues WHERE key = ?") or 0
            counts = {state: succeeded if state is State.SUCCESS else one(count, state.value) for state in State}
            since = "SELECT coalesce(eta, enqueued_at) FROM bullwork_jobs WHERE queue = ? AND state = 'pending'"
            # The oldest is the next to run, the first without a priority, the earliest that was added to the
            # front, or the first with a fair key.
            candidates = (
                one(f"{since} ORDER BY rank, position LIMIT 1"),
                one(f"{since} AND rank = ? AND position > 0 ORDER BY position LIMIT 1", NO_PRIORITY),
                one(f"{since} AND rank = ? AND position < 0 ORDER BY position DESC LIMIT 1", NO_PRIORITY),
                one(f"{since} AND rank = ? ORDER BY position LIMIT 1", FAIR + NO_PRIORITY),
            )
            return QueueStatus(
                queue,
                counts,
                dead_letters=one(f"{count} AND rank = ?", State.FAILURE.value, DEAD_LETTER),
                paused=bool(one("SELECT paused FROM bullwork_queues WHERE key = ?")),
                waiting_since=min(filter(None, candidates), default=None),
            )

        return await self._database.read(work)

    async def set_paused(self, queue: str, paused: bool) -> None:
        sql = "UPDATE bullwork_queues SET paused = ? WHERE key = ?"
        await self._database.write(lambda db: db.execute(sql, (paused, self._queues.make(db, queue))).rowcount)

    async def purge(self, queue: str, enqueued_by: float | None = None) -> int:
        def purge_slice(state: State, limit: int, db: Connection) -> int:
            key, now = self._queues.find(db, queue), time.time()
            sql = (
                f"SELECT key, id, options, wait, {rows.SIZE} FROM bullwork_jobs "
                "WHERE queue = ?1 AND state = ?2 AND (?3 IS NULL OR enqueued_at <= ?3) LIMIT ?4"
            )
            found, _ = rows.take_batch(db.execute(sql, (key, state.value, enqueued_by, limit)))
            for job, id, options, wait, _ in found:
                message = Message(id, "", queue, b"", 0, read_options(options))
                if waits_for_child(wait):
                    message.options = replace(message.options, follow_up=wait)
                if message.options.follow_up is None:
                    self._delete(db, key, [(job, message)])
                else:
                    ending = Ending(PURGED_ERROR, Reason.PURGED)
                    rows.finish(db, key, job, message, State.REVOKED, ending, now, self._retention.rank)
            rows.unblock(db, key, (read_options(options).order_key for _, _, options, *_ in found))
            return len(found)

        # Counting first lets a purge end even while producers keep adding.
        counts, total, left = (await self.status(queue)).counts, 0, 0
        for state in reversed(WAITING_STATES):
            # The count carries over, because a blocked job becomes pending when the job before it is deleted.
            left += counts[state]
            while left > 0 and (
                removed := await self._database.write(partial(purge_slice, state, min(left, MAX_BATCH)))
            ):
                left, total = left - removed, total + removed
        return total

    async def dead_letters(self, queue: str, cursor: str | None, limit: int) -> Page[Record]:
        def work(db: Connection) -> Page[Record]:
            home = (self._queues.find(db, queue), queue)
            return listing.page(db, home, State.FAILURE, cursor, limit, only_rank=DEAD_LETTER)

        return await self._database.read(work)

    async def replay(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters(queue, ids, seen, self._replay)

    async def delete(self, queue: str, ids: Sequence[str], seen: Endings | None = None) -> int:
        return await self._on_dead_letters(queue, ids, seen, self._delete)

    async def close(self) -> None:
        self._database.close()

    async def _on_dead_letters(
        self, queue: str, ids: Sequence[str], seen: Endings | None, action: _DeadLetterAction
    ) -> int:
        def work(db: Connection, key: int, batch: Sequence[str]) -> int:
            sql = (
                "SELECT key, options, position FROM bullwork_jobs WHERE (queue, id, state, rank) = (?, ?, 'failure', ?)"
            )
            dead = [
                (job, Message(id, "", queue, b"", 0, read_options(options)))
                for id in dict.fromkeys(batch)
                for job, options, finished_at in db.execute(sql, (key, id, DEAD_LETTER)).fetchall()
                if is_as_seen(seen, id, finished_at)
            ]
            action(db, key, dead)
            return len(dead)

        return sum(await write_in_slices(self._database, self._queues, queue, ids, work))

    @staticmethod
    def _replay(db: Connection, queue: int, jobs: list[tuple[int, Message]]) -> None:
        now = time.time()
        for key, message in jobs:
            db.execute(
                "UPDATE bullwork_jobs SET token = '', eta = ?, retries = 0, redeliveries = 0, requeues = 0, "
                "started_at = NULL, wait = substr(wait, 1, 0), history = NULL, ending = NULL, progress = NULL "
                "WHERE key = ?",
                (now, key),
            )
            db.execute("DELETE FROM bullwork_follow_ups WHERE job = ?", (key,))
            if message.options.dedupe_key is not None:
                dedupe.take_key(db, queue, message, now)
        rows.make_pending(db, queue, [key for key, message in jobs if message.options.order_key is None], front=False)
        if ordered := {
            key: message.options.order_key for key, message in jobs if message.options.order_key is not None
        }:
            rows.block(db, queue, list(ordered))
            rows.unblock(db, queue, ordered.values())

    @staticmethod
    def _delete(db: Connection, queue: int, jobs: list[tuple[int, Message]]) -> None:
        for key, message in jobs:
            db.execute("DELETE FROM bullwork_jobs WHERE key = ?", (key,))
            dedupe.release_key(db, queue, message, 0, 0)
