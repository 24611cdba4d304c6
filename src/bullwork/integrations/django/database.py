"""Keeps jobs in one of the project's `DATABASES`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.support.bridge import is_blocking, is_on_a_loop
from bullwork.worker.django_orm import opened_by_job
from bullwork.worker.django_sharing import shared
from bullwork.worker.django_transactions import will_commit

T = TypeVar("T")

# These set how Django's own client behaves, and are not part of the address.
_DRIVERS_OWN = ("prepare_threshold", "autocommit", "client_encoding")


def checked_alias(given: object) -> str:
    if not isinstance(given, str):
        raise InvalidOption(f"database must be an alias of DATABASES, such as 'default', not {type(given).__name__}.")
    if (alias := given.strip()) not in connections:
        # Not echoed, since it may be a URL with its password.
        hint = did_you_mean(alias, list(connections)) or f" They are: {', '.join(connections)}."
        raise InvalidOption(f"database must be an alias of DATABASES.{hint}")
    if connections[alias].vendor not in ("sqlite", "postgresql"):
        raise InvalidOption(
            f"Jobs can live in a SQLite or PostgreSQL database, but DATABASES[{alias!r}] uses "
            f"{connections[alias].settings_dict['ENGINE']}. Name another database, or give a broker's url instead."
        )
    return alias


def url_of(alias: str) -> str:
    """Where bullwork's own connections go: the same place as Django's, with the same options."""
    connection: Any = connections[alias]
    if connection.vendor == "sqlite":
        if connection.is_in_memory_db():
            return "memory://"
        name = os.fspath(connection.settings_dict["NAME"])
        return f"sqlite:///{os.path.abspath(unquote(urlsplit(name).path) if name.startswith('file:') else name)}"
    keywords = {
        key: str(value)
        for key, value in connection.get_connection_params().items()
        if key not in _DRIVERS_OWN and isinstance(value, str | int | os.PathLike)
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"([\s\\])", r"\\\1", role)
        keywords["options"] = f"{keywords.get('options', '')} -c role={escaped}".strip()
    return f"postgresql:///?{urlencode(keywords, quote_via=quote)}"


def require_djangos_thread() -> None:
    """Refuses a sync call on an event loop, which cannot join the caller's transaction and would outlive a rollback."""
    if not is_on_a_loop():
        return
    # The connections are known only in a worker's jobs and hooks.
    known = sharing.lent if (sharing := shared.get()) else opened_by_job.get()
    is_safe = os.environ.get("DJANGO_ALLOW_ASYNC_UNSAFE") if known is None else not any(map(will_commit, known))
    if not is_safe:
        raise SynchronousOnlyOperation(
            "A sync call on an event loop cannot take part in Django's transaction, so nothing was enqueued. "
            "Await its async form, such as adelay(), adelay_on_commit() or aenqueue()."
        )


async def in_djangos_thread(function: Callable[[], T]) -> T:
    """Calls the function in the thread where the caller's own queries run."""
    return function() if is_blocking() else await sync_to_async(function)()


async def open_transaction(alias: str) -> Any:
    """The caller's connection if it is in a transaction. Otherwise bullwork's own is quicker, and retries."""

    def find() -> Any:
        connection = connections[alias]
        return connection if will_commit(connection) or not connection.settings_dict["AUTOCOMMIT"] else None

    if is_blocking():
        require_djangos_thread()
    return await in_djangos_thread(find)
