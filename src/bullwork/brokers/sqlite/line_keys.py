"""The turns that fair keys take within a line, as `contracts.lines` describes them.

Once a line has a job with a fair key, it keeps a list of its keys in the order of their turns. Ending a job does not
update that list, so a key that has no jobs left may stay on it until its turn comes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from sqlite3 import Connection

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.brokers.sql.ranks import KEYED_PLACES
from bullwork.brokers.sqlite import rows

# Stands for all the jobs that have no fair key. No real key can equal it, since those are printable.
_NO_KEY = "\n"
# Subtracted from the turn of a key that is owed one, which puts that key ahead of the others.
_OWED = 2**62
_JOBS = (
    f"SELECT key, {rows.SIZE}, position FROM bullwork_jobs INDEXED BY {{}} "
    "WHERE queue = :queue AND state = 'scheduled' AND rank = :line AND position > :after AND {} "
    "ORDER BY position LIMIT 2"
)
_NEXT_PLAIN = _JOBS.format("bullwork_jobs_in_order", f"position < {KEYED_PLACES}")
_NEXT_KEYED = _JOBS.format("bullwork_jobs_by_fair_key", f"position > {KEYED_PLACES} AND fair_key = :key")


def add(db: Connection, queue: int, line: int, keys: Sequence[tuple[str | None, bool]], *, after_plain: bool) -> None:
    """Lists the keys, each given with whether it is owed a turn. `after_plain` says that the line has jobs but no list
    yet. Those jobs have no fair key, and get the first turn."""
    turns = [(line, _NO_KEY, -_OWED)] if after_plain else []
    for (key, is_owed), turn in zip(keys, rows.take_positions(db, queue, len(keys)), strict=True):
        turns.append((line, _NO_KEY if key is None else key, turn - _OWED * is_owed))
    db.executemany(
        "INSERT INTO bullwork_line_keys VALUES (?1, ?2, ?3) ON CONFLICT (line, fair_key) "
        "DO UPDATE SET turn = ?3 WHERE turn > ?3",
        turns,
    )


def first(db: Connection, line: int) -> str | None:
    found = db.execute(
        "SELECT fair_key FROM bullwork_line_keys WHERE line = ? ORDER BY turn LIMIT 1", (line,)
    ).fetchall()
    return found[0][0] if found else None


def take_turns(db: Connection, queue: int, line: int, count: int) -> Iterator[tuple[int, int]]:
    """Up to `count` jobs, each with its size. A turn is used up as its job is yielded."""
    taken_to: dict[str, float] = {}
    turns, idle_keys = list(reversed(rows.take_positions(db, queue, count))), 0
    while turns and idle_keys < MAX_BATCH and (key := first(db, line)) is not None:
        given = {"queue": queue, "line": line, "key": key, "after": taken_to.get(key, 0)}
        found = db.execute(_NEXT_PLAIN if key == _NO_KEY else _NEXT_KEYED, given).fetchall()
        if len(found) == 2:
            db.execute("UPDATE bullwork_line_keys SET turn = ? WHERE line = ? AND fair_key = ?", (turns[-1], line, key))
        else:
            db.execute("DELETE FROM bullwork_line_keys WHERE line = ? AND fair_key = ?", (line, key))
        if found:
            job, size, taken_to[key] = found[0]
            turns.pop()
            yield job, size
        else:
            idle_keys += 1
