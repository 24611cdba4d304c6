"""Adapters for database drivers' connections. Each bypasses the row and cursor factories that the user has set."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from bullwork.brokers.contracts import UserConnection
from bullwork.client.connections.statements import Rows, Statements, on_cursor
from bullwork.errors import InvalidOption

T = TypeVar("T")


def require_open(is_closed: Callable[[], object]) -> None:
    """Raises InvalidOption if `is_closed()` is true or raises, as some libraries do for a closed connection."""
    try:
        if not is_closed():
            return
        cause = None
    except Exception as error:
        cause = error
    raise InvalidOption(
        "The connection is closed, not yet opened or back in its pool, so nothing was enqueued. "
        "Make the call inside the block that holds the transaction."
    ) from cause


def first_value(row: Any) -> Any:
    return None if row is None else row[0]


class Psycopg(UserConnection):
    database = "postgresql"

    def __init__(self, connection: Any) -> None:
        require_open(lambda: connection.closed)
        self._connection = connection
        self.address = connection.pgconn.host, connection.pgconn.port, connection.pgconn.db

    async def query(self, sql: str, argument: str) -> Any:
        cursor, sql = self._cursor_for(sql)
        with cursor:
            return first_value(cursor.execute(sql, (argument,)).fetchone())

    def _cursor_for(self, sql: str) -> tuple[Any, str]:
        cursor = self._connection.cursor(row_factory=lambda _: tuple)
        is_raw = any(kind.__name__ in ("RawCursor", "AsyncRawCursor") for kind in cursor.__class__.__mro__)
        return cursor, sql if is_raw else sql.replace("$1", "%s")


class AsyncPsycopg(Psycopg):
    async def query(self, sql: str, argument: str) -> Any:
        cursor, sql = self._cursor_for(sql)
        async with cursor:
            await cursor.execute(sql, (argument,))
            return first_value(await cursor.fetchone())


class Psycopg2(UserConnection):
    database = "postgresql"

    def __init__(self, connection: Any) -> None:
        require_open(lambda: connection.closed)
        if connection.async_:
            raise InvalidOption(
                "psycopg2's asynchronous mode cannot be used. Use psycopg's AsyncConnection or asyncpg."
            )
        self._connection = connection
        self.address = connection.dsn

    async def query(self, sql: str, argument: str) -> Any:
        plain = importlib.import_module("psycopg2.extensions").cursor
        with self._connection.cursor(cursor_factory=plain) as cursor:
            cursor.execute(sql.replace("$1", "%s"), (argument,))
            return first_value(cursor.fetchone())


class Asyncpg(UserConnection):
    database = "postgresql"

    def __init__(self, connection: Any) -> None:
        require_open(connection.is_closed)
        self._connection = connection
        self.address = connection.get_server_pid()

    async def query(self, sql: str, argument: str) -> Any:
        return await self._connection.fetchval(sql, argument)


class Sqlite3(UserConnection):
    database = "sqlite"

    def __init__(self, connection: Any) -> None:
        require_open(lambda: connection.in_transaction is None)
        self._connection = connection

    async def run(self, work: Callable[[Any], T]) -> T:
        with closing(self._connection.cursor()) as cursor:
            cursor.row_factory = None
            return Statements(self._connection, lambda sql, each: on_cursor(cursor, sql, each)).run(work)


class Aiosqlite(Sqlite3):
    """The broker's code is sync, so it runs in a thread and sends each statement back to the caller's loop."""

    # One thread for each connection keeps concurrent calls on it apart. A shared pool could fill with calls that wait
    # for the write lock, and leave no thread for the connection that holds it.
    _threads: WeakKeyDictionary[Any, ThreadPoolExecutor] = WeakKeyDictionary()  # noqa: RUF012

    async def run(self, work: Callable[[Any], T]) -> T:
        loop = asyncio.get_running_loop()
        statements = Statements(
            self._connection, lambda sql, each: asyncio.run_coroutine_threadsafe(self._send(sql, each), loop).result()
        )
        if (thread := self._threads.get(self._connection)) is None:
            thread = self._threads[self._connection] = ThreadPoolExecutor(1, "bullwork-aiosqlite")
        running = loop.run_in_executor(thread, statements.run, work)
        try:
            return await asyncio.shield(running)
        finally:
            # A cancelled caller rolls back next. Statements that came after that would be outside its transaction.
            while not running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([running])

    async def _send(self, sql: str, each: list[tuple[Any, ...]]) -> Rows:
        db = self._connection
        cursor = await (db.execute(sql, each[0]) if len(each) == 1 else db.executemany(sql, each))
        cursor.row_factory = None
        return Rows(await cursor.fetchall() if cursor.description else (), cursor.rowcount, cursor.lastrowid)
