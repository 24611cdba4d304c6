"""The API's calls for a job's history, and for the signal that a durable job waits for."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from bullwork import DurableError, HistoryEntry, JobConflict, JobFinished, JobInfo
from bullwork.dashboard import views
from bullwork.dashboard.masking import Mask, Masker
from bullwork.dashboard.replies import Refusal
from bullwork.dashboard.site import Site
from bullwork.model import signals
from bullwork.support import checks

_MOST_LISTED = 200
_VALUE, _MESSAGE, _TRACEBACK, _KEY = 1000, 1000, 4000, 200


async def history(
    site: Site, *, id: str, queue: str | None = None, offset: int | None = None, limit: int = 50, troubled: bool = False
) -> dict[str, Any]:
    """Without `offset`, the newest entries. `troubled` keeps those that failed, or needed several attempts."""
    limit = checks.count("limit", limit, least=1, most=_MOST_LISTED)
    job = await site.find_job(id, queue)
    entries = await site.app.job(job.id, job.queue).ahistory()
    with_trouble = [entry for entry in entries if entry.error or entry.attempts > 1]
    chosen = with_trouble if troubled else entries
    start = max(len(chosen) - limit, 0) if offset is None else checks.count("offset", offset)
    return {
        "entries": await asyncio.to_thread(_entry_views, job, chosen[start : start + limit], entries, site.masker),
        "offset": start,
        "total": len(entries),
        "troubled": len(with_trouble),
        "waiting_for": job.waiting_for and views.snapshot(job.waiting_for),
        "signal": (name := _awaited_signal(job, entries)) and {"name": name, **await _shape_of(site, name)},
    }


async def signal(
    site: Site, *, id: str, name: str, total: int, value: Any = None, queue: str | None = None
) -> dict[str, Any]:
    """Answers the wait that the job was in when its history had `total` entries.

    The signal's id names that wait, so the store keeps only one answer to it, however many are sent.
    """
    if problem := await site.import_tasks():
        raise Refusal(500, "error", f"The app's tasks could not be imported, so no signal can be checked. {problem}")
    name, key = name.strip(), f"dashboard-{total}"
    given = views.as_plain_value(signals.decode_by_name(name, signals.encode_by_name(name, value)))
    job = await site.find_job(id, queue)
    handle = site.app.job(job.id, job.queue)
    entries = await handle.ahistory()
    # This refuses even a repeat of the value that answered the wait. Accepting it would confirm a guess at a secret.
    if len(entries) != total or _awaited_signal(job, entries) != name:
        raise JobConflict(f"Nothing was sent: the job is no longer in that wait for {name!r}.")
    try:
        await handle.asignal(name, value, id=key)
    except (JobFinished, DurableError) as error:
        raise JobConflict(str(error)) from None
    sent = [each for each in await handle.ahistory() if (each.kind, each.name, each.key) == ("signal", name, key)]
    if sent and views.as_plain_value(sent[0].value) != given:
        raise JobConflict(f"Nothing was sent: someone has just sent {name!r}, with another value.")
    return {"id": job.id, "queue": job.queue, "name": name}


def _awaited_signal(job: JobInfo, entries: Sequence[HistoryEntry]) -> str | None:
    """The job was read before its history, which may show that the wait has ended since."""
    if (wait := job.waiting_for) is None or wait.kind != "signal" or (wait.until and wait.until <= datetime.now(UTC)):
        return None
    receives = [entry for entry in entries if (entry.kind, entry.name) == ("receive", wait.name)]
    return wait.name if receives and receives[-1].state == "waiting" else None


async def _shape_of(site: Site, name: str) -> dict[str, Any]:
    """The name of the signal's type and of its fields, if the app declares it."""
    await site.import_tasks()
    if (known := signals.named(name)) is None:
        return {"type": None, "fields": []}
    if not isinstance(kind := known.type, type):
        return {"type": str(kind), "fields": []}
    fields = [field for base in reversed(kind.__mro__) for field in getattr(base, "__annotations__", ())]
    public = [field for field in dict.fromkeys(fields) if not field.startswith(("_", "model_"))]
    return {"type": kind.__name__, "fields": public}


def _entry_views(
    job: JobInfo, shown: Sequence[HistoryEntry], every: Sequence[HistoryEntry], masker: Masker
) -> list[dict[str, Any]]:
    """A value is masked by the name of its step or signal. It may also repeat a secret from any other entry."""
    if not shown:
        return []
    named = [[{entry.name: views.as_plain_value(entry.value)} for entry in some] for some in (shown, every)]
    mask = masker.for_data({"data": job.data, "headers": job.headers, "history": named})
    return [_entry_view(entry, mask) for entry in shown]


def _entry_view(entry: HistoryEntry, mask: Mask) -> dict[str, Any]:
    view = views.snapshot(entry)
    view["key"] = entry.key and mask.text(entry.key, _KEY)
    # The secrets in a child's value or error are known only from the child's own arguments.
    if entry.kind == "child":
        return view | {"value": None}
    [view["value"]] = mask.value({entry.name: views.as_plain_value(entry.value)}, _VALUE).values()
    if error := entry.error:
        view["error"] |= {
            "message": mask.text(error.message, _MESSAGE),
            "traceback": mask.text(error.traceback, _TRACEBACK),
        }
    return view
