"""A worker's side of SQLite: settling and claiming a batch is one transaction."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection
from typing import Any

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Consumer, Exchange, Renewal, Subscriber
from bullwork.brokers.slicing import grouped
from bullwork.brokers.sql.rows import read_options, to_message
from bullwork.brokers.sqlite import lines, payloads, rounds, rows
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.outlook import NEVER, Outlook, QueueOutlook
from bullwork.brokers.sqlite.retention import Retention
from bullwork.brokers.sqlite.settling import Settler
from bullwork.model.message import Message
from bullwork.model.transitions import Outcome

_DUE = (
    f"SELECT position, key, {rows.SIZE} FROM bullwork_jobs "
    "WHERE queue = ?1 AND state = '{}' AND rank = 0 AND position <= ?2"
)
_NEXT = "FROM bullwork_jobs WHERE queue = ? AND state = 'pending' ORDER BY rank, position LIMIT ?"
# Python pays for each column that it fetches, and most for text. So a claim first reads only what a new job has. The
# last column is the key of a job that needs a second read, because it has run or been held, or its row is damaged.
_CLAIMABLE = f"""
    SELECT CAST(id AS BLOB), CAST(task AS BLOB), {payloads.DATA}, enqueued_at, options, eta, iif(
        retries = 0 AND redeliveries = 0 AND requeues = 0 AND revoked = 0 AND coalesce(history, wait, turn) IS NULL
        AND typeof(coalesce(eta, 0.0)) = 'real' AND typeof(enqueued_at) = 'real', NULL, key
    ) {_NEXT}
