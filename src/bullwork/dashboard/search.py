"""The API's listing and search of jobs. A search looks at a job only as its own page shows it."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from bullwork import ErrorInfo, JobInfo
from bullwork.admin.matching import Criteria
from bullwork.dashboard import views
from bullwork.dashboard.job_masks import JobMasks
from bullwork.dashboard.site import Site
from bullwork.model.definition import stored_names
from bullwork.support import checks
from bullwork.support.bridge import on_io_loop, run_blocking

_MOST_LISTED = 200
# This limit is a count and not a time, so that the point where a reply ends reveals nothing about secrets.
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
    # Stars are dropped. They would match the mask only for a secret that also has a star, and so reveal that it does.
    text = q.replace("*", " ")
    page = await site.app.afind_jobs(
        text,
        queue=queue or await site.queue_names(),
        state=state,
        task=stored_names(task, site.app.tasks) if task else None,
        workflow=workflow,
        since=since,
        retried=retried,
        limit=checks.count("limit", limit, least=1, most=_MOST_LISTED),
        scan_limit=_SCANNED_IN_A_CALL,
        cursor=cursor,
        redact=partial(_redacted, site, Criteria(text)),
        is_secret=site.masker.is_secret,
    )
    found = await views.job_summaries(site, page)
    return {"jobs": found, "cursor": page.cursor, "scanned": page.scanned, "full": page.is_full}


def _redacted(site: Site, criteria: Criteria, job: JobInfo) -> JobInfo:
    """The search calls this in a thread. Only an error can repeat a secret from the job's history, and reading that
    is a call on the store, so it is left until nothing else rules the job out."""
    shown = _as_shown(job, JobMasks(site.masker))
    if job.error is None or not criteria.matches_job(shown):
        return shown
    return _as_shown(job, run_blocking(on_io_loop(JobMasks.read(site, [(job.queue, job.id)]))))


def _as_shown(job: JobInfo, masks: JobMasks) -> JobInfo:
    # Tracebacks are not searched, and take the longest to mask.
    brief = replace(job, attempts=(), error=job.error and replace(job.error, traceback=""))
    shown = views.job_detail(brief, [], masks)
    return replace(job, data=shown["data"], error=shown["error"] and ErrorInfo(**shown["error"]))
