"""Counting and changing the keys of waiting jobs. rows.py and rounds.py apply the keys' rules."""

from __future__ import annotations

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from bullwork.brokers.contracts import KeyBacklog, Keys
from bullwork.brokers.contracts.keys import with_keys_of
from bullwork.brokers.sql.ranks import BLOCKED, FAIR
from bullwork.brokers.sql.rows import read_options
from bullwork.brokers.sqlite import lines, rows
from bullwork.brokers.sqlite.database import Database
from bullwork.model.message import Message

_WAITING = "state IN ('pending', 'scheduled', 'retry')"
_CHANGEABLE = f"(+{_WAITING} OR (+state = 'started' AND order_key IS NOT NULL))"
_BACKLOGS = f"""
    WITH backlogs AS MATERIALIZED (
        SELECT 'fair', fair_key, count(*) AS waiting, min(enqueued_at) AS since FROM bullwork_jobs
        INDEXED BY bullwork_jobs_in_order WHERE queue = ?1 AND {_WAITING} AND fair_key IS NOT NULL GROUP BY 2
        UNION ALL
        SELECT 'order', order_key, count(*), min(enqueued_at) FROM bullwork_jobs INDEXED BY bullwork_jobs_by_order_key
        WHERE queue = ?1 AND order_key IS NOT NULL AND state NOT IN ('success', 'failure', 'revoked') AND {_WAITING}
        GROUP BY 2
    )
    SELECT * FROM (SELECT * FROM backlogs ORDER BY waiting DESC LIMIT ?2)
    UNION SELECT * FROM (SELECT * FROM backlogs ORDER BY since LIMIT ?2)
"""


class SqliteKeys(Keys):
    def __init__(self, database: Database, queues: rows.Queues) -> None:
        self._database = database
        self._queues = queues

    async def backlogs(self, queue: str, limit: int) -> list[KeyBacklog]:
        return await self._database.read(
            lambda db: [KeyBacklog(*row) for row in db.execute(_BACKLOGS, (self._queues.find(db, queue), limit))]
        )

    async def rules(self, queues: Sequence[str]) -> list[list[str]]:
        sql = "SELECT rule FROM bullwork_key_rules WHERE queue = ?"
        return await self._database.read(
            lambda db: [[rule for (rule,) in db.execute(sql, (self._queues.find(db, queue),))] for queue in queues]
        )

    async def forget_rule(self, queue: str, rule: str) -> None:
        def work(db: Connection) -> None:
            key = self._queues.find(db, queue)
            db.execute("DELETE FROM bullwork_key_rules WHERE queue = ? AND rule = ?", (key, rule))
            sql = "SELECT DISTINCT order_key FROM bullwork_jobs WHERE queue = ? AND state = 'scheduled' AND rank = ?"
            rows.unblock(db, key, [order_key for (order_key,) in db.execute(sql, (key, BLOCKED))])

        await self._database.write(work)

    async def rekey(self, messages: Sequence[Message]) -> None:
        await self._database.write(lambda db: _rekey(db, self._queues.find(db, messages[0].queue), messages))


def _rekey(db: Connection, queue: int, messages: Sequence[Message]) -> None:
    order_keys: list[str | None] = []
    for message in messages:
        sql = (
            "SELECT key, rank, eta, fair_key, order_key, options FROM bullwork_jobs "
            f"WHERE queue = ? AND id = ? AND {_CHANGEABLE}"
        )
        for job, rank, eta, fair_key, order_key, stored in db.execute(sql, (queue, message.id)).fetchall():
            new = with_keys_of(message.options, read_options(stored))
            if order_key != new.order_key:
                order_keys.append(new.order_key)
            if has_moved := rank > FAIR and (
                order_key != new.order_key or (rank < BLOCKED and fair_key != new.fair_key)
            ):
                rows.block(db, queue, [job])
            sql = "UPDATE bullwork_jobs SET options = ?, fair_key = ?, order_key = ? WHERE key = ?"
            db.execute(sql, (msgspec.json.encode(new), new.fair_key, new.order_key, job))
            if has_moved and new.order_key in (None, order_key):
                rows.release(db, queue, [(job, eta)])
            if fair_key != new.fair_key:
                lines.rekey(db, queue, job, new)
    rows.record_key_rules(db, queue, (message.options for message in messages))
    rows.unblock(db, queue, order_keys)
