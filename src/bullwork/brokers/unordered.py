"""`Jobs.scan` over ids that come in no order, in slices whose size the store chooses."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Brief, Page
from bullwork.brokers.contracts.batches import next_count
from bullwork.errors import bad_cursor

# A cursor has to fit in a URL.
_MOST_CARRIED = 16


class _Place(msgspec.Struct, array_like=True):
    #: The store's cursor.
    start: str | None = None
    #: The ids that are left of the slice before `start`. That slice is not simply read again, because it would then
    #: reach further if jobs had left it, and repeat jobs of the next slice.
    carried: list[str] = []
    #: If too many ids were left to carry, the slice at `start` is read again with this count, skipping up to `taken`.
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH)] = 0
    taken: str = ""


async def scan_unordered(
    read_ids: Callable[[str | None, int], Awaitable[Page[str]]],
    read_briefs: Callable[[Sequence[str]], Awaitable[list[Brief | None]]],
    cursor: str | None,
    limit: int,
) -> Page[Brief]:
    """`read_briefs` may answer for only the first of its ids."""
    try:
        place = msgspec.convert(json.loads(cursor or "[]"), _Place)
    except (ValueError, RecursionError):
        raise bad_cursor(cursor) from None
    asked = place.count or limit
    page = Page(place.carried, place.start) if place.carried else await read_ids(place.start, asked)
    ids = sorted(id for id in set(page.items) if id > place.taken)
    briefs: list[Brief] = []
    done, size, count = 0, 0, 4
    while size < MAX_BATCH_BYTES and (some := ids[done : min(done + count, limit)]):
        found = await read_briefs(some)
        sizes = [len(job.data) + len(job.error) for job in found if job]
        briefs += filter(None, found)
        done, size, count = done + len(found), size + sum(sizes), next_count(count, max(sizes, default=0))
    if not (rest := ids[done:]) and page.cursor is None:
        return Page(briefs)
    following = (
        _Place(page.cursor, rest) if len(rest) <= _MOST_CARRIED else _Place(place.start, [], asked, ids[done - 1])
    )
    # Another client may have stored an id that is not UTF-8, which json can write and msgspec cannot.
    return Page(briefs, json.dumps(msgspec.structs.astuple(following)))
