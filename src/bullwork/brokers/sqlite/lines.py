"""Lines of held jobs, as `contracts.lines` describes them. Everything here runs inside a write transaction.

A held job is `scheduled`, with its line's key as its rank and its place as its position. So the jobs' one index keeps
each line in order, and whatever ends or deletes a job takes it out of its line too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from sqlite3 import Connection

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Wake
from bullwork.brokers.sql.ranks import KEYED_PLACES
from bullwork.brokers.sql.rows import read_options
from bullwork.brokers.sqlite import line_keys, rows
from bullwork.model.message import Line, Message, Options, Turn
from bullwork.model.transitions import Hold

_HAS_JOBS = "EXISTS (SELECT 1 FROM bullwork_jobs WHERE queue = line.queue AND state = 'scheduled' AND rank = line.key)"
_LINES = (
    f"SELECT key, grp, deadline, due_at, credit, last_place, spacing, {_HAS_JOBS}, "
    "EXISTS (SELECT 1 FROM bullwork_line_keys WHERE bullwork_line_keys.line = line.key) "
    "FROM bullwork_lines AS line WHERE queue = ?"
)
_PUT_IN_LINE = (
    "UPDATE bullwork_jobs SET state = 'scheduled', rank = ?, position = ?, held_until = ?, eta = NULL WHERE key = ?"
)
#: The assignment that gives a held job its turn. It leaves other jobs without one.
GIVE_TURN = (
    "held_until = NULL, turn = (SELECT json_array(json_array(grp, name), CAST(position AS INTEGER)) "
    "FROM bullwork_lines WHERE bullwork_lines.key = rank)"
)
_decode_turn = msgspec.json.Decoder(tuple[Line, int]).decode


class _Line(msgspec.Struct, eq=False, gc=False):
    """The columns of _LINES."""

    key: int
    group: str
    deadline: float
    due_at: float
    credit: int = 0
    last_place: int = 0
    spacing: float = 0.0
    has_jobs: bool = False
    has_keys: bool = False

    def next_place(self) -> int:
        self.last_place += 1
        return self.last_place

    def save(self, db: Connection, now: float) -> None:
        # Lines are served in the order in which they became due.
        self.due_at = min(self.due_at, now) if self.credit and self.has_jobs else self.deadline
        db.execute(
            "UPDATE bullwork_lines SET deadline = ?, due_at = ?, credit = ?, last_place = ?, spacing = ? WHERE key = ?",
            (self.deadline, self.due_at, self.credit, self.last_place, self.spacing, self.key),
        )


def _find(db: Connection, queue: int, name: Line) -> _Line | None:
    found = db.execute(f"{_LINES} AND grp = ? AND name = ?", (queue, name.group, name.key)).fetchall()
    return _Line(*found[0]) if found else None


def _find_or_make(db: Connection, queue: int, name: Line, now: float) -> _Line:
    if (line := _find(db, queue, name)) is None:
        sql = "INSERT INTO bullwork_lines (queue, grp, name, deadline, due_at) VALUES (?1, ?2, ?3, ?4, ?4)"
        return _Line(db.execute(sql, (queue, name.group, name.key, now)).lastrowid or 0, name.group, now, now)
    if not line.has_jobs and line.deadline <= now:
        line.credit = 0  # The line counts as deleted, although no claim has deleted it yet.
    return line


def _finder(db: Connection, queue: int) -> Callable[[Line], _Line | None]:
    """Looks up lines that hold jobs, each only once."""
    return functools.cache(lambda name: line if (line := _find(db, queue, name)) and line.has_jobs else None)


#: A job that joins a line: its key, the line, its place, its fair key, its expiry, and whether it is owed a turn.
_Joining = tuple[int, _Line, int, str | None, float | None, bool]


def _put_in_line(db: Connection, queue: int, jobs: Sequence[_Joining]) -> None:
    places = []
    listed: dict[_Line, list[tuple[str | None, bool]]] = {}
    keyed = {line for _, line, _, fair_key, _, _ in jobs if fair_key is not None or line.has_keys}
    for job, line, place, fair_key, expires_at, is_owed in jobs:
        places.append((line.key, place if fair_key is None else place + KEYED_PLACES, expires_at, job))
        if line in keyed:
            listed.setdefault(line, []).append((fair_key, is_owed))
    db.executemany(_PUT_IN_LINE, places)
    for line, keys in listed.items():
        line_keys.add(db, queue, line.key, keys, after_plain=line.has_jobs and not line.has_keys)


def hold(db: Connection, queue: int, holds: Sequence[tuple[int, Hold]], now: float) -> None:
    """Puts started jobs in their lines. Each is given as its key and its outcome."""
    lines = {name: _find_or_make(db, queue, name, now) for name in dict.fromkeys(each.line for _, each in holds)}
    joining: list[_Joining] = []
    for job, each in holds:
        line, old_place, options = lines[each.line], each.old_place, each.message.options
        fair_key = options.fair_key
        if fair_key is not None or options.order_key is not None:  # It may have been rekeyed since its claim.
            [(fair_key,)] = db.execute("SELECT fair_key FROM bullwork_jobs WHERE key = ?", (job,)).fetchall()
        # A place beyond the last is from a line of this name that has since been deleted.
        if old_place is not None and old_place % KEYED_PLACES <= line.last_place:
            joining.append((job, line, old_place % KEYED_PLACES, fair_key, options.expires_at, True))
        else:
            joining.append((job, line, line.next_place(), fair_key, options.expires_at, False))
        line.spacing = each.spacing
        if each.delay is not None:
            line.deadline = now + each.delay
    _put_in_line(db, queue, joining)
    for line in lines.values():
        line.has_jobs = True
        line.save(db, now)
    db.executemany(
        "INSERT INTO bullwork_line_rules VALUES (?1, ?2, ?3) "
        "ON CONFLICT (queue, grp) DO UPDATE SET rule = '' WHERE rule NOT IN (?3, '')",
        {(queue, each.line.group, each.rule) for _, each in holds},
    )


def rekey(db: Connection, queue: int, job: int, options: Options) -> None:
    """If the job is held, this lists it in its line under its new fair key."""
    sql = "SELECT rank, position, held_until FROM bullwork_jobs WHERE key = ? AND state = 'scheduled'"
    for rank, place, held_until in db.execute(sql, (job,)).fetchall():
        for row in db.execute(f"{_LINES} AND key = ?", (queue, rank)).fetchall():
            joining = (job, _Line(*row), int(place) % KEYED_PLACES, options.fair_key, held_until, False)
            _put_in_line(db, queue, [joining])


def wake(db: Connection, queue: int, wake: Wake, now: float) -> None:
    line = _find_or_make(db, queue, wake.line, now)
    line.credit, line.deadline = max(line.credit, wake.count), now + wake.delay
    line.save(db, now)


def let_out(db: Connection, queue: int, want: int, lease: float, now: float) -> bool:
    """Makes up to `want` jobs of the due lines pending. True if it stopped short to bound its work."""
    due = db.execute(f"{_LINES} AND due_at <= ? ORDER BY due_at LIMIT {MAX_BATCH}", (queue, now))
    # Read first, because changing a line moves it in the index that this query walks.
    lines, _ = rows.take_batch(due, lambda row: row[-2], want)
    jobs: list[int] = []
    room, has_idle_keys_left = MAX_BATCH_BYTES, False
    for line in (_Line(*row) for row in lines):
        if len(jobs) == want or room <= 0:
            break
        if line.has_jobs:
            share = min(line.credit or 1, want - len(jobs))
            taken, room = _take(db, queue, line, share, room)
            # After a purge, more keys may be listed without a job than one claim is allowed to skip.
            has_idle_keys_left |= line.has_keys and line.has_jobs and len(taken) < share
            if taken:
                jobs += taken
                line.credit, line.deadline, line.due_at = max(line.credit - len(taken), 0), now + lease, now
        if line.has_jobs or line.deadline > now:
            line.save(db, now)
        else:
            _delete(db, queue, line)
    _give_turns(db, queue, jobs, now, front=True)
    return len(lines) == MAX_BATCH or room <= 0 or has_idle_keys_left


def _take(db: Connection, queue: int, line: _Line, count: int, room: int) -> tuple[list[int], int]:
    """Returns the keys of the line's next jobs, and the room that is left. It updates the line's `has_jobs`."""
    if line.has_keys:
        taken, room = rows.take_batch(line_keys.take_turns(db, queue, line.key, count), room=room)
        line.has_jobs = not taken or line_keys.first(db, line.key) is not None
    else:
        found = db.execute(
            f"SELECT key, {rows.SIZE} FROM bullwork_jobs WHERE queue = ? AND state = 'scheduled' AND rank = ? "
            "ORDER BY position LIMIT ?",
            (queue, line.key, count + 1),
        ).fetchall()
        taken, room = rows.take_batch(found[:count], room=room)
        line.has_jobs = len(found) > len(taken)
    return [job for job, _ in taken], room


def let_out_expired(db: Connection, queue: int, now: float) -> bool:
    """Makes a slice of the held jobs that have expired pending. True if it stopped short."""
    sql = f"SELECT key, state, {rows.SIZE} FROM bullwork_jobs WHERE queue = ? AND held_until <= ? LIMIT {MAX_BATCH}"
    found, room = rows.take_batch(db.execute(sql, (queue, now)))
    revoked = [(job,) for job, state, _ in found if state != "scheduled"]
    db.executemany("UPDATE bullwork_jobs SET held_until = NULL WHERE key = ?", revoked)
    _give_turns(db, queue, [job for job, state, _ in found if state == "scheduled"], now, front=False)
    return len(found) == MAX_BATCH or room <= 0


def _give_turns(db: Connection, queue: int, jobs: Sequence[int], now: float, *, front: bool) -> None:
    if jobs:
        sql = f"UPDATE bullwork_jobs SET eta = ?, {GIVE_TURN} WHERE key IN (SELECT value FROM json_each(?))"
        db.execute(sql, (now, rows.as_json(jobs)))
        rows.make_pending(db, queue, jobs, front=front)


def _delete(db: Connection, queue: int, line: _Line) -> None:
    db.execute("DELETE FROM bullwork_lines WHERE key = ?", (line.key,))
    if line.has_keys:
        db.execute("DELETE FROM bullwork_line_keys WHERE line = ?", (line.key,))
    db.execute(
        "DELETE FROM bullwork_line_rules WHERE queue = ?1 AND grp = ?2 "
        "AND NOT EXISTS (SELECT 1 FROM bullwork_lines WHERE queue = ?1 AND grp = ?2)",
        (queue, line.group),
    )


def hold_newcomers(db: Connection, queue: int, want: int, now: float) -> tuple[int, bool]:
    """Puts new pending jobs in their line if that already holds jobs, so that they cannot overtake those.

    Returns how many of the next pending jobs may be delivered, up to `want`, and whether it stopped short.
    """
    find, free, room = _finder(db, queue), 0, MAX_BATCH_BYTES
    places: list[_Joining] = []
    joined: dict[int, _Line] = {}
    sql = (
        f"SELECT key, options, fair_key, started_at IS NULL AND turn IS NULL, {rows.SIZE} FROM bullwork_jobs "
        "WHERE queue = ? AND state = 'pending' ORDER BY rank, position"
    )
    with closing(db.execute(sql, (queue,))) as pending:
        for job, stored, fair_key, is_new, size in pending:
            if is_new and (options := read_options(stored)).line and (line := find(options.line)):
                places.append((job, line, line.next_place(), fair_key, options.expires_at, False))
                joined[line.key] = line
                room -= size
            else:
                free += 1
            if free == want or len(places) == MAX_BATCH or room <= 0:
                break
    _put_in_line(db, queue, places)
    for line in joined.values():
        line.save(db, now)
    return free, len(places) == MAX_BATCH or room <= 0


def attach_turns(db: Connection, queue: int, turns: Sequence[tuple[Message, str]]) -> None:
    """Sets each delivery's `turn` from the column of that name, which is given with it."""
    find = _finder(db, queue)
    for message, stored in turns:
        try:
            name, place = _decode_turn(stored)
        except (ValueError, TypeError):
            continue  # One damaged row must not stall its queue.
        message.turn = Turn(name, place, is_last=find(name) is None)


