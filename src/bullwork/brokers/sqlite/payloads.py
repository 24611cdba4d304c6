"""A job's arguments. SQLite rewrites a whole row at each change, so large ones have a row of their own.

The job's `data` is then empty, which no real payload is. Everything here runs inside a transaction.
"""

from __future__ import annotations

from sqlite3 import Connection

#: Up to this size, a job's row still fits in a page, and rewriting it costs less than a second row would.
LARGEST_INLINE = 2000

_APART = "FROM bullwork_payloads AS apart WHERE apart.job = key"
#: These two are expressions on a row of bullwork_jobs. SQLite knows the length of a blob without reading it.
DATA = f"CAST(iif(length(data), data, coalesce((SELECT apart.data {_APART}), data)) AS BLOB)"
SIZE = f"iif(length(data), length(data), coalesce((SELECT length(apart.data) {_APART}), 0))"


def add(db: Connection, job: int | None, data: bytes) -> None:
    db.execute("INSERT INTO bullwork_payloads VALUES (?, ?)", (job, data))


def replace(db: Connection, job: int, data: bytes) -> None:
    is_apart = len(data) > LARGEST_INLINE
    db.execute("UPDATE bullwork_jobs SET data = ? WHERE key = ?", (b"" if is_apart else data, job))
    db.execute("DELETE FROM bullwork_payloads WHERE job = ?", (job,))
    if is_apart:
        add(db, job, data)
