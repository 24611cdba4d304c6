"""Deduplication keys and debounced calls. Everything here runs inside a transaction, which may be a user's."""

from __future__ import annotations

import time
from sqlite3 import Connection

from bullwork.brokers.sql.ranks import BLOCKED, NO_PRIORITY
from bullwork.brokers.sql.rows import read_options
from bullwork.brokers.sqlite import payloads
from bullwork.model import debounce
from bullwork.model.message import Message

_HOLDER_THAT_HAS_NOT_RUN = """
    SELECT job.key, job.id, job.task, job.options, job.enqueued_at, job.state, job.rank, job.turn
    FROM bullwork_dedupe AS taken CROSS JOIN bullwork_jobs AS job ON (job.queue, job.id) = (taken.queue, taken.id)
    WHERE (taken.queue, taken.key) = (?, ?) AND job.state IN ('pending', 'scheduled')
    AND (job.started_at IS NULL OR (job.state = 'scheduled' AND job.rank > 0))
    AND job.retries + job.redeliveries + job.requeues = 0 AND job.wait IS NULL
    AND NOT EXISTS (SELECT 1 FROM bullwork_histories WHERE bullwork_histories.job = job.key)
"""
_DELAY = (
    "UPDATE bullwork_jobs SET state = 'scheduled', rank = 0, position = ?1, eta = ?1, held_until = NULL, "
    "started_at = NULL WHERE key = ?2"
)


def release_key(db: Connection, queue: int, message: Message, free_at: float, now: float) -> None:
    """Frees the job's key at the time `free_at`, if the job still has it."""
    if message.options.dedupe_key is None:
        return
    held = (queue, message.options.dedupe_key, message.id)
    if free_at > now:
        db.execute("UPDATE bullwork_dedupe SET free_at = ? WHERE (queue, key, id) = (?, ?, ?)", (free_at, *held))
    else:
        db.execute("DELETE FROM bullwork_dedupe WHERE (queue, key, id) = (?, ?, ?)", held)


def take_key(db: Connection, queue: int, message: Message, now: float) -> str:
    """Takes the key if it is free. Returns the id of the job that has it."""
    key = message.options.dedupe_key
    db.execute(
        "INSERT INTO bullwork_dedupe VALUES (?1, ?2, ?3, NULL) ON CONFLICT (queue, key) "
        "DO UPDATE SET id = ?3, free_at = NULL WHERE free_at <= ?4 OR id = ?3",
        (queue, key, message.id, now),
    )
    [(holder,)] = db.execute("SELECT id FROM bullwork_dedupe WHERE (queue, key) = (?, ?)", (queue, key))
    return str(holder)


def merge_or_take_key(db: Connection, queue: int, message: Message, encoded_options: bytes) -> str:
    """Returns the id of the job that will run this debounced call. If that is its own id, the caller stores it."""
    options = message.options
    for key, id, task, stored, first_called_at, state, rank, turn in db.execute(
        _HOLDER_THAT_HAS_NOT_RUN, (queue, options.dedupe_key)
    ).fetchall():
        if debounce.likeness(task, read_options(stored)) == debounce.likeness(message.task, options):
            sql = "UPDATE bullwork_jobs SET options = ?, priority = ? WHERE key = ?"
            db.execute(sql, (encoded_options, options.priority or NO_PRIORITY, key))
            payloads.replace(db, key, message.data)
            eta = debounce.postponed(options, message.enqueued_at, first_called_at)
            if rank == BLOCKED:
                db.execute("UPDATE bullwork_jobs SET eta = ? WHERE key = ?", (eta, key))
            elif (state, rank) == ("scheduled", 0) or (eta > time.time() and turn is None):
                db.execute(_DELAY, (eta, key))
            return str(id)
    db.execute("INSERT OR REPLACE INTO bullwork_dedupe VALUES (?, ?, ?, NULL)", (queue, options.dedupe_key, message.id))
    return message.id
