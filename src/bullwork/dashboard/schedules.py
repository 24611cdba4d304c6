"""The API's calls for schedules. An action names the `version` that was shown, and is refused if that has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from bullwork import Job, JobConflict, ScheduleNotFound
from bullwork.dashboard import views
from bullwork.dashboard.site import Site

if TYPE_CHECKING:
    from bullwork import ScheduleInfo

_MOST_LISTED = 100
_PREVIEW = 200
_DEFINING = ("task", "data", "cron", "tz", "every", "missed", "max_lateness", "overlap", "saved", "paused")


async def listing(site: Site, *, prefix: str = "", cursor: str | None = None) -> dict[str, Any]:
    page = await site.app.aschedules(prefix=prefix, limit=_MOST_LISTED, cursor=cursor)
    return {"schedules": [_view(site, each) for each in page], "cursor": page.cursor}


async def pause(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        await site.app.apause_schedule((await _as_shown(site, name, version)).name)
    return {"name": name, "paused": True}


async def resume(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        await site.app.aresume_schedule((await _as_shown(site, name, version)).name)
    return {"name": name, "paused": False}


async def run(site: Site, *, name: str, version: str, last_id: str | None) -> dict[str, Any]:
    with _conflict_if_deleted():
        if (await _as_shown(site, name, version)).last_id != last_id:
            raise JobConflict("The schedule has run since it was shown, so it was not run again.")
        started = await site.app.arun_schedule(name)
    return {"name": name, "id": started.id, "queue": started.queue if isinstance(started, Job) else None}


async def delete(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        if not await site.app.adelete_schedule((await _as_shown(site, name, version)).name):
            raise ScheduleNotFound
    return {"name": name, "deleted": True}


@contextmanager
def _conflict_if_deleted() -> Iterator[None]:
    try:
        yield
    except ScheduleNotFound:
        raise JobConflict("There is no such schedule. It may have been deleted just now.") from None


async def _as_shown(site: Site, name: str, version: str) -> ScheduleInfo:
    if _view(site, schedule := await site.app.aschedule_info(name))["version"] != version:
        change = "is paused" if schedule.paused else "is not paused"
        raise JobConflict(f"Nothing was done: the schedule has changed since it was shown, and {change}.")
    return schedule


def _view(site: Site, schedule: ScheduleInfo) -> dict[str, Any]:
    view = views.snapshot(schedule) | {"data": site.masker.for_data(schedule.data).value(schedule.data, _PREVIEW)}
    # Of the masked data, since a digest of a short secret would give it away.
    digest = hashlib.sha256(ascii([view[name] for name in _DEFINING]).encode())
    return view | {"version": digest.hexdigest()[:16]}