def rules(db: Connection, queue: int) -> list[tuple[str, str]]:
    return db.execute("SELECT grp, rule FROM bullwork_line_rules WHERE queue = ?", (queue,)).fetchall()


def record_rule(db: Connection, queue: int, group: str, rule: str) -> None:
    db.execute(
        "INSERT OR REPLACE INTO bullwork_line_rules SELECT ?1, ?2, ?3 "
        "WHERE EXISTS (SELECT 1 FROM bullwork_lines WHERE queue = ?1 AND grp = ?2)",
        (queue, group, rule),
    )


def reopen(db: Connection, queue: int, group: str, start: str, now: float) -> str | None:
    """Makes a slice of the group's lines due, from the name `start` on. Returns where the next slice starts."""
    sql = "SELECT key, name FROM bullwork_lines WHERE queue = ? AND grp = ? AND name >= ? ORDER BY name LIMIT ?"
    found = db.execute(sql, (queue, group, start, MAX_BATCH + 1)).fetchall()
    db.executemany(
        "UPDATE bullwork_lines SET deadline = min(deadline, ?1), due_at = min(due_at, ?1) WHERE key = ?2",
        [(now, key) for key, _ in found[:MAX_BATCH]],
    )
    return found[MAX_BATCH][1] if len(found) > MAX_BATCH else None
