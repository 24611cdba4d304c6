"""The API's calls for workflows."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bullwork import JobConflict, JobInfo, JobNotFound, State
from bullwork.admin.workflows import Members, Source, overview
from bullwork.dashboard import views
from bullwork.dashboard.job_masks import JobMasks
from bullwork.dashboard.site import Site
from bullwork.support import checks

if TYPE_CHECKING:
    from bullwork.workflow import StepInfo

_MOST_LISTED = 200
_MOST_STEPS = 120
_MOST_FAILED = 20
_MOST_RESULTS, _RESULT_ROOM = 100, 50_000


async def listing(
    site: Site, *, state: str | None = None, match: str = "", limit: int = 50, cursor: str | None = None
) -> dict[str, Any]:
    limit = checks.count("limit", limit, least=1, most=_MOST_LISTED)
    page = await site.app.aworkflows(state=state, match=match, limit=limit, cursor=cursor)
    return {"workflows": list(map(views.snapshot, page)), "cursor": page.cursor, "partial": page.cursor is not None}


async def workflow(site: Site, *, id: str) -> dict[str, Any]:
    id = site.app.workflow(id).id
    info, graph, failed, result = await overview(site.app, id, most_steps=_MOST_STEPS, most_results=_MOST_RESULTS)
    failures = await views.job_summaries(site, await _jobs_of(site, failed[:_MOST_FAILED]))
    dead = [ended for step in failed if info.is_open and (ended := _dead_since(step))]
    return views.snapshot(info) | views.snapshot(graph) | {
        "steps": list(map(views.snapshot, graph.steps)),
        "cause": next((job for job in failures if job["id"] == info.failed_job), None),
        "failures": failures,
        "more_failures": len(failed) - len(failures),
        "retry": {"count": len(dead), "until": max(dead)} if dead else None,
        "result": None if result is None else await _result(site, result),
    }  # fmt: skip


async def retry(site: Site, *, id: str, count: int, until: float) -> dict[str, Any]:
    """Retries the `count` steps that had failed by the time `until`. If one of them has run again since, it has ended
    later or not at all, so the count differs and nothing is retried."""
    handle = site.app.workflow(id)
    seen = [step for step in await handle.afailed_steps() if (ended := _dead_since(step)) and ended <= until]
    if len(seen) != count or not (retried := await handle.aretry(seen)):
        raise JobConflict("The workflow has changed since it was shown, so nothing was retried.")
    return {"id": id, "count": retried}


async def revoke(site: Site, *, id: str, state: State | None = None) -> dict[str, Any]:
    handle = site.app.workflow(id)
    if state is not None and (now := (await handle.ainfo()).state) is not state:
        raise JobConflict(f"The workflow was not revoked: its state has changed from {state} to {now}.")
    if not await handle.arevoke():
        raise JobConflict("The workflow had already ended.")
    return {"id": id}


def _dead_since(step: StepInfo) -> float | None:
    return views.seconds(step.finished_at) if step.dead_letter_queue else None


async def _jobs_of(site: Site, steps: list[StepInfo]) -> list[JobInfo]:
    jobs = []
    for step in steps:
        with suppress(JobNotFound):
            jobs.append(await site.app.job(step.id, step.queue).ainfo())
    return jobs


async def _result(site: Site, source: Source) -> dict[str, Any]:
    masks = await JobMasks.read(site, [(job.queue, job.id) for job in _jobs_in(source)])
    value, shortened = await asyncio.to_thread(_masked_result, source, masks, _RESULT_ROOM)
    return {"value": value, "shortened": shortened}


def _jobs_in(source: Source) -> list[JobInfo]:
    return [job for each in source.first for job in _jobs_in(each)] if isinstance(source, Members) else [source]


def _masked_result(source: Source, masks: JobMasks, room: int) -> tuple[Any, bool]:
    """Each member's value goes through the mask of its own job, which knows the secrets that it may repeat."""
    if isinstance(source, Members):
        members = [_masked_result(each, masks, room // len(source.first)) for each in source.first]
        rest = [f"… {source.omitted:,} more"] if source.omitted else []
        return [value for value, _ in members] + rest, bool(rest) or any(shortened for _, shortened in members)
    if source.state is not State.SUCCESS:
        return {"task": source.task, "state": source.state, "error": source.error and source.error.type[:200]}, False
    if (source.queue, source.id) in masks.unread:
        return "…", True
    value = views.as_plain_value(source.value)
    mask = views.mask_of(source, masks, value)
    return mask.value(value, room), mask.shortened
