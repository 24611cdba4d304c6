"""Reads a PostgreSQL URL, as libpq, SQLAlchemy, asyncpg and hosting providers write it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, unquote_plus

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import Conninfo

from bullwork.brokers import urls
from bullwork.errors import InvalidOption, did_you_mean

_OWN_PARAMETERS = ("socket_timeout", "max_connections", "listen")
_ALIASES = {"ssl": "sslmode", "database": "dbname", "unix_sock_dir": "host"}
# These tune other clients, and come along in URLs that people share between them.
_IGNORED = {
    "schema", "currentschema", "pgbouncer", "connection_limit", "pool_timeout", "supa", "async_fallback",
    "prepared_statement_cache_size", "statement_cache_size", "prepare_threshold",
}  # fmt: skip
_SWITCH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
_DEFAULTS = {
    "fallback_application_name": "bullwork",
    "connect_timeout": "10",
    # Firewalls and load balancers forget a connection that is quiet for some minutes.
    "keepalives_idle": "60",
    # Only the primary will do, among several hosts or after a failover behind one name.
    "target_session_attrs": "read-write",
}


@dataclass(frozen=True)
class Address:
    #: The URL without its secrets.
    label: str
    #: libpq's connection parameters.
    settings: dict[str, Any] = field(repr=False)
    #: The seconds of silence after which a connection counts as dead.
    timeout: float
    max_connections: int
    #: Whether LISTEN works. None means that the first connection finds out.
    can_listen: bool | None


def parse(url: str) -> Address:
    location, query = urls.split_query(url.partition("://")[2])
    credentials, _, place = location.rpartition("@")
    try:
        settings: dict[str, Any] = conninfo_to_dict(f"postgresql://{place}")
    except (psycopg.Error, ValueError):
        settings = {"port": "unreadable"}
    user, _, password = credentials.partition(":")
    settings |= {name: unquote(value) for name, value in (("user", user), ("password", password)) if value}
    settings |= _parameters(query)
    # libpq would take a NUL for the end of all the settings, and go on without `sslmode`, say.
    if any("\0" in value for value in settings.values()):
        raise InvalidOption("The PostgreSQL URL has a %00 in it. Write a percent sign as %25.")
    if not (re.fullmatch(r"[\d,]*", settings.get("port", "")) and _are_hosts(settings.get("host", ""))):
        raise InvalidOption(
            "The PostgreSQL URL's host or port cannot be read. Write 'postgresql://user:password@host:5432/database', "
            "and percent-encode any '/', '?' or '@' in the password."
        )
    timeout = _number("socket_timeout", settings.pop("socket_timeout", "10"), 0.01)
    max_connections = int(_number("max_connections", settings.pop("max_connections", "6"), 4))
    listen = settings.pop("listen", "").lower()
    if listen and listen not in _SWITCH:
        raise InvalidOption("In the PostgreSQL URL, listen must be true or false.")
    settings = _DEFAULTS | settings | {"client_encoding": "UTF8"}
    return Address(urls.masked(url), settings, timeout, max_connections, _SWITCH.get(listen))


def _parameters(query: str) -> dict[str, str]:
    known = {option.keyword.decode() for option in Conninfo.parse(b"")}.union(_OWN_PARAMETERS)
    found: dict[str, str] = {}
    hosts = []
    for parameter in filter(None, query.split("&")):
        given, _, quoted = parameter.partition("=")
        name = _ALIASES.get(given.strip().lower(), given.strip().lower())
        # SQLAlchemy writes a space as "+", and a password may well have a "+" of its own.
        value = unquote_plus(quoted) if name == "options" else unquote(quoted)
        if name == "sslmode" and value.lower() in _SWITCH:
            value = "require" if _SWITCH[value.lower()] else "disable"
        if name == "host":
            hosts.append(value)
        elif name in known:
            found[name] = value
        elif name not in _IGNORED:
            # The message does not quote the name, since it may be the end of a password.
            hint = did_you_mean(name, known) or f" It takes libpq's, and {', '.join(_OWN_PARAMETERS)}."
            raise InvalidOption(f"The PostgreSQL URL has an unknown parameter.{hint}")
    # SQLAlchemy repeats `host=name:port` for several servers.
    with_ports = [match for host in hosts if (match := re.fullmatch(r"([^:]+):(\d+)", host))]
    if hosts and len(with_ports) == len(hosts):
        return found | {"host": ",".join(m[1] for m in with_ports), "port": ",".join(m[2] for m in with_ports)}
    return found | ({"host": ",".join(hosts)} if hosts else {})


def _are_hosts(hosts: str) -> bool:
    try:
        for host in hosts.split(","):
            if not host.startswith(("/", "@")):
                host.encode("idna")
    except UnicodeError:
        return False
    return True


def _number(name: str, text: str, least: float) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d*)?", text.strip()) or float(text) < least:
        raise InvalidOption(f"In the PostgreSQL URL, {name} must be a number of at least {least:g}.")
    return float(text)
