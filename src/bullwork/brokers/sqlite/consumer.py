"""A worker's side of SQLite: settling and claiming a batch is one transaction."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.sqlite import rows
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.retention import Retention
from bullwork.model.message import Message, State
from bullwork.model.transitions import Delay, Finish, Outcome, Requeue, is_plain_success

_FIRST = "(SELECT min(position) FROM bullwork_jobs WHERE queue = q.key AND state = '{}' AND rank = 0)"
# For each queue that exists: its key, whether a job is ready, and when its next delayed ones are due.
_OUTLOOK = f"""
    SELECT q.key, q.name, q.paused,
        EXISTS (SELECT 1 FROM bullwork_jobs WHERE queue = q.key AND state = 'pending'),
        min(coalesce({_FIRST.format("scheduled")}, 1e300), coalesce({_FIRST.format("retry")}, 1e300))
    FROM json_each(?) AS wanted CROSS JOIN bullwork_queues AS q ON q.namespace = ? AND q.name = wanted.value
"""
_DUE = (
    f"SELECT position, key, {rows.SIZE} FROM bullwork_jobs "
    "WHERE queue = ?1 AND state = '{}' AND rank = 0 AND position <= ?2"
)
_NEXT = "FROM bullwork_jobs WHERE queue = ? AND state = 'pending' ORDER BY rank, position LIMIT ?"


class SqliteConsumer(Consumer):
    def __init__(self, database: Database, queues: rows.Queues, retention: Retention, subscriber: Subscriber) -> None:
        self._database = database
        self._queues = queues
        self._retention = retention
        self._subscriber = subscriber
        self._scope = (rows.json_list(subscriber.queues), queues.namespace)
        self._claims = itertools.count()

    async def open(self) -> list[str]:
        def work(db: Connection) -> None:
            for name in self._subscriber.queues:
                self._retention.announce(db, self._queues.make(db, name))

        await self._database.write(work)
        return []

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        token = f"{self._subscriber.holder}:{next(self._claims):x}"
        return await self._database.write(partial(self._exchange, outcomes, want, token))

    def _exchange(self, outcomes: Sequence[Outcome], want: int, token: str, db: Connection) -> Exchange:
        now = time.time()
        refused: list[Outcome] = []
        revoked: list[Outcome] = []
        for name in {outcome.message.queue for outcome in outcomes}:
            own = [outcome for outcome in outcomes if outcome.message.queue == name]
            self._settle(db, self._queues.find(db, name), own, now, refused, revoked)
        result, room = Exchange([], refused, revoked=revoked), MAX_BATCH_BYTES
        for queue, name, paused, ready, due in db.execute(_OUTLOOK, self._scope).fetchall() if want else ():
            if due <= now:
                self._promote(db, queue, now)
            if (ready or due <= now) and not paused and (wanted := want - len(result.deliveries)):
                found = db.execute(f"SELECT {rows.MESSAGE} {_NEXT}", (queue, wanted))
                batch, room = rows.fetch_batch(found, lambda row: len(row[2]), room)
                result.deliveries += self._lease(db, queue, [rows.to_message(name, row) for row in batch], token, now)
                if room <= 0:
                    result.more = len(result.deliveries) < want
                    break
        return result

    def _promote(self, db: Connection, queue: int, now: float) -> None:
        sql = f"{_DUE.format('scheduled')} UNION ALL {_DUE.format('retry')} ORDER BY 1, 2 LIMIT {MAX_BATCH}"
        due, _ = rows.fetch_batch(db.execute(sql, (queue, now)))
        rows.make_pending(db, queue, [key for _, key, _ in due], front=False)

    def _lease(self, db: Connection, queue: int, next_in_line: list[Message], token: str, now: float) -> list[Message]:
        db.execute(
            "UPDATE bullwork_jobs SET state = 'started', rank = 0, position = ?, token = ?, started_at = ?, "
            f"suspected_at = NULL WHERE key IN (SELECT key {_NEXT})",
            (now + self._subscriber.lease, token, now, queue, len(next_in_line)),
        )
        for message in next_in_line:
            message.token = token
        return next_in_line

    def _settle(
        self,
        db: Connection,
        queue: int,
        outcomes: list[Outcome],
        now: float,
        refused: list[Outcome],
        revoked: list[Outcome],
    ) -> None:
        """Stores the outcomes, except those that it adds to `refused` or `revoked`."""
        plain, rank = [outcome for outcome in outcomes if is_plain_success(outcome)], self._retention.rank
        stored = db.executemany(
            "UPDATE bullwork_jobs SET state = 'success', rank = ?, position = ?, value = ?, revoked = 0 "
            "WHERE queue = ? AND id = ? AND token = ? AND +state = 'started'",
            [(rank, now, outcome.value, queue, outcome.message.id, outcome.message.token) for outcome in plain],
        ).rowcount
        rows.count_successes(db, queue, stored)
        if stored == len(outcomes):
            return
        lines: dict[bool, list[int]] = {True: [], False: []}
        for outcome in outcomes:
            if stored == len(plain) and is_plain_success(outcome):
                continue
            message = outcome.message
            sql = "SELECT key, state, token, revoked FROM bullwork_jobs WHERE queue = ? AND id = ?"
            key, state, token, has_revoke = db.execute(sql, (queue, message.id)).fetchone() or (0, None, None, 0)
            if token != message.token:
                refused.append(outcome)
            elif state != State.STARTED:
                continue  # A repeat of an outcome that is stored.
            elif has_revoke == 1 and not outcome.state.is_final:
                revoked.append(outcome)
            else:
                self._store(db, queue, key, outcome, now)
                if isinstance(outcome, Requeue):
                    lines[outcome.front].append(key)
        for front, keys in lines.items():
            rows.make_pending(db, queue, keys, front=front)

    def _store(self, db: Connection, queue: int, key: int, outcome: Outcome, now: float) -> None:
        """A requeued job is still to be lined up after this."""
        message, state = outcome.message, outcome.state
        value = outcome.value if isinstance(outcome, Finish) and state is State.SUCCESS else None
        history = msgspec.json.encode(message.history) if message.history else None
        db.execute(
            "UPDATE bullwork_jobs SET retries = ?, requeues = ?, history = ?, value = ? WHERE key = ?",
            (message.retries, message.requeues, history, value, key),
        )
        if isinstance(outcome, Finish):
            ending = rows.Ending(outcome.error, outcome.reason, outcome.dead_letter)
            rows.finish(db, queue, key, message, state, ending, now, self._retention.rank)
            if state is State.SUCCESS and message.options.discard and message.options.follow_up is None:
                db.execute("DELETE FROM bullwork_jobs WHERE key = ?", (key,))
        elif isinstance(outcome, Delay):
            sql = "UPDATE bullwork_jobs SET state = ?1, position = ?2, eta = ?2 WHERE key = ?3"
            db.execute(sql, (state.value, now + outcome.delay, key))

    async def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            version = self._database.version()
            outlook = self._database.peek(lambda db: db.execute(_OUTLOOK, self._scope).fetchall(), None)
            if outlook is None:
                await self._database.changed(version, min(left, 0.05))
                return
            until_due = min((row[4] for row in outlook), default=math.inf) - time.time()
            if until_due <= 0 or any(ready and not paused for _, _, paused, ready, _ in outlook):
                return
            await self._database.changed(version, min(left, until_due))

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        def work(db: Connection) -> Renewal:
            renewal, until = Renewal(), time.time() + self._subscriber.lease
            for name in {message.queue for message in deliveries}:
                own = [message for message in deliveries if message.queue == name]
                # One statement with one row, since each step of another would queue for the GIL again.
                owned = (
                    "FROM json_each(?2) AS held CROSS JOIN bullwork_jobs AS job ON job.queue = ?1 "
                    "AND job.id = json_extract(held.value, '$[0]') "
                    "WHERE job.token = json_extract(held.value, '$[1]') AND +job.state = 'started'"
                )
                held = (self._queues.find(db, name), rows.json_list([(each.id, each.token) for each in own]))
                db.execute(
                    "UPDATE bullwork_jobs SET position = ?3, suspected_at = NULL "
                    f"WHERE key IN (SELECT job.key {owned})",
                    (*held, until),
                )
                [(found,)] = db.execute(f"SELECT json_group_object(held.key || '', job.revoked) {owned}", held)
                revoked = msgspec.json.decode(found, type=dict[int, int])
                renewal.lost += [message for index, message in enumerate(own) if index not in revoked]
                renewal.revoked += [own[index] for index, flag in revoked.items() if flag]
            return renewal

        return await self._database.write(work)

    async def recover(self, grace: float) -> int:
        def expired(db: Connection) -> list[tuple[int, int, float | None]]:
            return db.execute(
                "SELECT job.queue, job.key, job.suspected_at FROM json_each(?) AS wanted "
                "CROSS JOIN bullwork_queues AS q ON q.namespace = ? AND q.name = wanted.value "
                "CROSS JOIN bullwork_jobs AS job ON job.queue = q.key AND job.state = 'started' "
                "AND job.rank = 0 AND job.position < ? LIMIT ?",
                (*self._scope, time.time(), MAX_BATCH * 10),
            ).fetchall()

        def work(db: Connection) -> int:
            found, now = expired(db), time.time()
            sql = "UPDATE bullwork_jobs SET suspected_at = ? WHERE key = ?"
            db.executemany(sql, [(now, key) for _, key, since in found if since is None])
            lapsed = [(queue, key) for queue, key, since in found if since is not None and since + grace <= now]
            for queue, jobs in itertools.groupby(lapsed, key=lambda job: job[0]):
                rows.redeliver(db, queue, [key for _, key in jobs])
            return len(found) - len(lapsed)

        return await self._database.write(work) if await self._database.read(expired) else 0

    async def close(self) -> None:
        """The connections belong to the broker."""
