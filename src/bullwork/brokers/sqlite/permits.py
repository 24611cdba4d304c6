"""Permits on SQLite: one row for each limit that is in use."""

from __future__ import annotations

import time
from collections.abc import Sequence
from sqlite3 import Connection

from bullwork.brokers import permit_rule
from bullwork.brokers.contracts import MAX_BATCH, Permits
from bullwork.brokers.contracts.permits import Answer, Change
from bullwork.brokers.sqlite.database import Database

UNUSED_LIMITS = f"SELECT rowid FROM bullwork_limits WHERE expires_at <= ? LIMIT {MAX_BATCH}"
_NAMED = "FROM bullwork_limits WHERE namespace = ? AND grp = ? AND key = ?"


class SqlitePermits(Permits):
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    async def change(self, changes: Sequence[Change], lease: float) -> list[Answer]:
        def work(db: Connection) -> list[Answer]:
            now = time.time()
            delete_unused_limits(db, now)
            return [self._apply(db, change, lease, now) for change in changes]

        # This needs no sync. A power cut also ends the jobs that had permits, and the next synced commit covers it.
        return await self._database.write(work, self._database.unwatched, sync=False)

    async def renew_all(self, holder: str, lease: float) -> None:
        def work(db: Connection) -> None:
            now = time.time()
            sql = "SELECT rowid, state FROM bullwork_limits WHERE namespace = ? AND instr(state, ?)"
            found = db.execute(sql, (self._namespace, f"{holder}:".encode())).fetchall()
            db.executemany(
                "UPDATE bullwork_limits SET state = ?, expires_at = max(expires_at, ?) WHERE rowid = ?",
                [(permit_rule.renew_all(state, holder, lease, now), now + lease, row) for row, state in found],
            )

        await self._database.write(work, self._database.unwatched, sync=False)

    def _apply(self, db: Connection, change: Change, lease: float, now: float) -> Answer:
        name = (self._namespace, change.group, change.key)
        found = db.execute(f"SELECT state {_NAMED} AND expires_at > ?", (*name, now)).fetchall()
        answer, state, expires_at = permit_rule.apply(found[0][0] if found else None, change, lease, now)
        if expires_at > now:
            db.execute(
                "INSERT INTO bullwork_limits VALUES (?1, ?2, ?3, ?4, ?5) "
                "ON CONFLICT (namespace, grp, key) DO UPDATE SET expires_at = ?4, state = ?5",
                (*name, expires_at, state),
            )
        elif found:
            db.execute(f"DELETE {_NAMED}", name)
        return answer


def delete_unused_limits(db: Connection, now: float) -> int:
    """Deletes one slice of the limits that nobody uses any more."""
    return db.execute(f"DELETE FROM bullwork_limits WHERE rowid IN ({UNUSED_LIMITS})", (now,)).rowcount
