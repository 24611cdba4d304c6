"""Walks a queue's jobs for a search. Bull has lists, sorted sets and sets, and each resumes in its own way."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from bullwork.brokers.contracts import Brief, Page
from bullwork.brokers.redis.bull import javascript
from bullwork.brokers.redis.calls import run_on_queue
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.scripts import text
from bullwork.brokers.unordered import scan_unordered
from bullwork.errors import bad_cursor
from bullwork.model.message import State

_SETS = {
    State.PENDING: "bw:fair",
    State.SCHEDULED: "delayed",
    State.RETRY: "bw:retry",
    State.SUCCESS: "completed",
    State.FAILURE: "failed",
    State.REVOKED: "bw:revoked",
}
_Score = Annotated[str, msgspec.Meta(pattern=r"^-?(inf|[0-9]+(\.[0-9]+)?(e[+-]?[0-9]{1,2})?)$")]


class _Place(msgspec.Struct, omit_defaults=True):
    """At most one is set. Pending jobs are in the ready list and then in a sorted set."""

    ready: tuple[Annotated[int, msgspec.Meta(ge=1, le=2**32)], list[tuple[str, str, Literal[0, 1]]]] | None = None
    sorted: tuple[_Score, str] | None = None
    unordered: str | None = None


async def scan(client: Client, queue: str, state: State, cursor: str | None, limit: int) -> Page[Brief]:
    base, place = client.base(queue), _read_place(cursor)
    if state is State.STARTED or place.unordered:
        return await _scan_unordered(client, base, state, place.unordered, limit)
    if state is State.PENDING and not place.sorted:
        following, flat = await run_on_queue(client, "scan_ready", base, place.ready or False, limit)
        if following:
            return _page(flat, ready=following)
        if flat:
            has_fair_jobs = await client.call(base, ("EXISTS", base + _SETS[state]))
            return _page(flat, sorted=has_fair_jobs and ["-inf", ""])
    after = place.sorted or False
    if not (
        reply := await run_on_queue(client, "scan_sorted", base, state, _SETS[state], state.is_final, after, limit)
    ):
        return await _scan_unordered(client, base, state, None, limit)
    return _page(reply[1], sorted=reply[0])


async def _scan_unordered(client: Client, base: str, state: State, cursor: str | None, limit: int) -> Page[Brief]:
    async def read_ids(start: str | None, count: int) -> Page[str]:
        if state is State.STARTED:
            # Jobs leave this list anywhere, and it is only as long as the workers have slots.
            return Page([*map(text, await client.call(base, ("LRANGE", base + "active", 0, -1)))])
        following, ids = await client.call(base, ("SSCAN", base + _SETS[state], start or 0, "COUNT", count))
        return Page([*map(text, ids)], None if following == b"0" else text(following))

    async def read_briefs(ids: Sequence[str]) -> list[Brief | None]:
        return _briefs(await run_on_queue(client, "briefs", base, state, ids))

    page = await scan_unordered(read_ids, read_briefs, cursor, limit)
    return Page(page.items, _cursor(unordered=page.cursor))


def _page(flat: list[Any], **place: object) -> Page[Brief]:
    return Page([*filter(None, _briefs(flat))], _cursor(**place))


def _briefs(flat: list[Any]) -> list[Brief | None]:
    return [
        None if data is None else Brief(text(id), text(task), javascript.well_formed(data), text(error))
        for id, task, data, error in zip(flat[::4], flat[1::4], flat[2::4], flat[3::4], strict=True)
    ]


# Another client's job may have an id that is not UTF-8, which json can write and msgspec cannot.
def _cursor(**place: object) -> str | None:
    return json.dumps(place, default=text, separators=(",", ":")) if any(place.values()) else None


def _read_place(cursor: str | None) -> _Place:
    try:
        return msgspec.convert(json.loads(cursor or "{}"), _Place)
    except (ValueError, RecursionError):
        raise bad_cursor(cursor) from None
