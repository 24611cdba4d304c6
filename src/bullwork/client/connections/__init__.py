"""Wraps what users give as `connection=` in an adapter, through which the broker can join their transaction.

Objects are recognised by the names of their classes, so this imports no database library.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable
from typing import Any

from bullwork.brokers.contracts import Feature, Transaction, UserConnection
from bullwork.client.connections import drivers, frameworks
from bullwork.client.runtime import Runtime
from bullwork.errors import DurableError, InvalidOption
from bullwork.model.context import recording_journal
from bullwork.support.bridge import is_blocking

_Adapter = Callable[[Any], UserConnection]

_SYNC: dict[str, _Adapter] = {
    "psycopg.Connection": drivers.Psycopg,
    "psycopg2.connection": drivers.Psycopg2,
    "sqlite3.Connection": drivers.Sqlite3,
    "sqlalchemy.Connection": frameworks.SqlAlchemy,
    "sqlalchemy.Session": frameworks.SqlAlchemy,
    "sqlalchemy.scoped_session": lambda scoped: frameworks.SqlAlchemy(scoped()),
}
_ASYNC: dict[str, _Adapter] = {
    "psycopg.AsyncConnection": drivers.AsyncPsycopg,
    "asyncpg.Connection": drivers.Asyncpg,
    "asyncpg.PoolConnectionProxy": drivers.Asyncpg,
    "aiosqlite.Connection": drivers.Aiosqlite,
    "sqlalchemy.AsyncConnection": frameworks.AsyncSqlAlchemy,
    "sqlalchemy.AsyncSession": frameworks.AsyncSqlAlchemy,
    "sqlalchemy.async_scoped_session": lambda scoped: frameworks.AsyncSqlAlchemy(scoped()),
}
_EITHER: dict[str, _Adapter] = {
    "django.BaseDatabaseWrapper": frameworks.Django,
    "django.ConnectionProxy": frameworks.Django,
}
#: Advice for an object that is often mistaken for a connection, by a word in the name of its class.
_NEAR_MISSES = {
    ("cursor",): "Pass the connection that the cursor belongs to.",
    ("engine", "pool", "sessionmaker", "handler"): (
        "It hands out connections, so it has no one transaction. Pass the connection or session that writes your rows."
    ),
    ("transaction", "atomic"): "Pass the connection or session that the transaction runs on.",
    ("coroutine", "context"): "Await it or enter it first, and pass the connection that it gives.",
}


async def join(app: Runtime, given: object) -> Transaction | None:
    """The transaction of `given`, or of the app's default connection. None means that the broker uses its own."""
    if given is None and app.default_connection is not None:
        given = app.default_connection()
        if inspect.iscoroutine(given) or isinstance(given, asyncio.Future):
            given = await given
    if given is None:
        return None
    if recording_journal():
        # Its history could not tell whether the transaction committed, and so whether to enqueue again.
        raise DurableError(
            "A durable handler runs again at each resume, and so would this transaction and its enqueue. "
            "Move the whole transaction into a step."
        )
    app.backend.require(Feature.TRANSACTIONS)
    return await app.backend.broker.join(_adapted(given))


def _adapted(given: object) -> UserConnection:
    # Not type(), so that a tracing library's proxy counts as what it wraps.
    name = _known_name(given.__class__)  # type: ignore[arg-type]
    if name is None:
        raise _not_a_connection(given)
    if name in _ASYNC and is_blocking():
        raise InvalidOption(
            f"This {name} is async, so a sync call cannot use it. "
            "Await the call's async form, such as adelay() or asend()."
        )
    if name in _SYNC and not is_blocking():
        raise InvalidOption(
            f"This {name} is sync, so it would block the event loop. "
            "Use the call's sync form, such as delay() or send(), or an async connection."
        )
    return (_SYNC.get(name) or _ASYNC.get(name) or _EITHER[name])(given)


@functools.lru_cache(maxsize=64)
def _known_name(kind: type) -> str | None:
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((name for name in names if name in _SYNC or name in _ASYNC or name in _EITHER), None)


def _not_a_connection(given: object) -> InvalidOption:
    kind = given.__class__.__name__
    fix = next(
        (fix for words, fix in _NEAR_MISSES.items() if any(word in kind.lower() for word in words)),
        "Pass an open connection of psycopg, psycopg2, asyncpg, sqlite3, aiosqlite or Django, "
        "or a connection or session of SQLAlchemy.",
    )
    # Never the value, which may be a URL with its password.
    return InvalidOption(f"connection= cannot be of the type {kind}. {fix}")
