"""How long finished jobs are kept. That time is stored with each job, as its rank."""

from __future__ import annotations

from sqlite3 import Connection

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES
from bullwork.brokers.sql import ranks
from bullwork.brokers.sqlite import rows
from bullwork.model.message import DEFAULT_RESULT_TTL, FINAL_STATES


class Retention:
    """How long the jobs that this process ends must be kept."""

    result_ttl: float | None = None

    @property
    def seconds(self) -> float:
        return DEFAULT_RESULT_TTL if self.result_ttl is None else self.result_ttl

    @property
    def rank(self) -> int:
        return ranks.kept_for(self.result_ttl)

    def extend_for_old_jobs(self, db: Connection, queue: int) -> None:
        """Jobs that ended under schema version 1 have no time of their own. They get the longest of any worker's."""
        sql = "UPDATE bullwork_queues SET longest_ttl = ?1 WHERE key = ?2 AND longest_ttl < ?1"
        db.execute(sql, (self.seconds, queue))


def expired_jobs(db: Connection, queue: int, ttl: float, now: float) -> tuple[list[int], bool]:
    """The keys of one slice, and whether there may be more. `ttl` is for jobs that have no time of their own."""
    [(longest_ttl,)] = db.execute("SELECT max(longest_ttl) FROM bullwork_queues WHERE key = ?", (queue,)).fetchall()
    keys: list[int] = []
    room = MAX_BATCH_BYTES
    for state in FINAL_STATES:
        for rank in rows.ranks(db, queue, state):
            if rank == ranks.DEAD_LETTER:
                continue
            kept_for = -rank / 1000 if rank else max(ttl, longest_ttl)
            found = db.execute(
                f"SELECT key, {rows.SIZE} FROM bullwork_jobs WHERE queue = ? AND state = ? AND rank = ? "
                "AND position < ? AND key NOT IN (SELECT job FROM bullwork_follow_ups) LIMIT ?",
                (queue, state.value, rank, now - kept_for, MAX_BATCH - len(keys)),
            )
            batch, room = rows.take_batch(found, room=room)
            keys += [key for key, _ in batch]
            if room <= 0 or len(keys) == MAX_BATCH:
                return keys, True
    return keys, False
