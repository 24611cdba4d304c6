"""Pages of a queue's jobs."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, closing
from sqlite3 import Connection
from typing import Any

from bullwork.brokers.contracts import Page
from bullwork.brokers.sql import paging
from bullwork.brokers.sqlite import rows
from bullwork.model.message import Record, State

_MAX_SCAN = 20_000
_SCAN = "SELECT task, rank, position, key FROM bullwork_jobs WHERE queue = ? AND state = ?"


def page(
    db: Connection,
    queue: tuple[int, str],
    state: State,
    cursor: str | None,
    limit: int,
    *,
    task: str | None = None,
    only_rank: int | None = None,
) -> Page[Record]:
    def take(found: Any) -> int:
        [row] = db.execute(f"SELECT {rows.RECORD} FROM bullwork_jobs WHERE key = ?", (found[-1],)).fetchall()
        records.append(rows.read_record(db, queue[1], row))
        return rows.bytes_in(row)

    records: list[Record] = []
    after = paging.start_of(state, cursor)
    with ExitStack() as scans:

        def scan(rest: str, *values: object) -> Iterator[Any]:
            return scans.enter_context(closing(db.execute(f"{_SCAN} {rest}", (queue[0], state.value, *values))))

        found: Iterator[Any]
        if paging.is_newest_first(state):
            # Jobs that are kept for different times have different ranks, and each rank is in order by itself.
            older = "AND rank = ? AND (position, key) < (?, ?) ORDER BY position DESC, key DESC"
            ranks = rows.ranks(db, queue[0], state) if only_rank is None else [only_rank]
            by_rank = [scan(older, rank, *after[1:]) for rank in ranks]
            found = heapq.merge(*by_rank, key=lambda row: row[2:], reverse=True)
        else:
            found = scan("AND (rank, position, key) > (?, ?, ?) ORDER BY rank, position, key", *after)
        return Page(records, paging.fill_page(found, take, limit, task, _MAX_SCAN))
