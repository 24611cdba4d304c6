"""Pages of a queue's jobs."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from sqlite3 import Connection
from typing import Any

from bullwork.brokers.contracts import Brief, Page
from bullwork.brokers.sql import paging
from bullwork.brokers.sqlite import payloads, rows
from bullwork.model.message import Record, State

_MAX_SCAN = 20_000
_PLACE = "task, rank, position, key"
_ONE_RECORD = f"SELECT {rows.RECORD} FROM bullwork_jobs WHERE key = ?"
_BRIEF = (
    f"CAST(task AS TEXT), rank, position, key, id, {payloads.DATA}, CAST(ending AS BLOB), "
    "CASE WHEN state NOT IN ('success', 'failure', 'revoked') THEN CAST(history AS BLOB) END"
)


def page(
    db: Connection,
    queue: tuple[int, str],
    state: State,
    cursor: str | None,
    limit: int,
    *,
    tasks: tuple[str, ...] = (),
    only_rank: int | None = None,
) -> Page[Record]:
    def take(found: Any) -> int:
        row = found[4:] or db.execute(_ONE_RECORD, (found[3],)).fetchall()[0]
        records.append(rows.read_record(db, queue[1], row))
        return rows.bytes_in(row)

    records: list[Record] = []
    # A listing of certain tasks skips many rows, so it reads a whole row only when the task matches.
    columns = _PLACE if tasks else f"{_PLACE}, {rows.RECORD}"
    with _in_order(db, queue[0], state, cursor, columns, only_rank) as found:
        return Page(records, paging.fill_page(found, take, limit, tasks, _MAX_SCAN))


def briefs(db: Connection, queue: int, state: State, cursor: str | None, limit: int) -> Page[Brief]:
    with _in_order(db, queue, state, cursor, _BRIEF) as found:
        return paging.brief_page(found, limit)


@contextmanager
def _in_order(
    db: Connection, queue: int, state: State, cursor: str | None, columns: str, only_rank: int | None = None
) -> Iterator[Iterator[Any]]:
    """The rows that follow the cursor. They are read only as they are asked for."""
    after = paging.start_of(state, cursor)
    with ExitStack() as scans:

        def scan(rest: str, *values: object) -> Iterator[Any]:
            sql = f"SELECT {columns} FROM bullwork_jobs WHERE queue = ? AND state = ? {rest}"
            return scans.enter_context(closing(db.execute(sql, (queue, state.value, *values))))

        if paging.is_newest_first(state):
            # Jobs that are kept for different times have different ranks, and each rank is in order by itself.
            older = "AND rank = ? AND (position, key) < (?, ?) ORDER BY position DESC, key DESC"
            ranks = rows.ranks(db, queue, state) if only_rank is None else [only_rank]
            by_rank = [scan(older, rank, *after[1:]) for rank in ranks]
            yield iter(heapq.merge(*by_rank, key=lambda row: row[2:4], reverse=True))
        else:
            yield scan("AND (rank, position, key) > (?, ?, ?) ORDER BY rank, position, key", *after)
