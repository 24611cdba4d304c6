"""Where a page of jobs starts and ends. A job's place in a listing is its rank, its position and a tie-breaker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Brief, Page
from bullwork.brokers.sql.rows import error_text
from bullwork.errors import bad_cursor
from bullwork.model.message import State

_MAX_PAGE_BYTES = 2 * 1024 * 1024


def is_newest_first(state: State) -> bool:
    return state.is_final or state is State.STARTED


def start_of(state: State, cursor: str | None) -> tuple[int, float, int]:
    """The place that the page follows."""
    if not cursor:
        return -1, 1e300 if is_newest_first(state) else -1e300, 0
    try:
        return msgspec.json.decode(cursor, type=tuple[int, float, int])
    except msgspec.DecodeError:
        raise bad_cursor(cursor) from None


def fill_page(
    found: Iterable[Sequence[Any]], take: Callable[[Any], int], limit: int, tasks: tuple[str, ...], most_scanned: int
) -> str | None:
    """Returns the next page's cursor. Each row starts with a job's task and place.

    `take` puts a row on the page, and returns the job's size in bytes.
    """
    taken = size = 0
    last: Sequence[Any] = ()
    for scanned, row in enumerate(found):
        if last and (taken >= limit or scanned == most_scanned or size > _MAX_PAGE_BYTES):
            return msgspec.json.encode(last[1:4]).decode()
        last = row
        if not tasks or row[0] in tasks:
            taken, size = taken + 1, size + take(row)
    return None


def brief_page(found: Iterable[Sequence[Any]], limit: int) -> Page[Brief]:
    """Each row has a job's task, place, id, data, ending and attempts. The page has a cursor if any row is left."""
    briefs: list[Brief] = []
    size = 0
    last: Sequence[Any] = ()
    for row in found:
        if len(briefs) == limit or size >= MAX_BATCH_BYTES:
            return Page(briefs, msgspec.json.encode(last[1:4]).decode())
        task, _, _, _, id, data, ending, history = last = row
        briefs.append(Brief(id, task, data, error_text(ending, history) if ending or history else ""))
        size += len(data) + len(ending or history or b"")
    return Page(briefs)
