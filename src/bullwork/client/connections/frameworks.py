"""SQLAlchemy's and Django's connections.

Statements go through the framework and never to the driver under it. SQLAlchemy begins a transaction or savepoint only
when it runs a statement, so one that went past it would survive the rollback.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from bullwork.brokers.contracts import UserConnection
from bullwork.client.connections.drivers import first_value, require_open
from bullwork.client.connections.statements import Rows, Statements, on_cursor
from bullwork.errors import InvalidOption
from bullwork.support.bridge import is_blocking

T = TypeVar("T")

_PLACEHOLDER = re.compile(r"\?(\d*)")


class SqlAlchemy(UserConnection):
    """A Connection or a Session."""

    def __init__(self, given: Any) -> None:
        self._given = given
        if hasattr(given, "get_bind"):
            engine = _bind_of(given).engine
        else:
            require_open(lambda: given.closed)
            engine = given.engine
        self.database, self.address = engine.dialect.name, id(engine.pool)

    async def query(self, sql: str, argument: str) -> Any:
        return await self._call(lambda connection: connection.scalar(_text(sql), {"argument": argument}))

    async def run(self, work: Callable[[Any], T]) -> T:
        def on(connection: Any) -> T:
            def send(sql: str, each: list[tuple[Any, ...]]) -> Rows:
                result = connection.exec_driver_sql(sql, each)
                return Rows(result) if result.returns_rows else Rows((), result.rowcount, result.lastrowid)

            return Statements(connection.connection.driver_connection, send).run(work)

        return await self._call(on)

    async def _call(self, work: Callable[[Any], T]) -> T:
        return work(_connection_of(self._given))


class AsyncSqlAlchemy(SqlAlchemy):
    """An AsyncConnection or an AsyncSession."""

    async def _call(self, work: Callable[[Any], T]) -> T:
        value: T = await self._given.run_sync(lambda given: work(_connection_of(given)))
        return value


def _connection_of(given: Any) -> Any:
    return given.connection() if hasattr(given, "get_bind") else given


def _bind_of(session: Any) -> Any:
    try:
        return session.get_bind()
    except importlib.import_module("sqlalchemy.exc").UnboundExecutionError:
        raise InvalidOption(
            "The session has no engine of its own. If it has one for each model, "
            "pass session.connection(bind_arguments={'mapper': YourModel})."
        ) from None


@functools.lru_cache(maxsize=16)
def _text(sql: str) -> Any:
    return importlib.import_module("sqlalchemy").text(sql.replace("$1", ":argument"))


class Django(UserConnection):
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.database = connection.vendor
        self.address = tuple(connection.settings_dict[key] for key in ("HOST", "PORT", "NAME"))

    async def query(self, sql: str, argument: str) -> Any:
        def on(connection: Any, cursor: Any) -> Any:
            cursor.execute(sql.replace("$1", "%s"), (argument,))
            return first_value(cursor.fetchone())

        return await self._call(on)

    async def run(self, work: Callable[[Any], T]) -> T:
        def on(connection: Any, cursor: Any) -> T:
            def send(sql: str, each: list[tuple[Any, ...]]) -> Rows:
                if not each[0]:
                    return on_cursor(cursor, sql, [None])
                sql, order = _in_format_style(sql)
                return on_cursor(cursor, sql, [[values[index] for index in order] for values in each])

            return Statements(connection.connection, send).run(work)

        return await self._call(on)

    async def _call(self, work: Callable[[Any, Any], T]) -> T:
        def on(connection: Any) -> T:
            with connection.cursor() as cursor:
                return work(connection, cursor)

        if is_blocking():
            return on(self._connection)
        # As the ORM's async methods do. That thread has the connection, and any atomic() block around async_to_sync.
        connections, alias = importlib.import_module("django.db").connections, self._connection.alias
        value: T = await importlib.import_module("asgiref.sync").sync_to_async(lambda: on(connections[alias]))()
        return value


@functools.lru_cache(maxsize=64)
def _in_format_style(sql: str) -> tuple[str, list[int]]:
    """The statement with `%s` for each `?` and `?N`, and which parameter goes with each."""
    following = itertools.count()
    order = [int(number) - 1 if number else next(following) for number in _PLACEHOLDER.findall(sql)]
    return _PLACEHOLDER.sub("%s", sql.replace("%", "%%")), order
