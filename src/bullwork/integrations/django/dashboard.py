"""The dashboard as a Django view, for staff users.

The dashboard is an ASGI app. It runs on bullwork's background loop, so that it keeps its connections between
requests under WSGI too.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, MutableMapping
from concurrent.futures import Future
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.core.handlers.asgi import ASGIRequest
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.urls import NoReverseMatch, include, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from bullwork.dashboard import Dashboard
from bullwork.integrations.django.app import get_app
from bullwork.support import stop_signals
from bullwork.support.bridge import io_loop

T = TypeVar("T")
_Message = MutableMapping[str, Any]

# The page opens another event stream when one ends, and its user is then checked again. Under WSGI a stream also holds
# a thread, or a whole process that the server kills if it is silent for long.
_LONGEST_STREAM = {"async": 60.0, "thread": 20.0, "process": 2.0}


def _is_staff(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(user and user.is_active and getattr(user, "is_staff", False))


def dashboard_urls(
    backend: str = "default",
    *,
    allow: Callable[[HttpRequest], bool] = _is_staff,
    read_only: bool = False,
    mask: Iterable[str] = (),
) -> Any:
    """For `path("jobs/", dashboard_urls())`. `allow` decides who may use it; only True lets a request in."""
    app = get_app(backend)
    # Django has checked the host, against ALLOWED_HOSTS, and the view checks the user.
    dashboard = Dashboard(app, auth="upstream", allowed_hosts=["*"], read_only=read_only, mask=mask)
    import_tasks = functools.cache(app.import_tasks)

    # The dashboard takes only JSON from its own origin, which is its defence against forged requests.
    @csrf_exempt
    def view(request: HttpRequest, path: str = "") -> HttpResponseBase:
        if allow(request) is not True:
            return _refusal(request, is_page=not path)
        import_tasks()
        return _Exchange(dashboard, request, path).response()

    # LoginRequiredMiddleware would answer the page's own requests with a login form.
    view.login_required = False  # type: ignore[attr-defined]
    for alias in settings.DATABASES:
        # On SQLite, a transaction around the request would hold the lock that the dashboard needs.
        transaction.non_atomic_requests(alias)(view)
    name = "bullwork-dashboard" if backend == "default" else f"bullwork-dashboard-{backend}"
    return include([re_path(r"^\Z", view, name=name), re_path(r"^(?P<path>(?:api/|static/|metrics).*)\Z", view)])


def _refusal(request: HttpRequest, *, is_page: bool) -> HttpResponseBase:
    message = "You may not use this dashboard. Sign in as a user who may, and load the page again."
    if not is_page:
        return JsonResponse({"error": "forbidden", "message": message}, status=403)
    if not hasattr(request, "user") or request.user.is_authenticated:
        raise PermissionDenied(message)
    from django.contrib.auth.views import redirect_to_login

    try:
        login = reverse("admin:login")
    except NoReverseMatch:
        login = None
    return redirect_to_login(request.get_full_path(), login)


class _Exchange:
    """One request to an ASGI app, and its response."""

    def __init__(self, dashboard: Dashboard, request: HttpRequest, path: str) -> None:
        self._is_asgi = isinstance(request, ASGIRequest)
        self._unread: list[_Message] = [{"type": "http.request", "body": request.body}]
        # The queue is short, so that a slow client slows the stream down.
        self._sent: asyncio.Queue[_Message] = asyncio.Queue(4)
        query = request.GET.copy()
        if path == "api/events":
            holds = "async" if self._is_asgi else "thread" if request.META.get("wsgi.multithread") else "process"
            longest = _LONGEST_STREAM[holds]
            asked = query.get("seconds", "")
            query["seconds"] = str(min(float(asked), longest) if asked.replace(".", "", 1).isdecimal() else longest)
        headers = {name.lower(): value for name, value in request.headers.items()} | {"host": request.get_host()}
        scope = {
            "type": "http",
            "method": request.method,
            "scheme": request.scheme,
            "path": f"/{path}",
            "query_string": query.urlencode().encode(),
            "headers": [(name.encode(), str(value).encode("latin-1", "replace")) for name, value in headers.items()],
            "client": (request.META.get("REMOTE_ADDR", ""), 0),
        }
        self._running = _submit(self._run(dashboard, scope))

    def response(self) -> HttpResponseBase:
        start = _submit(self._next()).result()
        headers = {name.decode(): value.decode("latin-1") for name, value in start["headers"]}
        if headers.get("x-accel-buffering") != "no":
            return HttpResponse(b"".join(self._chunks()), status=start["status"], headers=headers)
        # GZipMiddleware would hold events back, and leaves alone what has an encoding.
        headers["content-encoding"] = "identity"
        return _Stream(self._achunks() if self._is_asgi else self._chunks(), headers, self._running)

    async def _run(self, dashboard: Dashboard, scope: _Message) -> None:
        try:
            await dashboard(scope, self._receive, self._sent.put)
        except Exception as error:
            await self._sent.put({"error": error})

    async def _receive(self) -> _Message:
        return self._unread.pop() if self._unread else await asyncio.Future()

    async def _next(self) -> _Message:
        if "error" in (message := await self._sent.get()):
            raise message["error"]
        return message

    def _chunks(self) -> Iterator[bytes]:
        message: _Message = {"more_body": True}
        while message.get("more_body"):
            message = _submit(self._next()).result()
            yield message.get("body", b"")

    async def _achunks(self) -> AsyncIterator[bytes]:
        message: _Message = {"more_body": True}
        try:
            # The dashboard cannot do this itself, since it is not on the main thread.
            with stop_signals.watching():
                while message.get("more_body"):
                    message = await asyncio.wrap_future(_submit(self._next()))
                    yield message.get("body", b"")
        finally:
            self._running.cancel()  # Django does not close a response whose client has gone.


class _Stream(StreamingHttpResponse):
    def __init__(self, chunks: Any, headers: dict[str, str], running: Future[None]) -> None:
        super().__init__(chunks, headers=headers)
        self._running = running

    def close(self) -> None:
        self._running.cancel()
        super().close()


def _submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Runs it in an empty context. In the request's, `sync_to_async` would wait for the thread that is waiting here."""
    return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, io_loop())
