"""The API's listing and search of jobs. A search looks at a job only as its own page shows it."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from bullwork import ErrorInfo, JobInfo
from bullwork.dashboard import views
from bullwork.dashboard.masking import Masker
from bullwork.dashboard.site import Site
from bullwork.support import checks

_MOST_LISTED = 200
# A count and not a time, so that where a reply ends says nothing of what the jobs hold.
_SCANNED_IN_A_CALL = 5000


async def jobs(
    site: Site,
    *,
    q: str = "",
    queue: str | None = None,
    state: str | None = None,
    task: str | None = None,
    workflow: str | None = None,
    since: datetime | None = None,
    retried: bool = False,
    limit: int = 50,
    cursor: str | None = None,
) -> dict[str, Any]:
    page = await site.app.afind_jobs(
        # A star would match both the mask and a secret that has one.
        q.replace("*", " "),
        queue=queue or await site.queue_names(),
        state=state,
        task=[task] if task else None,
        workflow=workflow,
        since=since,
        retried=retried,
        limit=checks.count("limit", limit, least=1, most=_MOST_LISTED),
        scan_limit=_SCANNED_IN_A_CALL,
        cursor=cursor,
        redact=redactor(site.masker),
        is_secret=site.masker.is_secret,
    )
    found = await views.job_summaries(page, site.masker)
    return {"jobs": found, "cursor": page.cursor, "scanned": page.scanned, "full": page.is_full}


def redactor(masker: Masker) -> Callable[[JobInfo], JobInfo]:
    def redact(job: JobInfo) -> JobInfo:
        # Tracebacks are not searched, and take the longest to mask.
        brief = replace(job, attempts=(), error=job.error and replace(job.error, traceback=""))
        shown = views.job_detail(brief, [], masker)
        return replace(job, data=shown["data"], error=shown["error"] and ErrorInfo(**shown["error"]))

    return redact
