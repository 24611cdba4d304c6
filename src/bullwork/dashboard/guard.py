"""Who may reach the dashboard, and from where."""

from __future__ import annotations

import base64
import inspect
import ipaddress
import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from bullwork.dashboard.replies import Refusal
from bullwork.errors import InvalidOption

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class BasicAuth:
    """One user name and password, which the browser asks for. Serve it over HTTPS."""

    def __init__(self, user: str, password: str) -> None:
        if not (isinstance(user, str) and user.strip() and ":" not in user):
            raise InvalidOption("The dashboard's user name must be text without a colon, and not empty.")
        if not (isinstance(password, str) and password.strip()):
            raise InvalidOption("The dashboard's password is empty or missing. Set one.")
        self._expected = base64.b64encode(f"{user.strip()}:{password}".encode())

    def __call__(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "basic" and secrets.compare_digest(given.strip().encode(), self._expected)


Auth: TypeAlias = Callable[[Request], bool | Awaitable[bool]] | Literal["loopback", "upstream"]


class Guard:
    def __init__(self, auth: Auth | None, allowed_hosts: Iterable[str]) -> None:
        if not (callable(auth) or auth in ("loopback", "upstream")):
            raise InvalidOption(
                "Say who may use the dashboard: auth=BasicAuth(user, password); auth=a function that takes the "
                "request and returns True; auth='loopback' for this machine only; or auth='upstream' if a proxy "
                "or middleware in front of it already authenticates every request."
            )
        self._auth = auth
        names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
        self._hosts = {_hostname(name.strip().rpartition("://")[2]) for name in names} - {""}

    async def check(self, request: Request, *, is_page: bool) -> None:
        """Raises Refusal. A link from another site may open a page, but never reaches the API."""
        self._check_host(request)
        if not is_page:
            _check_origin(request)
        await self._check_user(request)

    def _check_host(self, request: Request) -> None:
        # DNS rebinding needs a name that its owner can point here, so a bare address is always safe.
        host = _hostname(request.headers.get("host", ""))
        known = host in ("localhost", *self._hosts) or _address(host) is not None
        if not (known or any(name.startswith("*") and host.endswith(name[1:]) for name in self._hosts)):
            raise Refusal(
                400, "host", f"The dashboard does not answer to {host!r}. Add it with --allow-host or allowed_hosts=."
            )

    async def _check_user(self, request: Request) -> None:
        auth = self._auth
        if auth == "loopback":
            relayed = any(name in request.headers for name in _FORWARDING_HEADERS)
            if relayed or not (request.client and is_loopback(request.client.host)):
                raise Refusal(
                    403,
                    "forbidden",
                    "This dashboard has no authentication, so it serves only its own machine, and not through a "
                    "proxy. Give it a password.",
                )
        elif isinstance(auth, BasicAuth):
            if not auth(request):
                challenge = {"www-authenticate": 'Basic realm="bullwork", charset="UTF-8"'}
                raise Refusal(401, "unauthenticated", "Sign in with the dashboard's user and password.", challenge)
        elif callable(auth):
            # A plain function may well query a database.
            verdict = auth(request) if inspect.iscoroutinefunction(auth) else await run_in_threadpool(auth, request)
            # Only True will do: a redirect or an error message, returned by mistake, is truthy too.
            if (await verdict if inspect.isawaitable(verdict) else verdict) is not True:
                raise Refusal(403, "forbidden", "You may not use this dashboard. Sign in to the application first.")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" or (address is not None and address.is_loopback)


def _check_origin(request: Request) -> None:
    # The browser's own verdict comes first, since a proxy may have rewritten Host. Scripts send neither header.
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    else:
        allowed = origin is None or origin.lower().partition("://")[2] == request.headers.get("host", "").lower()
    if not allowed:
        raise Refusal(403, "origin", "The request came from a page of another origin.")


def _hostname(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
