"""The API's calls for schedules and workflows."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from bullwork import ErrorInfo, JobNotFound
from bullwork.dashboard import views
from bullwork.dashboard.replies import Refusal
from bullwork.dashboard.site import Site

if TYPE_CHECKING:
    from bullwork.workflow import WorkflowInfo

MOST_WORKFLOWS = 50
_MOST_SCHEDULES = 100
_MOST_STEPS = 120


async def schedules(site: Site, *, prefix: str = "", cursor: str | None = None) -> dict[str, Any]:
    page = await site.app.aschedules(prefix=prefix, limit=_MOST_SCHEDULES, cursor=cursor)
    # Arguments may hold secrets.
    return {"schedules": [_view(each) | {"data": None} for each in page], "cursor": page.cursor}


async def workflows(site: Site) -> dict[str, Any]:
    found = await site.app.aworkflows(limit=MOST_WORKFLOWS)
    return {"workflows": [_view(each) for each in found], "partial": len(found) == MOST_WORKFLOWS}


async def workflow(site: Site, *, id: str) -> dict[str, Any]:
    handle = site.app.workflow(id)
    info, graph = await handle.ainfo(), await handle.agraph(limit=_MOST_STEPS)
    return _view(info) | _view(graph) | {"steps": list(map(_view, graph.steps)), "cause": await _cause(site, info)}


async def revoke_workflow(site: Site, *, id: str) -> dict[str, Any]:
    if not await site.app.workflow(id).arevoke():
        raise Refusal(409, "conflict", "The workflow had already ended.")
    return {"id": id}


async def _cause(site: Site, info: WorkflowInfo) -> dict[str, Any] | None:
    if info.failed_job is not None:
        with suppress(JobNotFound):
            return views.job_summary(await site.app.job(info.failed_job).ainfo(), site.masker)
    return None


def _view(snapshot: msgspec.Struct) -> dict[str, Any]:
    """An error keeps only its type: without its job's arguments, the secrets in its text cannot be known."""

    def shown(value: object) -> object:
        if isinstance(value, ErrorInfo):
            return {"type": value.type[:200]}
        return value.timestamp() if isinstance(value, datetime) else value

    return {name: shown(value) for name, value in msgspec.structs.asdict(snapshot).items()}
