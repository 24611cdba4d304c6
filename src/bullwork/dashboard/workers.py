"""The live workers, and what they have been running for longest."""

from __future__ import annotations

import time
from typing import Any

from bullwork import JobInfo, State
from bullwork.dashboard import views
from bullwork.dashboard.site import Site

_OF_EACH_QUEUE = 100
# After this many seconds, fewer jobs are read from each queue. No queue is left out, since any may hold the stuck job.
_TIME_BUDGET = 0.06
_OF_EACH_QUEUE_IN_A_HURRY = 4


async def workers(site: Site, *, jobs: bool = False) -> dict[str, Any]:
    if not jobs:
        return {"workers": await site.app.aworkers()}
    if not site.admin.has_store:
        return {"workers": await site.app.aworkers(), "jobs": None, "partial": True}
    running, partial = await _longest_running(site)
    # Read after the jobs, so that a job whose worker is missing here has really lost it.
    live = await site.app.aworkers()
    return {"workers": live, "jobs": await views.job_summaries(site, running), "partial": partial}


async def _longest_running(site: Site) -> tuple[list[JobInfo], bool]:
    running, partial = list[JobInfo](), False
    statuses = await site.admin.statuses(await site.queue_names())
    deadline = time.monotonic() + _TIME_BUDGET
    for status in statuses:
        if started := status.counts.get(State.STARTED):
            limit = _OF_EACH_QUEUE if time.monotonic() < deadline else _OF_EACH_QUEUE_IN_A_HURRY
            running += (some := await site.app.queue(status.name).alongest_running(limit=limit))
            partial = partial or len(some) < started
    return sorted(running, key=lambda job: views.seconds(job.started_at) or time.time()), partial
