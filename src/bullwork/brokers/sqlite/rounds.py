"""The rounds in which fair keys take turns, as `contracts.keys` describes them."""

from __future__ import annotations

import random
from collections import deque
from sqlite3 import Connection

from bullwork.brokers.sql.ranks import FAIR

#: A job's priority, as a whole number within range even if its row is damaged.
PRIORITY = f"priority & {FAIR - 1}"
_LOWEST = "SELECT min(position) FROM bullwork_jobs WHERE queue = ? AND state = 'pending' AND rank = ?"
_LAST = (
    "SELECT max(position) FROM bullwork_jobs INDEXED BY bullwork_jobs_by_fair_key "
    "WHERE queue = ? AND fair_key = ? AND state = 'pending' AND rank = ?"
)
_NEXT = (
    f"SELECT key, {PRIORITY}, position, fair_key IS NOT NULL OR turn IS NOT NULL FROM bullwork_jobs "
    "WHERE queue = ? AND state = 'pending' AND rank {} ? ORDER BY rank, position LIMIT ?"
)


class Rounds:
    """Chooses the rounds for one batch of jobs. It remembers its choices, since the jobs are stored only afterwards."""

    def __init__(self, db: Connection, queue: int) -> None:
        self._db, self._queue = db, queue
        self._lowest: dict[int, float] = {}
        self._last: dict[tuple[int, str], float] = {}

    def place(self, priority: int, key: str) -> tuple[int, float]:
        """The job's rank and position."""
        rank = FAIR + priority
        last = self._last.get((rank, key)) or self._db.execute(_LAST, (self._queue, key, rank)).fetchall()[0][0]
        if not last and rank not in self._lowest:
            self._lowest[rank] = self._db.execute(_LOWEST, (self._queue, rank)).fetchall()[0][0] or 0
        self._last[rank, key] = last + 2 if last else self._lowest[rank] + 1
        return rank, self._last[rank, key]


def reserved_share(db: Connection, queue: int, count: int) -> int:
    """How many of a claim's `count` jobs are reserved for jobs that have rounds, so that lines cannot starve them."""
    return len(db.execute(_NEXT.format(">"), (queue, FAIR, (count + random.getrandbits(1)) // 2)).fetchall())


def next_jobs(db: Connection, queue: int, count: int) -> list[int]:
    """The keys of the jobs that a claim of `count` should take, when jobs with and without a fair key are both pending.
    Otherwise it is empty, since the index already has the right order."""
    if not all(db.execute(_NEXT.format(side), (queue, FAIR, 1)).fetchall() for side in "><"):
        return []
    plain, fair = (deque(db.execute(_NEXT.format(side), (queue, FAIR, count + 1))) for side in "<>")
    [(plain_round,)] = db.execute("SELECT plain_round FROM bullwork_queues WHERE key = ?", (queue,))
    chosen: list[int] = []
    while fair and len(chosen) < count:
        _, priority, this_round, _ = fair[0]
        _, plain_priority, _, has_had_turn = plain[0] if plain else (0, FAIR, 0, False)
        is_plain = plain_priority < priority or (plain_priority == priority and has_had_turn)
        # The jobs without a key share one turn, which is due unless it was put within the next two rounds.
        if not is_plain and plain_priority == priority and not this_round < plain_round <= this_round + 2:
            is_plain, plain_round = True, this_round + 2
        chosen.append((plain if is_plain else fair).popleft()[0])
    db.execute("UPDATE bullwork_queues SET plain_round = ? WHERE key = ?", (plain_round if fair else 0, queue))
    return chosen