"""
_REST_OF_ROWS = (
    f"SELECT key, turn, {rows.ATTEMPTS} FROM bullwork_jobs WHERE key IN (SELECT given.value FROM json_each(?) AS given)"
)
_LEASE = (
    "UPDATE bullwork_jobs SET state = 'started', rank = 0, position = ?, token = ?, started_at = ?, "
    f"suspected_at = NULL, turn = NULL WHERE key IN (SELECT key {_NEXT})"
)


class SqliteConsumer(Consumer):
    def __init__(
        self, database: Database, queues: rows.Queues, retention: Retention, settler: Settler, subscriber: Subscriber
    ) -> None:
        self._settler = settler
        self._database = database
        self._queues = queues
        self._retention = retention
        self._subscriber = subscriber
        self._scope = (rows.as_json(subscriber.queues), queues.namespace)
        self._outlook = Outlook(queues.namespace, subscriber.queues)
        self._claims = itertools.count()

    async def open(self) -> list[str]:
        def work(db: Connection) -> None:
            for name in self._subscriber.queues:
                self._retention.extend_for_old_jobs(db, self._queues.make(db, name))

        await self._database.write(work)
        return []

    async def exchange(self, outcomes: Sequence[Outcome], want: int) -> Exchange:
        token = f"{self._subscriber.holder}:{next(self._claims):x}"
        return await self._database.write(partial(self._exchange, outcomes, want, token))

    def _exchange(self, outcomes: Sequence[Outcome], want: int, token: str, db: Connection) -> Exchange:
        now = time.time()
        result = self._settler.settle(db, outcomes, now)
        if want:
            outlook = self._outlook.read(db)
            result.deliveries, result.more = self._claim(db, outlook, want, token, now)
            result.rules = {
                (queue.name, group): rule
                for queue in outlook
                if queue.line_due_at is not None
                for group, rule in lines.rules(db, queue.key)
            }
        return result

    def _claim(
        self, db: Connection, outlook: list[QueueOutlook], want: int, token: str, now: float
    ) -> tuple[list[Message], bool]:
        """Returns the deliveries, and whether it stopped early to bound its work."""
        deliveries: list[Message] = []
        room = MAX_BATCH_BYTES
        for queue in outlook:
            if is_promoting := queue.delayed_due_at <= now:
                self._promote(db, queue.key, now)
            count, stopped_short = want - len(deliveries), False
            if not count or queue.is_paused or queue.needs_claim_at() > now:
                continue
            if queue.line_due_at is not None and queue.line_due_at <= now:
                stopped_short = lines.let_out_expired(db, queue.key, now)
                reserved = rounds.reserved_share(db, queue.key, count) if queue.has_fair_jobs else 0
                stopped_short |= lines.let_out(db, queue.key, count - reserved, self._subscriber.lease, now)
            # The claim takes the first pending jobs, so those that fairness chooses are moved to the front.
            if is_promoting or queue.line_due_at is not None or queue.has_fair_jobs:
                rows.make_pending(db, queue.key, rounds.next_jobs(db, queue.key, count), front=True)
            if queue.line_due_at is not None:
                count, more_to_hold = lines.hold_newcomers(db, queue.key, count, now)
                stopped_short |= more_to_hold
            batch, room = rows.take_batch(db.execute(_CLAIMABLE, (queue.key, count)), lambda row: len(row[2]), room)
            deliveries += _to_deliveries(db, queue, batch, token)
            db.execute(_LEASE, (now + self._subscriber.lease, token, now, queue.key, len(batch)))
            if stopped_short or room <= 0:
                return deliveries, len(deliveries) < want
        return deliveries, False

    def _promote(self, db: Connection, queue: int, now: float) -> None:
        """Makes a slice of the delayed jobs that are due pending."""
        sql = f"{_DUE.format('scheduled')} UNION ALL {_DUE.format('retry')} ORDER BY 1, 2 LIMIT {MAX_BATCH}"
        due, _ = rows.take_batch(db.execute(sql, (queue, now)))
        rows.make_pending(db, queue, [key for _, key, _ in due], front=False)

    async def wait(self, timeout: float) -> None:
        database, deadline = self._database, time.monotonic() + timeout
        with database.watching() as next_version:
            version = database.version()
            while (left := deadline - time.monotonic()) > 0:
                if (outlook := database.peek(self._outlook.read, None)) is None:
                    # The file cannot be read just now. The caller's next exchange will find out why.
                    await next_version(version, min(left, 0.05))
                    return
                until_due = min((queue.needs_claim_at() for queue in outlook), default=NEVER) - time.time()
                if until_due <= 0:
                    return
                version = await next_version(version, min(left, until_due))

    async def renew(self, deliveries: Sequence[Message]) -> Renewal:
        def work(db: Connection) -> Renewal:
            renewal, until = Renewal(), time.time() + self._subscriber.lease
            for name, own in grouped((each.queue, each) for each in deliveries).items():
                # The answer is one row of JSON, because Python must take the GIL again for each row that it fetches.
                owned = (
                    "FROM json_each(?2) AS held CROSS JOIN bullwork_jobs AS job ON job.queue = ?1 "
                    "AND job.id = json_extract(held.value, '$[0]') "
                    "WHERE job.token = json_extract(held.value, '$[1]') AND +job.state = 'started'"
                )
                held = (self._queues.find(db, name), rows.as_json([(each.id, each.token) for each in own]))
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


def _to_deliveries(db: Connection, queue: QueueOutlook, batch: list[Any], token: str) -> list[Message]:
    """The rows of `batch` have the columns of _CLAIMABLE."""
    name = queue.name
    messages = [
        Message(id.decode("utf-8", "replace"), task.decode("utf-8", "replace"), name, data, enqueued_at,
                read_options(options), token, eta)
        for id, task, data, enqueued_at, options, eta, _ in batch
    ]  # fmt: skip
    if incomplete := {row[-1]: index for index, row in enumerate(batch) if row[-1] is not None}:
        turns = []
        for key, turn, *attempts in db.execute(_REST_OF_ROWS, (rows.as_json(list(incomplete)),)):
            index = incomplete[key]
            job, (_, _, data, enqueued_at, options, eta, _) = messages[index], batch[index]
            messages[index] = to_message(name, (job.id, job.task, data, enqueued_at, options, token, eta, *attempts))
            if turn:
                turns.append((messages[index], turn))
        lines.attach_turns(db, queue.key, turns)
    return messages
