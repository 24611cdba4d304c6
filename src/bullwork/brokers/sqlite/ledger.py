"""The ledger on SQLite."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection

from bullwork.brokers.contracts import MAX_BATCH, Ledger, Page, Reading, Write
from bullwork.brokers.sqlite.database import Database


class SqliteLedger(Ledger):
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    async def read(self, requests: Sequence[tuple[str, Sequence[str]]]) -> Reading:
        def work(db: Connection) -> Reading:
            now = time.time()
            return Reading(now, [_values(db, self.find(db, name, now)[0], keys) for name, keys in requests])

        return await self._database.read(work)

    async def write(self, writes: Sequence[Write]) -> list[int | None]:
        def work(db: Connection) -> list[int | None]:
            now = time.time()
            self.delete_expired(db, MAX_BATCH + len(writes), now)
            return [self.apply(db, write, now) if self.is_as_expected(db, write, now) else None for write in writes]

        return await self._database.write(work, self._database.unwatched)

    async def scan(self, group: str, cursor: str | None, limit: int) -> Page[tuple[str, bytes]]:
        def work(db: Connection) -> Page[tuple[str, bytes]]:
            found = db.execute(
                "SELECT key, value FROM bullwork_entries WHERE grp = ? AND key >= ? ORDER BY key LIMIT ?",
                (self.find(db, group, time.time())[0], cursor or "", limit + 1),
            ).fetchall()
            return Page(found[:limit], found[limit][0] if len(found) > limit else None)

        return await self._database.read(work)

    async def size(self, group: str) -> int:
        return await self._database.read(lambda db: self.find(db, group, time.time())[1])

    async def drop(self, group: str) -> None:
        await self._database.write(lambda db: self._drop(db, group), self._database.unwatched)

    def _drop(self, db: Connection, name: str) -> None:
        # A user's connection may not enforce foreign keys. The entries would then pass to the next group with this key.
        sql = "SELECT key FROM bullwork_groups WHERE namespace = ? AND name = ?"
        for (group,) in db.execute(sql, (self._namespace, name)).fetchall():
            db.execute("DELETE FROM bullwork_entries WHERE grp = ?", (group,))
            db.execute("DELETE FROM bullwork_groups WHERE key = ?", (group,))

    def delete_expired(self, db: Connection, most: int, now: float) -> None:
        expired = "SELECT key FROM bullwork_groups WHERE expires_at <= ? LIMIT ?"
        db.execute(f"DELETE FROM bullwork_groups WHERE key IN ({expired})", (now, most))

    def find(self, db: Connection, name: str, now: float) -> tuple[int, int]:
        """The group's key and size; zeros if it is absent or has expired."""
        found: list[tuple[int, int]] = db.execute(
            "SELECT key, size FROM bullwork_groups "
            "WHERE namespace = ? AND name = ? AND (expires_at IS NULL OR expires_at > ?)",
            (self._namespace, name, now),
        ).fetchall()
        return found[0] if found else (0, 0)

    def is_as_expected(self, db: Connection, write: Write, now: float) -> bool:
        expect = write.expect
        return not expect or _values(db, self.find(db, write.group, now)[0], expect) == list(expect.values())

    def apply(self, db: Connection, write: Write, now: float) -> int:
        """Applies the write without checking its `expect`. Returns the group's size after it."""
        group, before = self.find(db, write.group, now)
        puts = [(key, value) for key, value in write.changes.items() if value is not None]
        expires_at = None if write.ttl in (None, math.inf) else now + (write.ttl or 0)
        if not group:
            return self._create(db, write.group, puts, expires_at) if puts else 0
        size = before
        if rows := [(group, *put) for put in puts]:
            size += db.executemany("INSERT OR IGNORE INTO bullwork_entries VALUES (?, ?, ?)", rows).rowcount
            if size - before < len(rows) and not write.keep_existing:
                db.executemany("UPDATE bullwork_entries SET value = ?3 WHERE grp = ?1 AND key = ?2", rows)
        if len(puts) < len(write.changes):
            deletes = [(group, key) for key, value in write.changes.items() if value is None]
            size -= db.executemany("DELETE FROM bullwork_entries WHERE grp = ? AND key = ?", deletes).rowcount
        if not size:
            self._drop(db, write.group)
        elif write.ttl is not None:
            db.execute("UPDATE bullwork_groups SET size = ?, expires_at = ? WHERE key = ?", (size, expires_at, group))
        elif size != before:
            db.execute("UPDATE bullwork_groups SET size = ? WHERE key = ?", (size, group))
        return size

    def _create(self, db: Connection, name: str, puts: list[tuple[str, bytes]], expires_at: float | None) -> int:
        # An expired group may still have the name.
        self._drop(db, name)
        sql = "INSERT INTO bullwork_groups (namespace, name, size, expires_at) VALUES (?, ?, ?, ?)"
        group = db.execute(sql, (self._namespace, name, len(puts), expires_at)).lastrowid
        db.executemany("INSERT INTO bullwork_entries VALUES (?, ?, ?)", [(group, *put) for put in puts])
        return len(puts)


def _values(db: Connection, group: int, keys: Iterable[str]) -> list[bytes | None]:
    sql = "SELECT value FROM bullwork_entries WHERE grp = ? AND key = ?"
    return [(db.execute(sql, (group, key)).fetchone() or (None,))[0] if group else None for key in keys]
