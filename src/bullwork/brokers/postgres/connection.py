"""One connection, driven through psycopg's libpq interface.

psycopg's cursors cannot time out on a silent server, and belong either to sync code or to one event loop. This class
serves any thread or loop, one call at a time. It sends all the statements of a call in one round trip.
"""

from __future__ import annotations

import asyncio
import math
import select
import weakref
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.statements import Rows, Statement
from bullwork.support.bridge import fork_count, is_blocking

BEGIN = Statement(b"BEGIN ISOLATION LEVEL READ COMMITTED")
COMMIT = Statement(b"COMMIT")
_SESSION = Statement(
    b"SELECT pg_backend_pid(), current_setting('default_transaction_isolation'), "
    b"current_setting('server_version_num')::integer, current_setting('server_encoding')"
)
# A call keeps its locks until the server has read all of it and sent most of the reply. With these settings, the server
# gives up on a client that was frozen or cut off halfway, which by default takes it hours or for ever.
_SET_TCP_TIMEOUTS = b"""SELECT set_config('tcp_user_timeout', '%dms', false),
    set_config('tcp_keepalives_idle', '%ds', false), set_config('tcp_keepalives_interval', '1s', false)"""
#: The connections of a parent process. They are kept so that they are never finalized in this one.
_inherited: list[object] = []


class ServerError(Exception):
    """The server refused a statement."""

    def __init__(self, result: PGresult) -> None:
        message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        super().__init__(message.decode(errors="replace"))
        #: The SQLSTATE. An error from libpq itself has none, and always means that the connection has failed.
        self.code = (result.error_field(DiagnosticField.SQLSTATE) or b"08006").decode()


class NoReply(psycopg.OperationalError):
    """The server has been silent for longer than `socket_timeout`."""


class Connection:
    """After a cancellation, or any error other than a `ServerError`, the connection is unusable and must be closed."""

    #: A pooler is in between, so a session's state does not last beyond a transaction.
    is_pooled = False
    server_version, server_encoding = 0, ""
    #: The schema's version before this connection brought it up to date.
    found_version = 0

    def __init__(self, driver: psycopg.BaseConnection[Any], timeout: float) -> None:
        self._pgconn = driver.pgconn
        self._socket = self._pgconn.socket
        self._timeout = timeout
        self._rows = Transformer(driver)
        self._sets_isolation = False
        self._prepared: dict[bytes, bytes] = {}
        self.close = weakref.finalize(self, _finish, driver, fork_count())
        # Left open at exit, since the background loop may still be using it.
        self.close.atexit = False
        self._pgconn.enter_pipeline_mode()

    @classmethod
    async def open(cls, address: Address) -> Connection:
        if is_blocking():
            connection = cls(psycopg.Connection.connect(autocommit=True, **address.settings), address.timeout)
        else:
            connection = cls(
                await psycopg.AsyncConnection.connect(autocommit=True, **address.settings), address.timeout
            )
        try:
            [[(process, isolation, connection.server_version, connection.server_encoding)]] = await connection.execute(
                [_SESSION]
            )
            # A pooler makes up the process id that a client is told as it logs in.
            connection.is_pooled = process != connection._pgconn.backend_pid
            if not connection.is_pooled:
                seconds = min(math.ceil(address.timeout), 3600)
                await connection.execute([Statement(_SET_TCP_TIMEOUTS % (1000 * seconds, seconds))])
        except BaseException:
            connection.close()
            raise
        connection._sets_isolation = isolation != "read committed"
        return connection

    def is_reusable(self) -> bool:
        return self._pgconn.transaction_status == TransactionStatus.IDLE

    async def execute(self, statements: Sequence[Statement]) -> list[Rows]:
        """Returns the rows of each statement. They run as one transaction, unless they begin or end their own."""
        if self._sets_isolation and statements[0] is not BEGIN and statements[-1] is not COMMIT:
            return (await self.execute([BEGIN, *statements, COMMIT]))[1:-1]
        names = [await self._name_of(each) for each in statements]
        for name, (sql, values, formats) in zip(names, statements, strict=True):
            if name:
                self._pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            else:
                self._pgconn.send_query_params(sql, values, None, formats, Format.BINARY)
        return await self._answers()

    def notifications(self) -> list[tuple[str, str]]:
        """Returns the channel and payload of each notification that has arrived."""
        self._pgconn.consume_input()
        return [(each.relname.decode(), each.extra.decode()) for each in iter(self._pgconn.notifies, None)]

    def fileno(self) -> int:
        return self._socket

    async def _name_of(self, statement: Statement) -> bytes | None:
        """Prepares a function's call on first use, and returns its name. Behind a pooler, nothing can be prepared."""
        name = self._prepared.get(statement.sql)
        if name is None and statement.values and not self.is_pooled:
            name = b"bullwork_%d" % len(self._prepared)
            self._pgconn.send_prepare(name, statement.sql)
            await self._answers()
            self._prepared[statement.sql] = name
        return name

    async def _answers(self) -> list[Rows]:
        pgconn = self._pgconn
        pgconn.pipeline_sync()
        while pgconn.flush():
            await self._receive(or_writable=True)
        answers: list[Rows] = []
        error = None
        while True:
            while pgconn.is_busy():
                await self._receive()
            if (result := pgconn.get_result()) is None:
                if pgconn.status != ConnStatus.OK:
                    raise error or psycopg.OperationalError("the connection was lost")
            elif (status := result.status) == ExecStatus.PIPELINE_SYNC:
                break
            elif status == ExecStatus.FATAL_ERROR:
                error = error or ServerError(result)
            else:
                answers.append(self._load(result) if result.ntuples else [])
        if self.is_pooled:
            # Drops the notifications meant for the session's previous client, which would pile up in libpq.
            self.notifications()
        if error:
            raise error
        return answers

    def _load(self, result: PGresult) -> Rows:
        self._rows.set_pgresult(result)
        rows = self._rows.load_rows(0, result.ntuples, tuple)
        self._rows.set_pgresult(None)
        return rows

    async def _receive(self, *, or_writable: bool = False) -> None:
        if is_blocking():
            poller = select.poll()
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if or_writable else 0))
            is_ready = bool(poller.poll(self._timeout * 1000))
        else:
            # It waits a second time, because a handler may have blocked the loop while the reply was arriving.
            is_ready = await self._wait(self._timeout, or_writable) or await self._wait(0.05, or_writable)
        if not is_ready:
            raise NoReply(f"no reply for {self._timeout:g} s")
        self._pgconn.consume_input()

    async def _wait(self, timeout: float, or_writable: bool) -> bool:
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[bool] = loop.create_future()
        timer = loop.call_later(timeout, _resolve, ready, False)
        loop.add_reader(self._socket, _resolve, ready, True)
        if or_writable:
            loop.add_writer(self._socket, _resolve, ready, True)
        try:
            return await ready
        finally:
            timer.cancel()
            loop.remove_reader(self._socket)
            if or_writable:
                loop.remove_writer(self._socket)


def _resolve(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)


def _finish(driver: psycopg.BaseConnection[Any], forks: int) -> None:
    """A forked child leaves the connection alone, since closing it would end its parent's session."""
    if forks == fork_count():
        driver.pgconn.finish()
    else:
        _inherited.append(driver)
