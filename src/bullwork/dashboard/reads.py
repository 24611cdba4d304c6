"""The API's GET calls. Each keyword parameter is a query parameter."""

from __future__ import annotations

import asyncio
import time
from typing import Any

import msgspec

from bullwork import JobInfo, Task
from bullwork import stats as statistics
from bullwork.admin.alerts import find as find_alerts
from bullwork.dashboard import keys, views
from bullwork.dashboard.job_masks import JobMasks
from bullwork.dashboard.site import Site
from bullwork.model.options import TaskOptions

# The options of a task that a job's page shows. The queue and the keys are left out, because the job has its own.
_RUN_OPTIONS = (
    *("retries", "retry_on", "backoff", "time_limit", "soft_time_limit", "executor", "durable", "store_result"),
    *("rate_limit", "max_concurrency", "limit_key", "limit_group"),
)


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


async def queues(site: Site, *, alerts: bool = False) -> dict[str, Any]:
    statuses = await site.admin.statuses(await site.queue_names())
    reply = {"now": time.time(), "queues": statuses, "unusable": site.unusable_names()}
    # They are part of this call so that the queues are counted once, which is costly in a large SQLite file.
    return reply | {"alerts": await find_alerts(site.app, statuses, await site.app.aworkers())} if alerts else reply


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
    await site.import_tasks()
    info = await site.find_job(id, queue)
    logs = await site.admin.logs(info)
    masks = await JobMasks.read(site, [(info.queue, info.id)])
    detail = await asyncio.to_thread(views.job_detail, info, logs, masks)
    detail["options"] |= await keys.masked(site, info)
    holders = {each.holder: each.id for each in await site.app.aworkers()} if info.holder else {}
    waits = [] if info.state.is_final else await site.app.job(info.id, info.queue).awhy_waiting()
    detail["why_waiting"] = [
        {"kind": each.kind, "text": each.text, "until": views.seconds(each.until)} for each in waits
    ]
    return detail | {"worker": holders.get(info.holder or ""), "task_options": _task_options(site, info)}


def _task_options(site: Site, job: JobInfo) -> dict[str, Any]:
    """The options that the task sets in this process's code, except those that the job overrides."""
    if (task := site.app.tasks.get(job.task)) is None:
        return {}
    defaults, found = TaskOptions(), {}
    for name in _RUN_OPTIONS:
        if name not in job.options and (value := getattr(task.options, name)) != getattr(defaults, name):
            found[name] = msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value
    if "retry_on" in found:
        found["retry_on"] = ", ".join(each.__name__ for each in task.options.retry_on)
    return found


def _required_parameters(task: Task[..., Any]) -> list[str] | None:
    return None if task.options.raw else list(task.parameters.interface.required)
