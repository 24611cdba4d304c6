"""Reads a Redis URL. redis-py knows each host and option; we add the forms for Sentinel and Cluster."""

from __future__ import annotations

import inspect
import math
import os
import pkgutil
import re
import ssl
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode

import redis
import redis.asyncio
from redis.connection import parse_url

from bullwork.brokers import urls
from bullwork.errors import InvalidOption, did_you_mean

#: The longest that a server may stay silent, unless the URL has `socket_timeout`.
DEFAULT_TIMEOUT = 4.0

_LOGIN = ("username", "password", "sentinel_username", "sentinel_password", "credential_provider")
_SOCKET = ("socket_timeout", "socket_connect_timeout", "socket_keepalive", "socket_read_size")
# Every URL serves both sync and async callers.
_TLS = sorted(
    inspect.signature(redis.SSLConnection).parameters.keys()
    & inspect.signature(redis.asyncio.SSLConnection).parameters.keys() - {"kwargs"}
)
# A URL that other code shares may set these, but pooling, retries and the form of replies are ours to decide.
_IGNORED = (
    *("max_connections", "timeout", "health_check_interval", "retry_on_timeout", "retry_on_error", "protocol"),
    *("decode_responses", "encoding", "encoding_errors", "legacy_responses", "lib_name", "lib_version"),
)
# On Redis 6, a confined user may not send the library's name, and each try would be an entry in its ACL log.
_UNNAMED = {"driver_info": None} if hasattr(redis, "DriverInfo") else {"lib_name": None, "lib_version": None}
_PARAMETERS = ("db", "client_name", *_LOGIN, *_SOCKET, *_TLS, *_IGNORED)


class Node(NamedTuple):
    """A server. Port 0 means that `host` is the path of a Unix socket."""

    host: str
    port: int


@dataclass(frozen=True, repr=False)
class Address:
    label: str
    #: "", "sentinel" or "cluster".
    mode: str
    nodes: list[Node]
    service: str
    db: int
    tls: bool
    #: Keyword arguments for redis-py's connections.
    settings: dict[str, Any]
    sentinel_settings: dict[str, Any]


def parse(url: str) -> Address:
    try:
        return _parse(url)
    except ValueError as error:
        # The URL and the library's own messages can hold the password.
        problem = str(error) if isinstance(error, InvalidOption) else "its host, port or database cannot be read."
        raise InvalidOption(
            f"This is not a usable Redis URL: {problem} The form is redis://[user:password@]host[:port][/db], "
            "with special characters in the password %-escaped."
        ) from None


def _parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    transport, _, mode = scheme.partition("+")
    location, _, query_text = rest.partition("?")
    credentials, _, location = location.rpartition("@")
    if "@" in query_text.partition("=")[0] or (transport != "unix" and "=" in location):
        raise ValueError
    query = {key.strip().lower(): value for key, value in parse_qsl(query_text)}
    options = _options(query, tls=transport == "rediss")
    if transport == "unix":
        # A login without its "@", or parameters without their "?".
        if re.match(r"[^/]*:|.*([&;]\w+|password)=", location, re.IGNORECASE):
            raise InvalidOption("its socket's path is unclear. Write unix://[user:password@]/path[?db=0].")
        nodes, path = [Node(unquote(location), 0)], []
    else:
        hosts, *path = location.rstrip("/").split("/")
        parts = [_read(f"redis://{host.strip()}") for host in hosts.split(",")]
        default_port = 26379 if mode == "sentinel" else 6379
        nodes = [Node(part.get("host", "localhost"), part.get("port") or default_port) for part in parts]
    if mode == "sentinel" and not path:
        raise InvalidOption("it names no service, as in redis+sentinel://host:26379/mymaster.")
    service = unquote(path.pop(0)) if mode == "sentinel" else ""
    db = int("/".join(path) or query.get("db", "0"))
    if len(nodes) > 1 and not mode:
        raise InvalidOption("several hosts need the scheme redis+sentinel:// or redis+cluster://.")
    if db and mode == "cluster":
        raise InvalidOption("a cluster has only database 0.")
    for_servers = options | _login(credentials, query) | {"db": db}
    for_sentinels = options | {"username": query.get("sentinel_username"), "password": query.get("sentinel_password")}
    return Address(urls.masked(url), mode, nodes, service, db, transport == "rediss", for_servers, for_sentinels)


def _read(url: str) -> dict[str, Any]:
    return dict(parse_url(url))  # type: ignore[no-untyped-call]


def _options(query: dict[str, str], *, tls: bool) -> dict[str, Any]:
    # RESP2 is what every supported server speaks without a handshake.
    options: dict[str, Any] = {"protocol": 2, "socket_keepalive": True, "socket_timeout": DEFAULT_TIMEOUT} | _UNNAMED
    for key, text in query.items():
        if key.startswith("ssl") and not tls:
            raise InvalidOption("TLS parameters need a scheme that starts with rediss.")
        if key not in _PARAMETERS:
            # Its name is not shown: it may be the rest of a password that has an "&" in it.
            raise InvalidOption(
                f"it has an unknown parameter.{did_you_mean(key, _PARAMETERS)} With redis-py {redis.__version__}, "
                f"the parameters are: {', '.join(each for each in _PARAMETERS if each not in _IGNORED)}."
            )
        if key in ("client_name", *_SOCKET, *_TLS):
            options[key] = _value(key, text)
    options.setdefault("socket_connect_timeout", options["socket_timeout"])
    if tls:
        # Before redis-py 6, the server's name goes unchecked by default.
        wanted = options.get("ssl_check_hostname", True)
        options["ssl_check_hostname"] = wanted and options.get("ssl_cert_reqs") != "none"
    return options


def _value(key: str, text: str) -> Any:
    if key in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") and not os.path.isfile(text):
        raise InvalidOption(f"its {key} names no file.")
    if key == "ssl_cert_reqs":
        text = text.strip().lower().removeprefix("cert_")
        if text not in ("required", "optional", "none"):
            raise InvalidOption("ssl_cert_reqs must be required, optional or none.")
    try:
        value = _read(f"redis://?{urlencode({key: text})}")[key]
        if key in ("socket_read_size", "ssl_min_version"):
            # Older releases of redis-py leave these as text.
            value = ssl.TLSVersion(int(text)) if key == "ssl_min_version" else int(text)
        if type(value) in (int, float) and not 0 < value < math.inf:
            raise ValueError
    except ValueError:
        raise InvalidOption(f"its {key} has an invalid value.") from None
    # Older releases also unescape text twice.
    return text if isinstance(value, str) else value


def _login(credentials: str, query: dict[str, str]) -> dict[str, Any]:
    username, _, password = map(unquote, credentials.partition(":"))
    login = {"username": username or query.get("username"), "password": password or query.get("password")}
    if "credential_provider" not in query:
        return login
    if any(login.values()):
        raise InvalidOption("it has both a credential_provider and a user or password. Keep one of them.")
    try:
        provider = pkgutil.resolve_name(query["credential_provider"].strip())
    except (ImportError, AttributeError, ValueError) as error:
        # The error quotes the value, which may be the secret itself.
        kind = type(error).__name__
        raise InvalidOption(f"its credential_provider, a module:name, cannot be imported ({kind}).") from None
    if not isinstance(provider, redis.CredentialProvider):
        raise InvalidOption("its credential_provider must name an instance of redis.CredentialProvider.")
    return {"credential_provider": provider}
