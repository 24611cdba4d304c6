"""Jobs as rows, and the changes of state that several calls share. Everything here runs inside a transaction.

schema.sql says what a job's `rank` and `position` mean in each state. A queue or a job is given by its row's `key`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from sqlite3 import Connection, Cursor
from typing import Any

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.sql.ranks import BLOCKED, DEAD_LETTER, NO_PRIORITY
from bullwork.brokers.sql.rows import Ending, to_record
from bullwork.brokers.sqlite import dedupe, payloads
from bullwork.brokers.sqlite.rounds import PRIORITY, Rounds
from bullwork.model.message import Message, Options, Record, State

#: The columns of a message that are all zero or NULL until its job has run.
ATTEMPTS = "retries, redeliveries, requeues, history, revoked, CAST(wait AS TEXT)"
#: The columns that ../sql/rows.py reads.
RECORD = (
    f"id, task, {payloads.DATA}, enqueued_at, options, token, eta, {ATTEMPTS}, state, CAST(value AS BLOB), "
    "CAST(ending AS BLOB), CAST(progress AS BLOB), CAST(started_at AS REAL), position, rank, key"
)
#: The bytes that changing or deleting a job may touch.
SIZE = f"{payloads.SIZE} + coalesce(length(value), 0)"

_COUNTED_PLACES = 250
_INSERT_WITH = (
    "INSERT OR IGNORE INTO bullwork_jobs "
    "(queue, id, state, rank, position, priority, task, enqueued_at, eta, options, data{}) "
    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?{})"
)
# Binding None is slow, so jobs with no keys leave those columns out.
_INSERT, _INSERT_KEYED = _INSERT_WITH.format("", ""), _INSERT_WITH.format(", fair_key, order_key", ", ?, ?")
_FIRST_OF_ORDER_KEY = (
    "SELECT key, rank, eta FROM bullwork_jobs INDEXED BY bullwork_jobs_by_order_key WHERE queue = ? AND order_key = ? "
    "AND state NOT IN ('success', 'failure', 'revoked') ORDER BY rank, position LIMIT 1"
)


class Queues:
    """Finds the key of a namespace's queue."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def find(self, db: Connection, name: str) -> int:
        """Returns 0, which matches no job, if the queue has never been used."""
        sql = "SELECT key FROM bullwork_queues WHERE namespace = ? AND name = ?"
        rows = db.execute(sql, (self.namespace, name)).fetchall()
        return int(rows[0][0]) if rows else 0

    def make(self, db: Connection, name: str) -> int:
        sql = "INSERT INTO bullwork_queues (namespace, name) VALUES (?, ?)"
        return self.find(db, name) or int(db.execute(sql, (self.namespace, name)).lastrowid or 0)

    def enqueue(self, db: Connection, messages: Sequence[Message], now: float) -> dict[str, str]:
        """As `Broker.enqueue`. It makes the messages' queue if that is new."""
        return insert(db, self.make(db, messages[0].queue), messages, now)


def as_json(items: Sequence[object] | Mapping[str, object]) -> str:
    """For `json_each(?)`, which takes any number of values as one parameter."""
    return msgspec.json.encode(items).decode()


def take_batch(
    found: Iterable[Any], size: Callable[[Any], int] = itemgetter(-1), room: int = MAX_BATCH_BYTES
) -> tuple[list[Any], int]:
    """Takes rows until their sizes fill `room`, and returns them with the room that is left. By default, a row's last
    column is its size."""
    batch = []
    for row in found:
        batch.append(row)
        if (room := room - size(row)) <= 0:
            break
    if isinstance(found, Cursor):
        found.close()
    return batch, room


def bytes_in(row: Sequence[object]) -> int:
    return sum([len(column) for column in row if type(column) is bytes])


def ranks(db: Connection, queue: int, state: State) -> list[int]:
    """The distinct ranks of the queue's jobs in this state. Each costs one look-up in the index."""
    sql = "SELECT min(rank) FROM bullwork_jobs WHERE queue = ? AND state = ? AND rank > ?"
    found = [-(2**63)]
    while isinstance(rank := db.execute(sql, (queue, state.value, found[-1])).fetchall()[0][0], int):
        found.append(rank)
    return found[1:]


def read_record(db: Connection, queue: str, row: Sequence[Any]) -> Record:
    """The row has the columns of RECORD."""
    record, (position, rank, _) = to_record(queue, row), row[-3:]
    if rank and record.state is State.SCHEDULED:
        record.message.eta = _expected_start(db, rank, position)
    return record


