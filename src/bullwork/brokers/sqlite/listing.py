"""Pages of a queue's jobs."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, closing
from sqlite3 import Connection
from typing import Any

import msgspec

from bullwork.brokers.contracts import Page
from bullwork.brokers.sqlite import rows
from bullwork.errors import InvalidOption
from bullwork.model.message import Record, State

_MAX_SCAN = 20_000
_MAX_PAGE_BYTES = 2 * 1024 * 1024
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
    newest_first = state.is_final or state is State.STARTED
    start = (-1, 1e300 if newest_first else -1e300, 0)
    try:
        after = msgspec.json.decode(cursor, type=tuple[int, float, int]) if cursor else start
    except msgspec.DecodeError:
        raise InvalidOption(f"{cursor!r} is not a cursor. Use the one that the last page gave.") from None
    with ExitStack() as scans:

        def scan(rest: str, *values: object) -> Iterator[Any]:
            return scans.enter_context(closing(db.execute(f"{_SCAN} {rest}", (queue[0], state.value, *values))))

        found: Iterator[Any]
        if newest_first:
            # Jobs that are kept for different times have different ranks, and each rank is in order by itself.
            older = "AND rank = ? AND (position, key) < (?, ?) ORDER BY position DESC, key DESC"
            ranks = rows.ranks(db, queue[0], state) if only_rank is None else [only_rank]
            by_rank = [scan(older, rank, *after[1:]) for rank in ranks]
            found = heapq.merge(*by_rank, key=lambda row: row[2:], reverse=True)
        else:
            found = scan("AND (rank, position, key) > (?, ?, ?) ORDER BY rank, position, key", *after)
        page, size = Page[Record]([]), 0
        for scanned, (name, *place) in enumerate(found):
            if len(page.items) == limit or scanned == _MAX_SCAN or size > _MAX_PAGE_BYTES:
                page.cursor = rows.json_list(after)
                break
            after = tuple(place)
            if task in (None, name):
                [row] = db.execute(f"SELECT {rows.RECORD} FROM bullwork_jobs WHERE key = ?", (place[2],)).fetchall()
                page.items.append(rows.to_record(db, queue[1], row))
                size += rows.bytes_in(row)
        return page
