"""Reading whole jobs, by id and by the page."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Brief, Page
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.statements import unescaped
from bullwork.brokers.sql import paging
from bullwork.brokers.sql.rows import to_record
from bullwork.model.message import Record, State

_MOST_SCANNED = 2000


async def records(client: Client, queue: str, ids: Sequence[str]) -> list[Record | None]:
    prefix = client.queue(queue).prefix
    rows = {unescaped(row[0]): row for row in await client.call("records", [prefix + id for id in ids])}
    return [to_record(queue, rows[id]) if id in rows else None for id in ids]


async def page(
    client: Client, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = (),
    *, only_dead: bool = False,
) -> Page[Record]:  # fmt: skip
    def take(row: Any) -> int:
        ids.append(row[-2])
        return int(row[-1])

    ids: list[str] = []
    most = _MOST_SCANNED if tasks else min(max(limit, 1), _MOST_SCANNED)
    after = paging.start_of(state, cursor)
    found = await client.call("scan_jobs", client.queue(queue).number, state, after, most + 1, only_dead)
    following = paging.fill_page(found, take, limit, tasks, most)
    # A job may have moved on between the two calls.
    read = await records(client, queue, ids) if ids else []
    return Page([record for record in read if record is not None and record.state is state], following)


async def briefs(client: Client, queue: str, state: State, cursor: str | None, limit: int) -> Page[Brief]:
    after = paging.start_of(state, cursor)
    found = await client.call("brief_jobs", client.queue(queue).number, state, after, limit + 1, MAX_BATCH_BYTES)
    page = paging.brief_page(found, limit)
    for job in page.items:
        job.id, job.task = unescaped(job.id), unescaped(job.task)
    return page
