"""Dead letters in groups, one bounded slice at a time. The caller merges slices by their groups' keys."""

from __future__ import annotations

import asyncio
import re
import time
from typing import Any

from bullwork import ErrorInfo, JobInfo
from bullwork.dashboard import views
from bullwork.dashboard.masking import Masker
from bullwork.dashboard.site import TIME_BUDGET, Site

_Groups = dict[tuple[str, str, str], dict[str, Any]]

_PAGE, _MOST = 200, 2000
_NO_ERROR = ErrorInfo("Error", "no reason was stored")
# Ids, addresses and amounts differ between jobs that fail in the same way. An HTTP status tells two ways apart.
_VARYING = re.compile(r"(?<![\w.@+-])(?![1-5]\d\d(?: [A-Z]|$))(?=[\w.+-]*[\d@])[\w.@+-]*\w")


async def groups(site: Site, *, queue: str, cursor: str | None = None) -> dict[str, Any]:
    deadline = time.monotonic() + TIME_BUDGET
    found: _Groups = {}
    scanned = 0
    while True:
        page = await site.app.queue(queue).adead_letters(limit=_PAGE, cursor=cursor)
        await asyncio.to_thread(_add_to_groups, found, page, site.masker)
        scanned, cursor = scanned + len(page), page.cursor
        if cursor is None or scanned >= _MOST or time.monotonic() > deadline:
            return {"groups": sorted(found.values(), key=lambda group: -len(group["ids"])), "cursor": cursor}


def _add_to_groups(found: _Groups, page: list[JobInfo], masker: Masker) -> None:
    for job in page:
        error = job.error or _NO_ERROR
        message = views.mask_of(job, masker).text(error.message, 200)
        key = (job.task[:500], error.type[:200], pattern_of(message))
        if key not in found:
            found[key] = {
                **dict(zip(("task", "type", "pattern"), key, strict=True)),
                "newest": views.job_summary(job, masker),
                "ids": [],
            }
        found[key]["ids"].append(job.id)
        found[key]["oldest_at"] = views.seconds(job.finished_at)


def pattern_of(message: str) -> str:
    return _VARYING.sub("#", message.partition("\n")[0])
