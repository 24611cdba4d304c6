"""Jobs' histories, on SQLite. Everything here runs inside a transaction."""

from __future__ import annotations

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Append, Refusal
from bullwork.brokers.sqlite import rows
from bullwork.model.message import FINAL_STATES

_LENGTH = "coalesce((SELECT max(place) FROM bullwork_histories WHERE job = {}), 0)"
_JOBS_OF = "FROM json_each(?2) AS wanted CROSS JOIN bullwork_jobs AS job ON job.queue = ?1 AND job.id = wanted.value"


class _Job(msgspec.Struct, array_like=True, gc=False):
    key: int
    state: str
    token: str
    wait: str | None
    redeliveries: int
    length: int


_read_jobs = msgspec.json.Decoder(dict[str, _Job]).decode


def length(db: Connection, job: int) -> int:
    return int(db.execute(f"SELECT {_LENGTH.format('?')}", (job,)).fetchall()[0][0])


def append(db: Connection, queue: int, appends: Sequence[Append], now: float) -> list[int]:
    """As `Jobs.append`."""
    jobs = _load(db, queue, [each.id for each in appends])
    answers: list[int] = []
    woken: list[int] = []
    for each in appends:
        if (job := jobs.get(each.id)) is None:
            answers.append(Refusal.MISSING)
        elif each.token and (each.token != job.token or job.state != "started"):
            answers.append(Refusal.NOT_OWNER)
        elif job.state in FINAL_STATES or (each.limit is not None and job.length >= each.limit):
            sql = "SELECT 1 FROM bullwork_histories WHERE job = ? AND key = ?"
            refusal = Refusal.FINISHED if job.state in FINAL_STATES else Refusal.FULL
            answers.append(job.length if db.execute(sql, (job.key, each.key)).fetchall() else refusal)
        else:
            sql = "INSERT OR IGNORE INTO bullwork_histories VALUES (?, ?, ?, ?)"
            is_new = db.execute(sql, (job.key, job.length + 1, each.key, each.value)).rowcount
            job.length += is_new
            answers.append(job.length)
            if is_new and each.token and job.redeliveries:
                db.execute("UPDATE bullwork_jobs SET redeliveries = 0 WHERE key = ?", (job.key,))
            if is_new and each.wakes and job.state == "scheduled" and (job.wait or "").startswith(each.wakes):
                job.state = "pending"
                woken.append(job.key)
    if woken:
        db.executemany("UPDATE bullwork_jobs SET eta = ? WHERE key = ?", [(now, key) for key in woken])
        rows.make_pending(db, queue, woken, front=False)
    return answers


def read(db: Connection, queue: int, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
    """As `Jobs.histories`."""
    jobs, room = _load(db, queue, [id for id, _ in wanted]), MAX_BATCH_BYTES
    found: list[list[bytes]] = []
    for id, start in wanted:
        batch: list[tuple[bytes]] = []
        if room > 0 and (job := jobs.get(id)) is not None and job.length > start:
            sql = "SELECT value FROM bullwork_histories WHERE job = ? AND place > ? ORDER BY place"
            batch, room = rows.take_batch(db.execute(sql, (job.key, start)), rows.bytes_in, room)
        found.append([value for (value,) in batch])
    return found


def _load(db: Connection, queue: int, ids: Sequence[str]) -> dict[str, _Job]:
    """The answer is one row of JSON, because Python must take the GIL again for each row that it fetches."""
    [(found,)] = db.execute(
        "SELECT json_group_object(job.id, json_array(job.key, job.state, job.token, job.wait, job.redeliveries, "
        f"{_LENGTH.format('job.key')})) {_JOBS_OF}",
        (queue, rows.as_json(ids)),
    )
    return _read_jobs(found)
