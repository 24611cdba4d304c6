"""Changes to jobs named by id, in transactions small enough that other writers never wait long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.brokers.sqlite import rows
from bullwork.brokers.sqlite.database import Database

T = TypeVar("T")

_SIZES = f"""
    SELECT coalesce((SELECT {rows.SIZE} FROM bullwork_jobs AS job WHERE job.queue = ? AND job.id = wanted.id), 0)
    FROM (SELECT value AS id FROM json_each(?)) AS wanted
"""


async def write_in_slices(
    database: Database,
    queues: rows.Queues,
    queue: str,
    ids: Sequence[str],
    work: Callable[[Connection, int, Sequence[str]], T],
) -> list[T]:
    """Calls `work` with the queue's key and each slice of the ids, in order."""

    def write_some(candidates: Sequence[str], db: Connection) -> tuple[int, T]:
        key = queues.find(db, queue)
        sizes, _ = rows.take_batch(db.execute(_SIZES, (key, rows.as_json(candidates))))
        return len(sizes), work(db, key, candidates[: len(sizes)])

    results, done = [], 0
    while done < len(ids):
        count, result = await database.write(partial(write_some, ids[done : done + MAX_BATCH]))
        results.append(result)
        done += count
    return results
