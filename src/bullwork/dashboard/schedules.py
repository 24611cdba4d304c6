"""The API's calls for schedules. An action names the `version` that was shown, and is refused if that has changed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from bullwork import Job, JobConflict, ScheduleNotFound
from bullwork.admin.schedules import Schedules
from bullwork.dashboard import views
from bullwork.dashboard.site import Site
from bullwork.schedule.listing import SETTINGS

if TYPE_CHECKING:
    from bullwork import ScheduleInfo

_MOST_LISTED = 100
_PREVIEW = 200


async def listing(site: Site, *, prefix: str = "", cursor: str | None = None) -> dict[str, Any]:
    page = await site.app.aschedules(prefix=prefix, limit=_MOST_LISTED, cursor=cursor)
    return {"schedules": [_view(site, each) for each in page], "cursor": page.cursor}


async def pause(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        await _schedules(site).set_paused(name, True, await _as_shown(site, name, version))
    return {"name": name, "paused": True}


async def resume(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        await _schedules(site).set_paused(name, False, await _as_shown(site, name, version))
    return {"name": name, "paused": False}


async def run(site: Site, *, name: str, version: str, last_id: str | None) -> dict[str, Any]:
    with _conflict_if_deleted():
        seen = replace(await _as_shown(site, name, version), last_id=last_id)
        started = await _schedules(site).run(name, seen)
    return {"name": name, "id": started.id, "queue": started.queue if isinstance(started, Job) else None}


async def delete(site: Site, *, name: str, version: str) -> dict[str, Any]:
    with _conflict_if_deleted():
        if not await _schedules(site).delete(name, await _as_shown(site, name, version)):
            raise ScheduleNotFound
    return {"name": name, "deleted": True}


def _schedules(site: Site) -> Schedules:
    return Schedules(site.app, site.app.declared_schedules)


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
    digest = hashlib.sha256(ascii([view[name] for name in SETTINGS]).encode())
    return view | {"version": digest.hexdigest()[:16]}
