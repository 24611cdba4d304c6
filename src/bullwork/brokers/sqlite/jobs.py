"""Jobs by id, on SQLite."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from sqlite3 import Connection

from bullwork.brokers.contracts import MAX_BATCH, MAX_LOG_LINES, Append, Brief, Jobs, Page, Report, Result, Watch
from bullwork.brokers.sql.ranks import BLOCKED
from bullwork.brokers.sql.rows import Ending
from bullwork.brokers.sqlite import histories, lines, listing, permits, rows
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.retention import Retention, expired_jobs
from bullwork.brokers.sqlite.slices import write_in_slices
from bullwork.brokers.sqlite.watcher import Watcher
from bullwork.model.message import REVOKED_ERROR, WAITING_STATES, Reason, Record, State
from bullwork.support.bridge import PerLoop

_BY_ID = (
    f"SELECT {rows.RECORD} FROM bullwork_jobs "
    "WHERE queue = (SELECT key FROM bullwork_queues WHERE namespace = ? AND name = ?) AND id = ?"
)
_RESULTS = (
    "SELECT job.id, CAST(task AS TEXT), iif(state = 'success', coalesce(CAST(job.value AS BLOB), "
    "CAST('null' AS BLOB)), NULL) FROM json_each(?) AS wanted CROSS JOIN bullwork_jobs AS job "
    "WHERE queue = ? AND job.id = wanted.value AND +state NOT IN ('failure', 'revoked')"
)


class SqliteJobs(Jobs):
    def __init__(self, database: Database, queues: rows.Queues, retention: Retention) -> None:
        self._database = database
        self._queues = queues
        self._retention = retention
        self._watchers = PerLoop(partial(Watcher, database, queues), Watcher.close)

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        def work(db: Connection) -> list[Record | None]:
            found = (db.execute(_BY_ID, (self._queues.namespace, queue, id)).fetchall() for id in ids)
            return [rows.read_record(db, queue, row[0]) if row else None for row in found]

        return await self._database.read(work)

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        def work(db: Connection) -> dict[str, Result]:
            found = db.execute(_RESULTS, (rows.as_json(ids), self._queues.find(db, queue)))
            return {id: Result(task, value) for id, task, value in found}

        return await self._database.read(work)

    async def results_at_once(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        return await self.results(queue, ids) if self._database.can_read_at_once else {}

    @contextmanager
    def watch(self, queue: str, id: str) -> Iterator[Watch]:
        watcher, watch = self._watchers.get(), Watch()
        watcher.add(watch, queue, id)
        try:
            yield watch
        finally:
            watcher.remove(watch)

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        return await self._database.read(
            lambda db: listing.page(db, (self._queues.find(db, queue), queue), state, cursor, limit, tasks=tasks)
        )

    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        assert state is not None
        return await self._database.read(
            lambda db: listing.briefs(db, self._queues.find(db, queue), state, cursor, limit)
        )

    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        def work(db: Connection, key: int, batch: Sequence[str]) -> list[State | None]:
            return [self._revoke(db, key, queue, id, only_in) for id in batch]

        return list(chain.from_iterable(await write_in_slices(self._database, self._queues, queue, ids, work)))

    def _revoke(self, db: Connection, key: int, queue: str, id: str, only_in: State | None) -> State | None:
        row = db.execute(_BY_ID, (self._queues.namespace, queue, id)).fetchone()
        if row is None:
            return None
        record, job = rows.read_record(db, queue, row), row[-1]
        if only_in not in (None, record.state):
            return record.state
        if record.state is State.STARTED:
            db.execute("UPDATE bullwork_jobs SET revoked = 1 WHERE key = ?", (job,))
        elif record.state in WAITING_STATES:
            ending = Ending(REVOKED_ERROR, Reason.REVOKED)
            rows.finish(db, key, job, record.message, State.REVOKED, ending, time.time(), self._retention.rank)
            rows.unblock(db, key, [record.message.options.order_key])
        return record.state

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        def work(db: Connection, key: int, last_first: Sequence[str]) -> int:
            now = time.time()
            sql = (
                f"UPDATE bullwork_jobs SET eta = ?, {lines.GIVE_TURN} "
                f"WHERE queue = ? AND id = ? AND +state IN ('scheduled', 'retry') AND +rank < {BLOCKED} RETURNING key"
            )
            jobs = [job for id in reversed(last_first) for (job,) in db.execute(sql, (now, key, id)).fetchall()]
            rows.make_pending(db, key, jobs, front=True)
            return len(jobs)

        # Each slice goes to the very front, so the ids are taken from last to first.
        return sum(await write_in_slices(self._database, self._queues, queue, [*dict.fromkeys(ids)][::-1], work))

    async def report(self, reports: Sequence[Report]) -> None:
        def work(db: Connection) -> None:
            for report in reports:
                message = report.message
                owned = db.execute(
                    "UPDATE bullwork_jobs SET progress = coalesce(?, progress) "
                    "WHERE queue = ? AND id = ? AND token = ? AND +state = 'started' RETURNING key",
                    (report.progress, self._queues.find(db, message.queue), message.id, message.token),
                ).fetchall()
                if owned and report.lines:
                    [(job,)] = owned
                    logged = [(job, line) for line in report.lines]
                    db.executemany("INSERT INTO bullwork_logs (job, line) VALUES (?, ?)", logged)
                    db.execute(
                        "DELETE FROM bullwork_logs WHERE job = ?1 AND key <= "
                        "(SELECT key FROM bullwork_logs WHERE job = ?1 ORDER BY key DESC LIMIT 1 OFFSET ?2)",
                        (job, MAX_LOG_LINES),
                    )

        await self._database.write(work)

    async def longest_running(self, queue: str, limit: int) -> list[str]:
        sql = "SELECT id FROM bullwork_jobs WHERE queue = ? AND state = 'started' ORDER BY started_at, key LIMIT ?"
        return await self._database.read(
            lambda db: [id for (id,) in db.execute(sql, (self._queues.find(db, queue), limit))]
        )

    async def is_held(self, queue: str, id: str) -> bool:
        sql = "SELECT 1 FROM bullwork_jobs WHERE queue = ? AND id = ? AND +state = ? AND +rank BETWEEN 1 AND ?"
        return await self._database.read(
            lambda db: bool(db.execute(sql, (self._queues.find(db, queue), id, "scheduled", BLOCKED - 1)).fetchall())
        )

    async def logs(self, queue: str, id: str) -> list[str]:
        sql = (
            "SELECT line FROM bullwork_logs "
            "WHERE job = (SELECT key FROM bullwork_jobs WHERE queue = ? AND id = ?) ORDER BY key"
        )
        return await self._database.read(
            lambda db: [line for (line,) in db.execute(sql, (self._queues.find(db, queue), id))]
        )

    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        return await self._database.write(
            lambda db: histories.append(db, self._queues.find(db, queue), appends, time.time())
        )

    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        return await self._database.read(lambda db: histories.read(db, self._queues.find(db, queue), wanted))

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        def work(db: Connection) -> list[Record]:
            found = db.execute(
                f"SELECT {rows.RECORD} FROM bullwork_jobs WHERE key IN "
                "(SELECT job FROM bullwork_follow_ups WHERE queue = ? AND since <= ? ORDER BY since LIMIT ?)",
                (self._queues.find(db, queue), time.time() - older_than, limit),
            )
            return [rows.read_record(db, queue, row) for row in rows.take_batch(found, rows.bytes_in)[0]]

        return await self._database.read(work)

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        def work(db: Connection) -> None:
            key = self._queues.find(db, queue)
            db.executemany(
                "DELETE FROM bullwork_follow_ups "
                "WHERE job = (SELECT key FROM bullwork_jobs WHERE queue = ? AND id = ? AND +state = ?)",
                [(key, id, state.value) for id, state in ended],
            )

        await self._database.write(work)

    async def sweep(self, queue: str, ttl: float) -> bool:
        def is_anything_due(db: Connection) -> bool:
            key, now = self._queues.find(db, queue), time.time()
            sql = "SELECT 1 FROM bullwork_dedupe WHERE queue = ? AND free_at < ? LIMIT 1"
            return bool(
                db.execute(sql, (key, now)).fetchall()
                or db.execute(permits.UNUSED_LIMITS, (now,)).fetchall()
                or expired_jobs(db, key, ttl, now)[0]
            )

        def work(db: Connection) -> bool:
            key, now = self._queues.find(db, queue), time.time()
            jobs, more = expired_jobs(db, key, ttl, now)
            sql = "DELETE FROM bullwork_jobs WHERE key IN (SELECT value FROM json_each(?))"
            db.execute(sql, (rows.as_json(jobs),))
            keys = db.execute(
                "DELETE FROM bullwork_dedupe WHERE queue = ?1 AND key IN "
                "(SELECT key FROM bullwork_dedupe WHERE queue = ?1 AND free_at < ?2 LIMIT ?3)",
                (key, now, MAX_BATCH),
            ).rowcount
            return MAX_BATCH in (keys, permits.delete_unused_limits(db, now)) or more

        # Reading first keeps an idle sweep away from the write lock.
        return await self._database.read(is_anything_due) and await self._database.write(work)
