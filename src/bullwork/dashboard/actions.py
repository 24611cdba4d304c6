"""The API's POST calls. Each keyword parameter is a member of the JSON body."""

from __future__ import annotations

from typing import Any

import msgspec

from bullwork import InvalidOption
from bullwork.dashboard.replies import Refusal
from bullwork.dashboard.site import Site
from bullwork.errors import did_you_mean

_NO_ARGUMENTS: dict[str, Any] = {}


async def enqueue(
    site: Site,
    *,
    task: str,
    data: Any = _NO_ARGUMENTS,
    queue: str | None = None,
    countdown: float | None = None,
    priority: int | None = None,
    force: bool = False,
) -> dict[str, Any]:
    known = site.app.tasks
    if known and task.strip() not in known and not force:
        raise Refusal(400, "unknown_task", f"The app has no task {task!r}.{did_you_mean(task[:200], known)}")
    job = await site.app.asend(task, data, queue=queue, countdown=countdown, priority=priority)
    return {"id": job.id, "queue": job.queue}


async def retry(site: Site, *, id: str, queue: str | None = None) -> dict[str, Any]:
    """A dead letter runs again as itself. Any other finished job is copied here, where its data is unmasked."""
    job = await site.find_job(id, queue)
    if job.dead_letter_queue is not None:
        if not await site.app.areplay_dead_letters(job.id, queue=job.queue):
            raise Refusal(409, "conflict", "The job was replayed or deleted a moment ago.")
        return {"id": job.id, "queue": job.queue}
    if not job.state.is_final:
        raise Refusal(409, "conflict", f"The job has not finished: its state is {job.state}.")
    if (data := await site.admin.stored_data(job)) is None:
        raise Refusal(409, "conflict", "The job is no longer stored, so there is no data to run it with.")
    copy = await site.app.asend(
        job.task,
        msgspec.Raw(data),
        queue=job.queue,
        priority=job.priority,
        fair_key=job.fair_key,
        order_key=job.order_key,
    )
    return {"id": copy.id, "queue": copy.queue}


async def revoke(site: Site, *, id: str, queue: str | None = None) -> dict[str, Any]:
    job = await site.find_job(id, queue)
    if not await site.app.job(job.id, job.queue).arevoke():
        raise Refusal(409, "conflict", "The job had already finished.")
    return {"id": job.id, "queue": job.queue}


async def run_now(site: Site, *, id: str, queue: str | None = None) -> dict[str, Any]:
    job = await site.find_job(id, queue)
    if not await site.app.job(job.id, job.queue).arun_now():
        raise Refusal(409, "conflict", "The job is not waiting for a later time.")
    return {"id": job.id, "queue": job.queue}


async def pause(site: Site, *, queue: str) -> dict[str, Any]:
    await site.app.queue(await _existing(site, queue)).apause()
    return {"paused": True}


async def resume(site: Site, *, queue: str) -> dict[str, Any]:
    await site.app.queue(await _existing(site, queue)).aresume()
    return {"paused": False}


async def purge(site: Site, *, queue: str) -> dict[str, Any]:
    return {"count": await site.app.queue(await _existing(site, queue)).apurge()}


async def replay_dead(site: Site, *, queue: str, ids: list[str] | None = None, all: bool = False) -> dict[str, Any]:
    return {"count": await site.app.areplay_dead_letters(_chosen(ids, all), queue=await _existing(site, queue))}


async def delete_dead(site: Site, *, queue: str, ids: list[str] | None = None, all: bool = False) -> dict[str, Any]:
    return {"count": await site.app.adelete_dead_letters(_chosen(ids, all), queue=await _existing(site, queue))}


async def drain(site: Site, *, id: str) -> dict[str, Any]:
    if not any(id.strip() in (worker.id, worker.holder) for worker in await site.app.aworkers()):
        raise Refusal(404, "not_found", f"No live worker is called {id!r}.")
    await site.app.adrain_worker(id.strip())
    return {"draining": True}


def _chosen(ids: list[str] | None, all: bool) -> list[str] | None:
    if (ids is not None) == all:
        raise InvalidOption('Give either "ids" or "all": true.')
    return ids


async def _existing(site: Site, queue: str) -> str:
    """Pausing a misspelt queue would report success, and leave the real one running."""
    name = site.app.queue(queue).name
    if (hint := await site.admin.queue_hint(name)) is not None:
        raise Refusal(404, "not_found", f"There is no queue {name!r}.{hint}")
    return name
