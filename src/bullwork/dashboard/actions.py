"""The API's POST calls. Each keyword parameter is a member of the JSON body."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.structs import replace

from bullwork import JobConflict, JobInfo, JobNotFound, State
from bullwork.admin import Backlog
from bullwork.client.changes import changed, require_unchanged
from bullwork.dashboard.replies import Refusal
from bullwork.dashboard.site import Site
from bullwork.errors import did_you_mean
from bullwork.model.plain import as_datetime

_NO_ARGUMENTS: dict[str, Any] = {}
# A job that is taken out of one of these waits only goes back into it.
_UNSKIPPABLE_WAITS = ("limit", "order_key", "workflow")


class SeenJob(msgspec.Struct):
    """These members of the job's summary, as it was shown."""

    state: State
    enqueued_at: float | None
    finished_at: float | None
    eta: float | None
    retries: int


async def enqueue(
    site: Site,
    *,
    task: str,
    data: Any = _NO_ARGUMENTS,
    queue: str | None = None,
    countdown: float | None = None,
    priority: int | None = None,
    force: bool = False,
    new_queue: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    if problem := await site.import_tasks():
        raise Refusal(500, "error", f"The app's tasks could not be imported, so no job can be checked. {problem}")
    known = site.app.tasks
    if known and task.strip() not in known and not force:
        raise Refusal(400, "unknown_task", f"The app has no task {task!r}.{did_you_mean(task[:200], known)}")
    if queue is not None and not new_queue and (hint := await _unknown_queue_hint(site, task, queue)) is not None:
        raise Refusal(400, "unknown_queue", f"No task, job or worker uses a queue {queue.strip()!r}.{hint}")
    if dry_run:
        site.app.encode_data(task, data)
        # The broker has to answer too, so that the enqueue that follows is unlikely to be kept waiting.
        await site.admin.queue_names()
        return {}
    job = await site.app.asend(task, data, queue=queue, countdown=countdown, priority=priority)
    return {"id": job.id, "queue": job.queue}


async def retry(site: Site, *, id: str, queue: str | None = None, seen: SeenJob | None = None) -> dict[str, Any]:
    job = await _dead_letter(site, id, queue, seen)
    if not await site.app.areplay_dead_letters(job):
        raise changed("has been replayed or deleted")
    return {"id": job.id, "queue": job.queue}


async def delete(site: Site, *, id: str, queue: str | None = None, seen: SeenJob | None = None) -> dict[str, Any]:
    job = await _dead_letter(site, id, queue, seen)
    if not await site.app.adelete_dead_letters(job):
        raise changed("has been replayed or deleted")
    return {"id": job.id, "queue": job.queue}


async def run_again(site: Site, *, id: str, queue: str | None = None, seen: SeenJob | None = None) -> dict[str, Any]:
    copy = await site.app.arun_again(await _job(site, id, queue, seen))
    return {"id": copy.id, "queue": copy.queue}


async def revoke(site: Site, *, id: str, queue: str | None = None, seen: SeenJob | None = None) -> dict[str, Any]:
    job = await _job(site, id, queue, seen)
    if not await site.app.job(job.id, job.queue).arevoke(seen=job if seen else None):
        raise JobConflict("The job had already finished.")
    return {"id": job.id, "queue": job.queue}


async def run_now(site: Site, *, id: str, queue: str | None = None, seen: SeenJob | None = None) -> dict[str, Any]:
    job = await _job(site, id, queue, seen, same_wait=True)
    handle = site.app.job(job.id, job.queue)
    for wait in await handle.awhy_waiting():
        if wait.kind in _UNSKIPPABLE_WAITS:
            raise JobConflict(f"Nothing was done. The job is waiting for {wait.text}, and that cannot be skipped.")
    if not await handle.arun_now(seen=job):
        raise JobConflict("The job is not waiting for a later time.")
    return {"id": job.id, "queue": job.queue}


async def pause(site: Site, *, queue: str) -> dict[str, Any]:
    await site.app.queue(await site.existing_queue(queue)).apause()
    return {"paused": True}


async def resume(site: Site, *, queue: str) -> dict[str, Any]:
    await site.app.queue(await site.existing_queue(queue)).aresume()
    return {"paused": False}


async def backlog(site: Site, *, queue: str) -> Backlog:
    """A GET call. Its reply is the `seen` of a purge."""
    return await site.admin.backlog(await site.existing_queue(queue))


async def purge(site: Site, *, queue: str, seen: Backlog | None = None) -> dict[str, Any]:
    name = await site.existing_queue(queue)
    return {"count": await (site.admin.purge(name, seen) if seen else site.app.queue(name).apurge())}


async def drain(site: Site, *, id: str) -> dict[str, Any]:
    if not any(id.strip() in (worker.id, worker.holder) for worker in await site.app.aworkers()):
        raise Refusal(404, "not_found", f"No live worker is called {id!r}.")
    await site.app.adrain_worker(id.strip())
    return {"draining": True}


async def _job(site: Site, id: str, queue: str | None, seen: SeenJob | None, *, same_wait: bool = False) -> JobInfo:
    try:
        job = await site.find_job(id, queue)
    except JobNotFound:
        if seen is None:
            raise
        raise changed("is no longer stored") from None
    if seen is not None:
        times = {name: as_datetime(getattr(seen, name)) for name in ("enqueued_at", "finished_at", "eta")}
        require_unchanged(job, replace(job, state=seen.state, retries=seen.retries, **times), same_wait=same_wait)
    return job


async def _dead_letter(site: Site, id: str, queue: str | None, seen: SeenJob | None) -> JobInfo:
    job = await _job(site, id, queue, seen)
    if job.dead_letter_queue is None:
        hint = " api/job/run-again enqueues a copy of it." if job.state.is_final else ""
        raise JobConflict(f"The job is not a dead letter: its state is {job.state}.{hint}")
    return job


async def _unknown_queue_hint(site: Site, task: str, queue: str) -> str | None:
    name = site.app.queue(queue).name
    if name == site.app.route(task.strip()) or (hint := await site.admin.queue_hint(name)) is None:
        return None
    served = {each for worker in await site.app.aworkers() for each in worker.queues}
    return None if name in served else hint or did_you_mean(name, served)
