"""Reads a Redis URL."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from bullwork.brokers import urls
from bullwork.errors import InvalidOption, did_you_mean

_TLS_PARAMETERS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_PARAMETERS = ("db", "username", "password", "sentinel_username", "sentinel_password", *_TLS_PARAMETERS)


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
    #: For redis-py's connections: credentials and TLS settings.
    settings: dict[str, Any]
    sentinel_settings: dict[str, Any]


def parse(url: str) -> Address:
    try:
        return _parse(url)
    except ValueError as error:
        # The library's own messages can quote a piece of the password.
        problem = error if isinstance(error, InvalidOption) else "its host, port or database cannot be read."
        # Any parameter may be a misspelt password.
        shown = re.sub(r"=[^&]*", "=***", urls.masked(url))
        raise InvalidOption(
            f"{shown!r} is not a usable Redis URL: {problem} The form is "
            "redis://[user:password@]host[:port][/db], with special characters in the password %-escaped."
        ) from None


def _parse(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    transport, _, mode = scheme.partition("+")
    location, _, query_text = rest.partition("?")
    if "@" in query_text and "@" not in location and "=" not in query_text.partition("@")[0]:
        raise ValueError
    credentials, _, location = location.rpartition("@")
    username, _, password = credentials.partition(":")
    query = {key.strip().lower(): value for key, value in parse_qsl(query_text)}
    for key in query:
        if key not in _PARAMETERS:
            hint = did_you_mean(key, _PARAMETERS) or f" They are: {', '.join(_PARAMETERS)}."
            raise InvalidOption(f"it has an unknown parameter.{hint}")
    if transport == "unix":
        nodes, path = [Node(unquote(location), 0)], []
    else:
        hosts, *path = location.rstrip("/").split("/")
        parts = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
        default_port = 26379 if mode == "sentinel" else 6379
        nodes = [Node(part.hostname or "localhost", part.port or default_port) for part in parts]
    if mode == "sentinel" and not path:
        raise InvalidOption("it names no service, as in redis+sentinel://host:26379/mymaster.")
    service = unquote(path.pop(0)) if mode == "sentinel" else ""
    db = int("/".join(path) or query.get("db", "0"))
    if len(nodes) > 1 and not mode:
        raise InvalidOption("several hosts need the scheme redis+sentinel:// or redis+cluster://.")
    if db and mode == "cluster":
        raise InvalidOption("a cluster has only database 0.")
    tls: dict[str, Any] = {key: query[key] for key in _TLS_PARAMETERS if key in query}
    if tls and transport != "rediss":
        raise InvalidOption("TLS parameters need a scheme that starts with rediss.")
    for key in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if key in tls and not os.path.isfile(tls[key]):
            raise InvalidOption(f"its {key} names no file.")
    if "ssl_cert_reqs" in tls:
        tls["ssl_cert_reqs"] = tls["ssl_cert_reqs"].strip().lower().removeprefix("cert_")
        if tls["ssl_cert_reqs"] not in ("required", "optional", "none"):
            raise InvalidOption("ssl_cert_reqs must be required, optional or none.")
    if "ssl_check_hostname" in tls:
        tls["ssl_check_hostname"] = tls["ssl_check_hostname"].lower() not in ("0", "false", "no")
    settings = {
        "username": unquote(username) or query.get("username"),
        "password": unquote(password) or query.get("password"),
    }
    for_sentinels = {"username": query.get("sentinel_username"), "password": query.get("sentinel_password")}
    return Address(
        urls.masked(url), mode, nodes, service, db, transport == "rediss", settings | tls, for_sentinels | tls
    )
