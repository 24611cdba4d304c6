"""The ASGI app: every request passes the guard, then goes to the API or to a static file."""

from __future__ import annotations

import asyncio
import mimetypes
from collections.abc import Iterable
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from bullwork import App, BullworkError, InvalidOption
from bullwork.dashboard import (
    actions,
    dead_letters,
    durable,
    endpoints,
    keys,
    reads,
    schedules,
    search,
    stream,
    workers,
    workflows,
)
from bullwork.dashboard.guard import SECURITY_HEADERS, Auth, Guard
from bullwork.dashboard.masking import Masker
from bullwork.dashboard.replies import Refusal, error_reply
from bullwork.dashboard.site import Site
from bullwork.support import checks

_STATIC = Path(__file__).parent / "static"

READS: dict[str, endpoints.Call] = {
    "/api/meta": reads.meta,
    "/api/queues": reads.queues,
    "/api/queue/backlog": actions.backlog,
    "/api/stats": reads.stats,
    "/api/jobs": search.jobs,
    "/api/job": reads.job,
    "/api/job/history": durable.history,
    "/api/keys": keys.backlogs,
    "/api/dead": dead_letters.groups,
    "/api/workers": workers.workers,
    "/api/schedules": schedules.listing,
    "/api/workflows": workflows.listing,
    "/api/workflow": workflows.workflow,
    "/api/events": stream.events,
}
ACTIONS: dict[str, endpoints.Call] = {
    "/api/enqueue": actions.enqueue,
    "/api/job/retry": actions.retry,
    "/api/job/run-again": actions.run_again,
    "/api/job/delete": actions.delete,
    "/api/job/revoke": actions.revoke,
    "/api/job/run-now": actions.run_now,
    "/api/queue/pause": actions.pause,
    "/api/queue/resume": actions.resume,
    "/api/queue/purge": actions.purge,
    "/api/dead/replay": dead_letters.replay,
    "/api/dead/delete": dead_letters.delete,
    "/api/worker/drain": actions.drain,
    "/api/job/signal": durable.signal,
    "/api/schedule/pause": schedules.pause,
    "/api/schedule/resume": schedules.resume,
    "/api/schedule/run": schedules.run,
    "/api/schedule/delete": schedules.delete,
    "/api/workflow/retry": workflows.retry,
    "/api/workflow/revoke": workflows.revoke,
}


class Dashboard:
    """An ASGI app that shows and operates `app`'s queues. `auth` must be given:

    - `BasicAuth(user, password)`;
    - a function, sync or async, that takes the Starlette request and returns True to let it in;
    - `"loopback"`: clients on this machine only;
    - `"upstream"`: a proxy or middleware in front already authenticates every request.

    `allowed_hosts` are the names it answers to besides localhost. `mask` adds words that mark an argument as secret.
    """

    def __init__(
        self,
        app: App,
        *,
        auth: Auth | None = None,
        allowed_hosts: Iterable[str] = (),
        read_only: bool = False,
        mask: Iterable[str] = (),
    ) -> None:
        if not isinstance(app, App):
            raise InvalidOption(f"Dashboard() takes the bullwork App, not a {type(app).__name__}.")
        self._guard = Guard(auth, allowed_hosts)
        self._site = site = Site(app, Masker(mask), read_only=checks.flag("read_only", read_only))
        # Browsers refuse a module served under another type, which some systems' tables give it.
        mimetypes.add_type("text/javascript", ".js")
        self._router = Router(
            [
                Route("/", _index),
                Route("/metrics", self._metrics),
                Mount("/static", StaticFiles(directory=_STATIC)),
                *(endpoints.read(path, call, site) for path, call in READS.items()),
                *(endpoints.action(path, call, site) for path, call in ACTIONS.items()),
            ]
        )

    def close(self) -> None:
        """Ends the open event streams, which a server would otherwise wait for when it stops."""
        self._site.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
            return
        if scope["type"] == "lifespan":
            await self._router(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_page = scope["method"] in ("GET", "HEAD") and (path in ("", "/") or path.startswith("/static/"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "private, no-cache" if is_page else "no-store"
                MutableHeaders(scope=message).update({**SECURITY_HEADERS, "cache-control": caching})
            await send(message)

        try:
            await self._guard.check(Request(scope), is_page=is_page)
            # Without the host application's exception handlers, which would answer our errors in its own way.
            own = {key: value for key, value in scope.items() if key != "starlette.exception_handlers"}
            await self._router({**own, "app": self}, receive, send_with_headers)
        except HTTPException as error:
            code = {401: "unauthenticated", 403: "forbidden", 404: "not_found"}.get(error.status_code, "invalid")
            refusal = Refusal(error.status_code, code, str(error.detail), error.headers)
            await error_reply(refusal)(scope, receive, send_with_headers)
        except BullworkError as error:
            await error_reply(error)(scope, receive, send_with_headers)

    async def _metrics(self, request: Request) -> Response:
        from bullwork.integrations import prometheus

        await self._site.keep_discovering()
        collector = prometheus.AppCollector(self._site.app)
        return Response(await asyncio.to_thread(prometheus.render, collector), media_type=prometheus.CONTENT_TYPE)


async def _index(request: Request) -> Response:
    return FileResponse(_STATIC / "index.html")
