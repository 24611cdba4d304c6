"""The API's calls for dead letters in bulk.

Each group comes with a `seen` token, which stands for exactly the failures that were counted. An action counts again,
and goes ahead only if it finds those same failures. Any that have joined the group since are left alone.
"""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any

from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from bullwork import BullworkError, DeadLetterGroup, ErrorInfo, InvalidOption, JobConflict
from bullwork.admin.dead_groups import Grouping
from bullwork.admin.dead_letters import Selection
from bullwork.dashboard import views
from bullwork.dashboard.job_masks import JobMasks
from bullwork.dashboard.replies import Refusal, error_reply, json_reply
from bullwork.dashboard.site import Site
from bullwork.model.message import NO_ERROR, Record
from bullwork.model.plain import plain

_BETWEEN_REPORTS = 0.5
_MOST_SHOWN = 200
_SAMPLES = 10
_SEARCHED_TEXT = 4000


class _Count:
    """Groups the dead letters a page at a time. Their messages are masked first, so narrowing reveals no secret."""

    def __init__(self, site: Site, queue: str | None, error: str | None, *, masks: bool = True) -> None:
        self._site = site
        self._masks = masks
        self._matches = Selection(site.app, error=error).matches_error
        self._pages = Selection(site.app, queue=queue).pages()
        self._grouping = Grouping(site.app)
        self._waiting: list[Record] = []
        self.read = 0

    async def advance(self) -> list[DeadLetterGroup] | None:
        """Reads on for about half a second. Returns the groups once it has read everything, and None until then."""
        deadline = time.monotonic() + _BETWEEN_REPORTS
        while True:
            if not self._waiting:
                if (page := await anext(self._pages, None)) is None:
                    return await asyncio.to_thread(self._grouping.groups)
                self.read, self._waiting = self.read + page[0], page[1]
            keys = [(record.message.queue, record.message.id) for record in self._waiting]
            masks = await JobMasks.read(self._site, keys) if self._masks else None
            self._waiting = await asyncio.to_thread(self._add, self._waiting, masks)
            if time.monotonic() >= deadline:
                return None

    def _add(self, records: list[Record], masks: JobMasks | None) -> list[Record]:
        """Adds the records to their groups. Returns those that must wait, because their histories are still unread."""
        left = []
        for record in records:
            message, error = record.message, record.error or NO_ERROR
            if masks is not None:
                if (key := (message.queue, message.id)) in masks.unread:
                    left.append(record)
                    continue
                data, progress = plain(message.data), plain(record.progress)
                mask = masks.of(key, data=data, headers=message.options.headers, progress=progress)
                error = ErrorInfo(error.type, mask.text(error.message, _SEARCHED_TEXT), error.traceback)
            if self._matches(error):
                self._grouping.add(record, error)
        return left


async def groups(site: Site, *, queue: str | None = None, error: str | None = None) -> Response:
    """A long count is sent as it goes on. The reply then starts with `progress`, which grows by a number at a time."""

    async def parts() -> AsyncIterator[bytes]:
        yield b'{"progress":[%d' % count.read
        try:
            while (found := await count.advance()) is None:
                if site.closing:
                    return
                yield b",%d" % count.read
            rest = await _listing(site, count.read, found)
        except BullworkError as problem:
            rest = error_reply(problem)
        yield b"]," + bytes(rest.body).removeprefix(b"{")

    count = _Count(site, queue, error)
    if (found := await count.advance()) is not None:
        return await _listing(site, count.read, found)
    return StreamingResponse(parts(), headers={"x-accel-buffering": "no"}, media_type="application/json")


async def replay(
    site: Site,
    *,
    queue: str | None = None,
    error: str | None = None,
    seen: list[str] | None = None,
    ids: list[str] | None = None,
    all: bool = False,
) -> dict[str, Any]:
    chosen = await _chosen(site, queue, error, seen, ids, all)
    return _outcome(await site.app.areplay_dead_letters(chosen, queue=queue), chosen, "replayed")


