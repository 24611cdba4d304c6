"""Calls the schema's functions in one PostgreSQL database, and tries again after a failure that may pass."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import psycopg

from bullwork.brokers.contracts import StoreClock
from bullwork.brokers.contracts.schema import Migrated, Schema
from bullwork.brokers.postgres import failures, schema
from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.background import BackgroundTask
from bullwork.brokers.postgres.connection import Connection, ServerError
from bullwork.brokers.postgres.names import QueueKey, queue_key, shared_prefix
from bullwork.brokers.postgres.notifications import Notifications
from bullwork.brokers.postgres.pool import Pool
from bullwork.brokers.postgres.statements import Rows, Statement, call_of
from bullwork.brokers.slicing import slices
from bullwork.errors import BullworkError
from bullwork.support import bridge, native

T = TypeVar("T")
B = TypeVar("B", bound=BackgroundTask)

# A worker's loop, the background loop, sync callers and LISTEN have one connection each.
_RESERVED_CONNECTIONS = 4
_DELETE_EXPIRED_EVERY = 1.0


class Client(Schema):
    def __init__(self, address: Address, namespace: str) -> None:
        self.label = f"PostgreSQL at {address.label}"
        self.namespace = namespace
        #: The prefix of the stored names that belong to the namespace rather than to a queue.
        self.prefix = shared_prefix(namespace)
        self.clock = StoreClock(self._read_time)
        self.notifications = Notifications(address)
        self._address = address
        self._pool, self._forks = self._new_pool(), bridge.fork_count()
        self._delete_expired_at = 0.0
        self._backgrounds: list[bridge.PerLoop[Any]] = []

    def queue(self, name: str) -> QueueKey:
        return queue_key(self.namespace, name)

    def per_loop(self, create: Callable[[], B]) -> bridge.PerLoop[B]:
        """Keeps one background task for each event loop, and stops them when this client is closed."""
        self._backgrounds.append(tasks := bridge.PerLoop(create, BackgroundTask.close))
        return tasks

    async def execute(self, statement: Statement) -> Rows:
        return (await self.run(lambda connection: connection.execute([statement])))[0]

    async def call(self, function: str, *arguments: object) -> Rows:
        return await self.execute(call_of(function, *arguments))

    async def value(self, function: str, *arguments: object) -> Any:
        return (await self.call(function, *arguments))[0][0]

    async def column(self, function: str, *arguments: object) -> list[Any]:
        return [row[0] for row in await self.call(function, *arguments)]

    async def in_slices(self, function: str, queue: str, ids: Sequence[str], *more: object) -> list[Any]:
        """Calls the function with the queue and each slice of the jobs' keys. Returns the rows' first column."""
        key, found = self.queue(queue), []
        for some in slices(ids):
            found += await self.column(function, key.number, [key.prefix + id for id in some], *more)
        return found

    async def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Runs `work` on a connection from the pool. It may be run again, even after it has taken effect."""
        if bridge.is_blocking() and native.gevent():
            return await bridge.on_io_loop(self.run(work))
        began, pause = time.monotonic(), 0.0
        while True:
            try:
                return await self._own_pool().use(work)
            except BullworkError:
                raise
            except (ServerError, psycopg.Error) as error:
                failure, retry_for = failures.translate(error, self.label, self._address)
                if failures.affects_every_connection(error):
                    self._pool.drop_connections()
            if not retry_for or (pause and time.monotonic() > began + retry_for):
                # This is outside the except block, so that the driver's error is not its context. That error can quote
                # a password.
                raise failure
            await bridge.sleep(pause)
            pause = min(2 * pause + 0.01, 0.25)

    async def delete_expired(self) -> bool:
        """Deletes a slice of the expired ledger groups, limits, dedupe keys and broadcasts, at most once a second.

        Returns True if more may be left, and then the next call deletes again.
        """
        if time.monotonic() < self._delete_expired_at:
            return False
        self._delete_expired_at = time.monotonic() + _DELETE_EXPIRED_EVERY
        if has_more := bool(await self.value("tidy")):
            self._delete_expired_at = 0.0
        return has_more

    async def migrate(self) -> Migrated:
        async def found_version(connection: Connection) -> int:
            return connection.found_version

        self._own_pool().drop_connections()
        return Migrated(self.label, await self.run(found_version), schema.MIGRATIONS.latest)

    def sql(self) -> str:
        return schema.sql()

    async def close(self) -> None:
        for tasks in self._backgrounds:
            await tasks.close()
        await self.notifications.close()
        self._own_pool().drop_connections()

    def _new_pool(self) -> Pool:
        return Pool(self._connect, self._address.max_connections - _RESERVED_CONNECTIONS)

    def _own_pool(self) -> Pool:
        if self._forks != bridge.fork_count():
            self._pool, self._forks = self._new_pool(), bridge.fork_count()
        return self._pool

    async def _connect(self) -> Connection:
        connection = await Connection.open(self._address)
        try:
            await schema.bring_up_to_date(connection, self.label, may_migrate=self.migrates_on_first_use)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _read_time(self) -> float:
        [(now,)] = await self.execute(Statement(b"SELECT date_part('epoch', clock_timestamp())"))
        return float(now)
