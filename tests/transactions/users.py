"""Each kind of connection, opened and used in its library's own way, behind one async interface."""

import inspect
import sqlite3
import sys
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import aiosqlite
import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio


class Abort(Exception):
    pass


async def done(value):
    return await value if inspect.isawaitable(value) else value


@asynccontextmanager
async def entered(manager):
    if hasattr(manager, "__aenter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


class User:
    """Without `begin` the driver opens a transaction by itself, and without `nest` savepoints are plain SQL."""

    def __init__(self, connection, *, is_async=False, execute=None, begin=None, nest=None):
        self.connection, self.is_async = connection, is_async
        self._execute = execute or connection.execute
        self._begin = begin or (lambda: self._between(None, connection.commit, connection.rollback))
        self._nest = nest or (lambda: self._between("SAVEPOINT mine", "RELEASE mine", "ROLLBACK TO mine"))

    async def execute(self, sql):
        await done(self._execute(sql))

    async def add_order(self, number):
        await self.execute(f"INSERT INTO orders VALUES ({number})")

    async def call(self, target, method, *args, **options):
        return await done(getattr(target, f"a{method}" if self.is_async else method)(*args, **options))

    async def delay(self, task, *args, **options):
        return await self.call(task.using(connection=self.connection, **options), "delay", *args)

    def transaction(self):
        return entered(self._begin())

    def savepoint(self):
        return entered(self._nest())

    @asynccontextmanager
    async def rolled_back(self, block=None):
        with suppress(Abort):
            async with block or self.transaction():
                yield
                raise Abort

    @asynccontextmanager
    async def _between(self, begin, keep, undo):
        async def do(step):
            await (self.execute(step) if isinstance(step, str) else done(step and step()))

        await do(begin)
        try:
            yield
        except BaseException:
            await do(undo)
            raise
        await do(keep)


def path_of(url):
    return url.removeprefix("sqlite:///")


def as_dict(cursor, row):
    return {column[0]: value for column, value in zip(cursor.description, row, strict=True)}


@contextmanager
def sqlite(url, **options):
    with closing(sqlite3.connect(path_of(url), timeout=60, **options)) as connection:
        connection.row_factory, connection.text_factory = as_dict, bytes
        yield User(connection)
        assert (connection.row_factory, connection.text_factory) == (as_dict, bytes)


@contextmanager
def sqlite_with_begin(url):
    with closing(sqlite3.connect(path_of(url), timeout=60, isolation_level=None)) as connection:
        yield (user := User(connection, begin=lambda: user._between("BEGIN", "COMMIT", "ROLLBACK")))


@asynccontextmanager
async def aiosqlite_(url, **options):
    async with aiosqlite.connect(path_of(url), timeout=60, **options) as connection:
        connection.row_factory, connection.text_factory = as_dict, bytes
        yield User(connection, is_async=True)


@contextmanager
def psycopg_(url, **options):
    with closing(psycopg.connect(url, row_factory=dict_row, **options)) as connection:
        yield User(connection, begin=connection.transaction if connection.autocommit else None)


@asynccontextmanager
async def async_psycopg(url, **options):
    async with await psycopg.AsyncConnection.connect(url, row_factory=dict_row, **options) as connection:
        yield User(connection, is_async=True, begin=connection.transaction, nest=connection.transaction)


@contextmanager
def psycopg2_(url):
    with closing(psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)) as connection:
        yield User(connection, execute=lambda sql: connection.cursor().execute(sql), begin=lambda: connection)


@asynccontextmanager
async def asyncpg_(url):
    connection = await asyncpg.connect(url)
    try:
        yield User(connection, is_async=True, begin=connection.transaction, nest=connection.transaction)
    finally:
        await connection.close()


@asynccontextmanager
async def asyncpg_pooled(url):
    async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool, pool.acquire() as connection:
        yield User(connection, is_async=True, begin=connection.transaction, nest=connection.transaction)


def alchemy(driver, shape, **options):
    is_async = driver in ("aiosqlite", "asyncpg", "psycopg_async")

    @asynccontextmanager
    async def open_user(url):
        create = sqlalchemy_asyncio.create_async_engine if is_async else sqlalchemy.create_engine
        patience = {"timeout": 60} if url.startswith("sqlite") else {}
        engine = create(url.replace(":", f"+{driver}:", 1), connect_args=patience, **options)
        sessions = (sqlalchemy_asyncio.async_sessionmaker if is_async else orm.sessionmaker)(engine)
        if shape == "scoped":
            given = (sqlalchemy_asyncio.async_scoped_session if is_async else orm.scoped_session)(sessions, lambda: 1)
        else:
            given = sessions() if shape == "session" else await done(engine.connect())
        try:
            yield User(
                given,
                is_async=is_async,
                execute=lambda sql: given.execute(sqlalchemy.text(sql)),
                begin=given.begin,
                nest=given.begin_nested,
            )
        finally:
            await done(given.close())
            await done(engine.dispose())

    return open_user


SQLITE = {
    "sqlite3": sqlite,
    "sqlite3-begin": sqlite_with_begin,
    "aiosqlite": aiosqlite_,
    "sqlalchemy-connection-sqlite3": alchemy("pysqlite", "connection"),
    "sqlalchemy-session-sqlite3": alchemy("pysqlite", "session", paramstyle="named"),
    "sqlalchemy-scoped-sqlite3": alchemy("pysqlite", "scoped"),
    "sqlalchemy-connection-aiosqlite": alchemy("aiosqlite", "connection"),
    "sqlalchemy-session-aiosqlite": alchemy("aiosqlite", "session"),
    "sqlalchemy-scoped-aiosqlite": alchemy("aiosqlite", "scoped"),
}
if sys.version_info >= (3, 12):
    SQLITE["sqlite3-pep249"] = lambda url: sqlite(url, autocommit=False)

POSTGRES = {
    "psycopg": psycopg_,
    "psycopg-raw-cursor": lambda url: psycopg_(url, autocommit=True, cursor_factory=psycopg.RawCursor),
    "psycopg-client-cursor": lambda url: psycopg_(url, cursor_factory=psycopg.ClientCursor),
    "psycopg-async": async_psycopg,
    "psycopg2": psycopg2_,
    "asyncpg": asyncpg_,
    "asyncpg-pooled": asyncpg_pooled,
    "sqlalchemy-connection-psycopg": alchemy("psycopg", "connection"),
    "sqlalchemy-session-psycopg2": alchemy("psycopg2", "session"),
    "sqlalchemy-scoped-psycopg": alchemy("psycopg", "scoped"),
    "sqlalchemy-connection-asyncpg": alchemy("asyncpg", "connection"),
    "sqlalchemy-session-asyncpg": alchemy("asyncpg", "session"),
    "sqlalchemy-scoped-psycopg-async": alchemy("psycopg_async", "scoped"),
}
KINDS = SQLITE | POSTGRES
ONE_FOR_EACH_DATABASE = ["sqlite3", "psycopg"]
