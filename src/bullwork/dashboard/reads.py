"""The API's GET calls. Each keyword parameter is a query parameter."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import msgspec

from bullwork import JobInfo, State, Task, Unsupported
from bullwork import stats as statistics
from bullwork.dashboard import keys, views
from bullwork.dashboard.site import TIME_BUDGET, Site

_RUNNING_PAGE = 100


async def meta(site: Site) -> dict[str, Any]:
    """Reads nothing from the broker, so the page can load while that is down."""
    await site.import_tasks()
    app = site.app
    return {
        "broker": site.admin.label,
        "namespace": app.namespace,
        "default_queue": app.default_queue,
        "read_only": site.read_only,
        "has_store": site.admin.has_store,
        "lists_in_order": site.admin.can_list_jobs,
        "tasks": [
            {
                "name": name,
                "queue": app.queue_of(task),
                "parameters": _required_parameters(task),
            }
            for name, task in sorted(app.tasks.items())
            if name == task.name
        ],
    }


async def queues(site: Site) -> dict[str, Any]:
    statuses = await site.admin.statuses(await site.queue_names())
    return {"now": time.time(), "queues": statuses, "unusable": site.unusable_names()}


async def stats(site: Site, *, window: str = "hour", queue: str | None = None) -> dict[str, Any]:
    span: Any = window
    series = await statistics.aseries(site.app, span, queue=queue)
    return {
        "step": series.step,
        "points": series.points,
        "tasks": await statistics.atasks(site.app, span, queue=queue),
        "tasks_since": statistics.tasks_since(span, series.points[-1].start),
    }


async def job(site: Site, *, id: str, queue: str | None = None) -> dict[str, Any]:
    info = await site.find_job(id, queue)
    logs = await site.admin.logs(info)
    detail = await asyncio.to_thread(views.job_detail, info, logs, site.masker)
    detail["options"] |= await keys.masked(site, info)
    holders = {each.holder: each.id for each in await site.app.aworkers()} if info.holder else {}
    return detail | {"worker": holders.get(info.holder or "")}


async def workers(site: Site, *, jobs: bool = False) -> dict[str, Any]:
    live = [msgspec.structs.asdict(each) for each in await site.app.aworkers()]
    if not jobs:
        return {"workers": live}
    try:
        running, partial = await _running_jobs(site)
    except Unsupported:
        return {"workers": live, "jobs": None, "partial": True}
    return {"workers": live, "jobs": await views.job_summaries(running, site.masker), "partial": partial}


def _required_parameters(task: Task[..., Any]) -> list[str] | None:
    return None if task.options.raw else list(task.parameters.interface.required)


async def _running_jobs(site: Site) -> tuple[list[JobInfo], bool]:
    """The first page of each queue, for as long as the time budget lasts."""
    names, running, partial = await site.queue_names(), list[JobInfo](), False
    deadline = time.monotonic() + TIME_BUDGET
    for name in names:
        if time.monotonic() > deadline:
            return running, True
        page = await site.app.queue(name).ajobs(State.STARTED, limit=_RUNNING_PAGE)
        running += page
        partial = partial or page.cursor is not None
    return running, partial
