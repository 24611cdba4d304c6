"""Jobs and events as the API shows them. Whatever a job's code wrote passes through a mask here."""

from __future__ import annotations

import asyncio
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from bullwork import ErrorInfo, Event, JobInfo, Reason
from bullwork.dashboard.job_masks import JobMasks
from bullwork.dashboard.masking import Mask, Masker
from bullwork.dashboard.site import Site
from bullwork.serialization import codec

_PREVIEW, _OPTIONS, _WHOLE = 200, 5000, 50_000
_MESSAGE, _TRACEBACK, _LOG_LINE = 4000, 20_000, 2000
_TEXT_FREE_DETAILS = ("runtime", "retries", "reason", "delay", "dead_letter_queue")
_ON_ITS_PAGE = "(the job's page has the message)"


async def job_summaries(site: Site, jobs: list[JobInfo]) -> list[dict[str, Any]]:
    masks = await JobMasks.read(site, [(job.queue, job.id) for job in jobs if job.error or _has_text(job.progress)])
    # Searching a page of large jobs for secrets would hold up the loop, which may be the user's web app's.
    return await asyncio.to_thread(lambda: [job_summary(job, masks) for job in jobs]) if jobs else []


def job_summary(job: JobInfo, masks: JobMasks) -> dict[str, Any]:
    mask = mask_of(job, masks)
    if (job.queue, job.id) in masks.unread:
        job = replace(job, progress=None, error=job.error and ErrorInfo(job.error.type, _ON_ITS_PAGE))
    return _summary(job, mask)


def job_detail(job: JobInfo, logs: list[str], masks: JobMasks) -> dict[str, Any]:
    result = as_plain_value(job.value)
    mask = mask_of(job, masks, result)
    detail, shortened = _summary(job, mask), []
    for name, value in (("data", job.data), ("value", result), ("progress", job.progress)):
        detail[name] = mask.value(value, _WHOLE)
        if mask.shortened:
            shortened.append(name)

    def error(type: str, message: str, traceback: str) -> dict[str, str]:
        return {
            "type": type[:200],
            "message": mask.text(message, _MESSAGE),
            "traceback": mask.text(traceback, _TRACEBACK),
        }

    return detail | {
        "shortened": shortened,
        "error": (own := _own_error(job)) and error(own.type, own.message, own.traceback),
        "attempts": [
            error(each.type, each.message, each.traceback)
            | {"started_at": seconds(each.started_at), "finished_at": seconds(each.finished_at), "worker": each.worker}
            for each in job.attempts
        ],
        "logs": [mask.text(line, _LOG_LINE) for line in logs],
        "redeliveries": job.redeliveries,
        "requeues": job.requeues,
        "expires_at": seconds(job.expires_at),
        "options": mask.value(_options(job), _OPTIONS),
        "headers": mask.value(job.headers, _OPTIONS),
    }


def event_view(event: Event, masker: Masker) -> dict[str, Any]:
    """An event comes without its job's arguments, so text that may repeat a secret one is left out."""
    data = event.data
    if event.id is not None:
        data = {name: data[name] for name in _TEXT_FREE_DETAILS if name in data}
        if "error" in event.data:
            data["error_type"] = str(event.data["error"]).partition(":")[0][:200]
        if "progress" in event.data:
            data["progress"] = _numbers(event.data["progress"])
    return msgspec.structs.asdict(event) | {"data": masker.for_data().value(data, 2000)}


def snapshot(struct: msgspec.Struct) -> dict[str, Any]:
    """An error keeps only its type: without its job's arguments, the secrets in its text cannot be known."""

    def shown(value: object) -> object:
        if isinstance(value, ErrorInfo):
            return {"type": value.type[:200]}
        return value.timestamp() if isinstance(value, datetime) else value

    return {name: shown(value) for name, value in msgspec.structs.asdict(struct).items()}


def mask_of(job: JobInfo, masks: JobMasks, result: Any = None) -> Mask:
    # Only progress could repeat the result in a summary, so most listings need not convert it.
    if result is None and job.progress is not None:
        result = as_plain_value(job.value)
    return masks.of((job.queue, job.id), data=job.data, headers=job.headers, progress=job.progress, result=result)


def _options(job: JobInfo) -> dict[str, Any]:
    options = {"fair_key": job.fair_key, "order_key": job.order_key, **job.options}
    if backoff := options.get("backoff"):
        options["backoff"] = msgspec.structs.asdict(backoff)
    return {name: value for name, value in options.items() if value is not None}


def _own_error(job: JobInfo) -> ErrorInfo | None:
    """A skipped step's error quotes that of another job, whose secrets this job's mask does not know."""
    if job.error is not None and job.reason is Reason.SKIPPED:
        return ErrorInfo(job.error.type, "the step was skipped, because its workflow failed or was revoked")
    return job.error


def seconds(moment: datetime | None) -> float | None:
    return None if moment is None else moment.timestamp()


def _summary(job: JobInfo, mask: Mask) -> dict[str, Any]:
    return {
        "id": job.id,
        "task": job.task[:500],
        "queue": job.queue,
        "state": job.state,
        "data": mask.value(job.data, _PREVIEW),
        "progress": mask.value(job.progress, _PREVIEW),
        "error": (own := _own_error(job)) and {"type": own.type[:200], "message": mask.text(own.message, _PREVIEW)},
        "reason": job.reason,
        "dead_letter_queue": job.dead_letter_queue,
        "priority": job.priority,
        "retries": job.retries,
        "holder": job.holder,
        "waiting_for": job.waiting_for and snapshot(job.waiting_for),
        "stop_requested": job.stop_requested,
        "workflow": job.follow_up,
        "enqueued_at": seconds(job.enqueued_at),
        "eta": seconds(job.eta),
        "started_at": seconds(job.started_at),
        "finished_at": seconds(job.finished_at),
    }


def as_plain_value(value: Any) -> Any:
    """A result comes in its task's return type, and the mask reads only plain values."""
    try:
        return value if isinstance(value, bytes) else codec.decode(codec.encode(value))
    except codec.CodecError:
        # Only Node can have stored a value that is past our limits, and what Node stores is plain already.
        return value


def _has_text(progress: Any) -> bool:
    return bool(_numbers(progress) != progress)


def _numbers(progress: Any) -> Any:
    if isinstance(progress, dict):
        return {name: value for name, value in progress.items() if isinstance(value, int | float)}
    return progress if isinstance(progress, int | float) else None