def _expected_start(db: Connection, line: int, place: float) -> float | None:
    """When a held job should start, going by how many jobs are ahead of it.

    Jobs that have left a line leave gaps in its places, so the jobs near its head are really counted. Behind those,
    every place is assumed to be taken, which keeps the cost the same for a line of any length.
    """
    found = db.execute(
        "SELECT max(deadline, ?1) + spacing * (SELECT count(*) - 1 + ?2 - max(position) FROM ("
        "SELECT position FROM bullwork_jobs WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key "
        f"AND position <= ?2 ORDER BY position LIMIT {_COUNTED_PLACES})) "
        "FROM bullwork_lines AS line WHERE key = ?3 AND spacing > 0 "
        "AND NOT EXISTS (SELECT 1 FROM bullwork_line_keys WHERE line = ?3 LIMIT 1 OFFSET 1)",
        (time.time(), place, line),
    ).fetchall()
    return found[0][0] if found else None


def insert(db: Connection, queue: int, messages: Sequence[Message], now: float) -> dict[str, str]:
    """As `Broker.enqueue`."""
    existing: dict[str, str] = {}
    new: list[tuple[object, ...]] = []
    keyed: list[Options] = []
    rounds = Rounds(db, queue)
    options, encoded = None, b""
    for message, position in zip(messages, take_positions(db, queue, len(messages)), strict=True):
        if message.options is not options:
            options, encoded = message.options, msgspec.json.encode(message.options)
            if options.key_rule or options.order_key is not None or options.fair_key is not None:
                keyed.append(options)
        if options.dedupe_key is not None:
            sql = "SELECT 1 FROM bullwork_jobs WHERE queue = ? AND id = ?"
            if db.execute(sql, (queue, message.id)).fetchall():
                continue
            if options.debounce:
                # The job that has the key may be earlier in this batch, so that must be stored first.
                _store(db, new, has_keys=bool(keyed))
                holder = dedupe.merge_or_take_key(db, queue, message, encoded)
            else:
                holder = dedupe.take_key(db, queue, message, now)
            if holder != message.id:
                existing[message.id] = holder
                continue
        priority = options.priority or NO_PRIORITY
        if options.order_key is not None:
            place: tuple[object, ...] = ("scheduled", BLOCKED, position)
        elif message.eta is not None:
            place = ("scheduled", 0, message.eta)
        elif options.fair_key is not None:
            place = ("pending", *rounds.place(priority, options.fair_key))
        else:
            place = ("pending", priority, -position if options.lifo else position)
        row = (queue, message.id, *place, priority, message.task, message.enqueued_at, message.eta, encoded)
        if len(message.data) <= payloads.LARGEST_INLINE:
            new.append((*row, message.data, options.fair_key, options.order_key))
        else:
            _store(db, new, has_keys=bool(keyed))
            stored = db.execute(_INSERT_KEYED, (*row, b"", options.fair_key, options.order_key))
            # No row is stored for an id that exists already.
            if stored.rowcount:
                payloads.add(db, stored.lastrowid, message.data)
    _store(db, new, has_keys=bool(keyed))
    if keyed:
        record_key_rules(db, queue, keyed)
        unblock(db, queue, (each.order_key for each in keyed))
    return existing


def _store(db: Connection, new: list[tuple[object, ...]], *, has_keys: bool) -> None:
    """Inserts the rows of `new`, and empties it."""
    if new:
        db.executemany(_INSERT_KEYED if has_keys else _INSERT, new if has_keys else [row[:-2] for row in new])
        new.clear()


def record_key_rules(db: Connection, queue: int, options: Iterable[Options]) -> None:
    rules = {(queue, each.key_rule) for each in options if each.key_rule}
    db.executemany("INSERT OR IGNORE INTO bullwork_key_rules VALUES (?, ?)", rules)


def block(db: Connection, queue: int, keys: Sequence[int]) -> None:
    """Puts the jobs behind the others of their order keys. `unblock` must follow."""
    db.executemany(
        f"UPDATE bullwork_jobs SET state = 'scheduled', rank = {BLOCKED}, position = ? WHERE key = ?",
        zip(take_positions(db, queue, len(keys)), keys, strict=True),
    )


def unblock(db: Connection, queue: int, order_keys: Iterable[str | None]) -> None:
    """Releases the first job of each order key whose unfinished jobs are all blocked."""
    firsts = [
        (key, eta)
        for order_key in dict.fromkeys(order_keys)
        if order_key is not None
        for key, rank, eta in db.execute(_FIRST_OF_ORDER_KEY, (queue, order_key)).fetchall()
        if rank == BLOCKED
    ]
    release(db, queue, firsts)