async def delete(
    site: Site,
    *,
    queue: str | None = None,
    error: str | None = None,
    seen: list[str] | None = None,
    ids: list[str] | None = None,
    all: bool = False,
) -> dict[str, Any]:
    chosen = await _chosen(site, queue, error, seen, ids, all)
    return _outcome(await site.app.adelete_dead_letters(chosen, queue=queue), chosen, "deleted")


async def _chosen(
    site: Site, queue: str | None, error: str | None, seen: list[str] | None, ids: list[str] | None, all: bool
) -> list[DeadLetterGroup] | list[str] | None:
    if (seen is not None) + (ids is not None) + all != 1:
        raise InvalidOption('Give one of "seen", "ids" and "all": true.')
    if seen is None and (queue is None or error is not None):
        raise InvalidOption('With "ids" or "all", give "queue" and no "error".')
    if queue is not None:
        await site.existing_queue(queue)
    if seen is None:
        return ids
    count = _Count(site, queue, error, masks=error is not None)
    while (found := await count.advance()) is None:
        pass
    return await asyncio.to_thread(_as_seen, found, seen)


def _as_seen(found: list[DeadLetterGroup], tokens: list[str]) -> list[DeadLetterGroup]:
    by_id, chosen, expected, left = {group.id: group for group in found}, [], 0, 0
    for token in dict.fromkeys(tokens):
        try:
            id, count, latest, _ = token.split("/")
            expected, until = expected + int(count), float(latest)
        except ValueError:
            raise InvalidOption(f"{token[:200]!r} is not the `seen` of a group.") from None
        if group := by_id.get(id):
            members = {job: failed_at for job, failed_at in group.members.items() if failed_at <= until}
            left += len(members)
            if members and _token(id, members) == token:
                chosen.append(replace(group, members=members, count=len(members)))
    if len(chosen) < len(set(tokens)):
        gone = f"{expected - left:,} of these {expected:,} have been replayed or deleted" if left < expected else ""
        raise JobConflict(f"Nothing was done, because {gone or 'these have changed'} since they were counted.")
    return chosen


def _token(id: str, members: dict[str, float]) -> str:
    digest = hashlib.sha256(ascii(members).encode()).hexdigest()[:16]
    return f"{id}/{len(members)}/{max(members.values())!r}/{digest}"


def _outcome(count: int, chosen: list[DeadLetterGroup] | list[str] | None, done: str) -> dict[str, Any]:
    expected = sum(each.count for each in chosen or () if isinstance(each, DeadLetterGroup))
    if count < expected:
        text = f"Only {count:,} of {expected:,} were {done}. The others changed just now, and were left alone."
        raise Refusal(409, "conflict", text, count=count)
    return {"count": count}


async def _listing(site: Site, read: int, found: list[DeadLetterGroup]) -> Response:
    masks = await JobMasks.read(site, [(group.queue, group.newest.id) for group in found[:_MOST_SHOWN]])
    return await asyncio.to_thread(_reply, read, found, masks)


def _reply(read: int, found: list[DeadLetterGroup], masks: JobMasks) -> Response:
    tokens = [_token(group.id, group.members) for group in found]
    shown = [_view(each, masks) | {"seen": [token]} for each, token in zip(found[:_MOST_SHOWN], tokens, strict=False)]
    count, steps = sum(group.count for group in found), sum(group.workflow_steps for group in found)
    return json_reply({"read": read, "count": count, "workflow_steps": steps, "groups": shown, "seen": tokens})


def _view(group: DeadLetterGroup, masks: JobMasks) -> dict[str, Any]:
    return {
        "id": group.id,
        "queue": group.queue,
        "task": group.task[:500],
        "type": group.error_type[:200],
        # This is masked too, because an error's message may quote a traceback and be mistaken for a frame.
        "raised_at": views.mask_of(group.newest, masks).text(group.raised_at, 300),
        "count": group.count,
        "messages": group.messages,
        "workflow_steps": group.workflow_steps,
        "oldest_at": views.seconds(group.first_failed_at),
        "newest": views.job_summary(group.newest, masks),
        "newest_ids": list(islice(reversed(group.members), _SAMPLES)),
    }