def release(db: Connection, queue: int, blocked: Sequence[tuple[int, float | None]]) -> None:
    """Makes blocked jobs pending, or scheduled if their ETA is still to come. Each is given as its key and ETA."""
    now = time.time()
    if delayed := [(key,) for key, eta in blocked if eta and eta > now]:
        db.executemany("UPDATE bullwork_jobs SET rank = 0, position = eta WHERE key = ?", delayed)
    make_pending(db, queue, [key for key, eta in blocked if not eta or eta <= now], front=False)


def take_numbers(db: Connection, queue: int, count: int) -> int:
    """As `Broker.take_numbers`."""
    sql = "UPDATE bullwork_queues SET last_number = last_number + ? WHERE key = ? RETURNING last_number"
    return int(db.execute(sql, (count, queue)).fetchall()[0][0])


def take_positions(db: Connection, queue: int, count: int) -> range:
    """New positions at the back of the queue, in order. Negated, they are at the front, with the last one foremost."""
    # Two plain statements cost less than one with RETURNING, which builds a temporary table.
    [(last,)] = db.execute("SELECT last_position FROM bullwork_queues WHERE key = ?", (queue,)).fetchall()
    db.execute("UPDATE bullwork_queues SET last_position = ? WHERE key = ?", (last + count, queue))
    return range(last + 1, last + count + 1)


def make_pending(db: Connection, queue: int, keys: Sequence[int], *, front: bool) -> None:
    """Puts the jobs at the front or the back of their priority, in the order given."""
    if keys and not front:
        keys = _give_rounds(db, queue, keys)
    if keys:
        positions: Sequence[int] = take_positions(db, queue, len(keys))
        if front:
            positions = [-position for position in reversed(positions)]
        db.executemany(
            "UPDATE bullwork_jobs SET state = 'pending', rank = priority, position = ? WHERE key = ?",
            zip(positions, keys, strict=True),
        )


def _give_rounds(db: Connection, queue: int, keys: Sequence[int]) -> Sequence[int]:
    """Makes the jobs that have a fair key pending, each in its round. Returns the keys of the others."""
    fair = db.execute(
        f"SELECT job.key, {PRIORITY}, fair_key FROM json_each(?) AS given CROSS JOIN bullwork_jobs AS job "
        "ON job.key = given.value WHERE fair_key IS NOT NULL",
        (as_json(keys),),
    ).fetchall()
    if not fair:
        return keys
    rounds = Rounds(db, queue)
    places = {key: rounds.place(priority, fair_key) for key, priority, fair_key in fair}
    sql = "UPDATE bullwork_jobs SET state = 'pending', rank = ?, position = ? WHERE key = ?"
    db.executemany(sql, [(*place, key) for key, place in places.items()])
    return [key for key in keys if key not in places]


def redeliver(db: Connection, queue: int, keys: Sequence[int], *, counted: bool = True) -> None:
    db.execute(
        "UPDATE bullwork_jobs SET token = '', suspected_at = NULL, redeliveries = redeliveries + ? "
        "WHERE key IN (SELECT value FROM json_each(?))",
        (counted, as_json(keys)),
    )
    make_pending(db, queue, keys, front=True)


def finish(
    db: Connection, queue: int, key: int, message: Message, state: State, end: Ending, now: float, rank: int,
    *, is_followed_up: bool = False,
) -> None:  # fmt: skip
    """Ends a job. `rank` is `Retention.rank`. With `is_followed_up`, it does not join the follow-up list."""
    db.execute(
        "UPDATE bullwork_jobs SET state = ?, rank = ?, position = ?, ending = ?, revoked = 0 WHERE key = ?",
        (state.value, rank if end.dead_letter is None else DEAD_LETTER, now, msgspec.json.encode(end), key),
    )
    if state is State.SUCCESS:
        count_successes(db, queue, 1)
    window = message.options.dedupe_window
    dedupe.release_key(db, queue, message, message.enqueued_at + window if window else 0, now)
    if message.options.follow_up is not None and not is_followed_up:
        db.execute("INSERT OR REPLACE INTO bullwork_follow_ups VALUES (?, ?, ?)", (key, queue, now))


def count_successes(db: Connection, queue: int, count: int) -> None:
    if count:
        db.execute("UPDATE bullwork_queues SET succeeded = succeeded + ? WHERE key = ?", (count, queue))
