"""Calls to one PostgreSQL database: on which connection, when to try again, and what a failure means."""

from __future__ import annotations

import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import psycopg

from bullwork.brokers import urls
from bullwork.brokers.contracts import StoreClock
from bullwork.brokers.contracts.schema import Migrated, Schema
from bullwork.brokers.postgres import schema
from bullwork.brokers.postgres.address import Address
from bullwork.brokers.postgres.keys import QueueKey, queue_key, shared_prefix
from bullwork.brokers.postgres.link import Link, ServerError
from bullwork.brokers.postgres.notifications import Background, Notifications
from bullwork.brokers.postgres.pool import Pool
from bullwork.brokers.postgres.statements import Rows, Statement, call_of
from bullwork.brokers.slicing import slices
from bullwork.errors import BrokerRefused, BrokerUnavailable, BullworkError
from bullwork.support import bridge, native

T = TypeVar("T")
B = TypeVar("B", bound=Background)

#: A call is not tried again after this long: if its connection failed, and if it met a lock.
RETRY_WINDOW, LOCK_TIMEOUT = 3.0, 30.0
# A worker's loop, the background loop, sync callers and LISTEN have one connection each.
_RESERVED_CONNECTIONS = 4
_TIDY_EVERY = 1.0

# By SQLSTATE. Lost, shut down, no longer the primary, or idle too long. Or the schema was dropped or migrated.
_NEEDS_NEW_CONNECTION = ("08", "57P", "25006", "25P03", "3F000", "42883", "42P01", "26000", "0A000")
# The timeout of a lock, or a deadlock with a transaction of a user.
_CONTENDED = ("55P03", "40")
# An error in logging in has no code.
_DENIED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|no such (database|user)|permission denied"
    r"|not permitted to log in|certificate|invalid .* value|does not support SSL|unsupported startup parameter"
    r"|bad value|could not match|service .* not found|unrecognized configuration"
)
_LIBPQS_ADVICE = re.compile(r"^connection failed: | Is the server running [^?]*\?| This probably means [^.]*\.")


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
        self._tidy_at = 0.0
        self._backgrounds: list[bridge.PerLoop[Any]] = []

    def queue(self, name: str) -> QueueKey:
        return queue_key(self.namespace, name)

    def per_loop(self, create: Callable[[], B]) -> bridge.PerLoop[B]:
        """A task for each event loop, which stops when this client is closed."""
        self._backgrounds.append(tasks := bridge.PerLoop(create, Background.close))
        return tasks

    async def execute(self, statement: Statement) -> Rows:
        return (await self.run(lambda link: link.ask([statement])))[0]

    async def call(self, function: str, *arguments: object) -> Rows:
        return await self.execute(call_of(function, *arguments))

    async def value(self, function: str, *arguments: object) -> Any:
        return (await self.call(function, *arguments))[0][0]

    async def column(self, function: str, *arguments: object) -> list[Any]:
        return [row[0] for row in await self.call(function, *arguments)]

    async def in_slices(self, function: str, queue: str, ids: Sequence[str], *more: object) -> list[Any]:
        """Calls it with the queue and each slice of the jobs' keys. Returns the first column of all the calls."""
        key, found = self.queue(queue), []
        for some in slices(ids):
            found += await self.column(function, key.number, [key.prefix + id for id in some], *more)
        return found

    async def run(self, work: Callable[[Link], Awaitable[T]]) -> T:
        """`work` may be run again, also after it has taken effect."""
        if bridge.is_blocking() and native.gevent():
            return await bridge.on_io_loop(self.run(work))
        began, pause = time.monotonic(), 0.0
        while True:
            try:
                return await self._own_pool().use(work)
            except BullworkError:
                raise
            except (ServerError, psycopg.Error) as error:
                failure, patience = self._failure(error)
            if not patience or (pause and time.monotonic() > began + patience):
                # Raised out here so that the driver's error, which can quote a password, is not even its context.
                raise failure
            await bridge.sleep(pause)
            pause = min(2 * pause + 0.01, 0.25)

    async def tidy(self) -> bool:
        """About once a second, deletes a slice of the expired things of no queue. True if there may be more."""
        if time.monotonic() < self._tidy_at:
            return False
        self._tidy_at = time.monotonic() + _TIDY_EVERY
        if has_more := bool(await self.value("tidy")):
            self._tidy_at = 0.0
        return has_more

    async def migrate(self) -> Migrated:
        async def found_version(link: Link) -> int:
            return link.found_version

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

    async def _connect(self) -> Link:
        link = await Link.open(self._address)
        try:
            await schema.bring_up_to_date(link, self.label, may_migrate=self.migrates_on_first_use)
        except BaseException:
            link.close()
            raise
        return link

    def _failure(self, error: Exception) -> tuple[BrokerUnavailable, float]:
        """The driver's error as ours, and for how long the call is worth trying again."""
        text = _LIBPQS_ADVICE.sub("", " ".join(str(error).split())).rstrip(".")
        is_denied = bool(_DENIED.search(text))
        if self._address.label.endswith("://***"):
            # The URL is so unclear that what we took for a host, a user or a database may hold the password.
            text = re.sub(r"""".*"|'.*'""", "***", text)
        code = error.code if isinstance(error, ServerError) else "08006"
        if code == "42501":
            fix = "Grant this role the use of the schema bullwork and of what is in it, as docs/postgresql.md shows."
            return BrokerRefused(f"{self.label} refused us: {text}. {fix}"), 0
        if is_denied and code.startswith("08"):
            fix = "Check the URL, and its user, password and database."
            if self._address.settings.get("password") == "***":
                fix = f"The URL's password is three stars. {urls.UNMASK_SQLALCHEMYS}"
            return BrokerRefused(f"{self.label} refused us: {text}. {fix}"), 0
        if code.startswith(_NEEDS_NEW_CONNECTION):
            if isinstance(error, ServerError):
                self._pool.drop_connections()  # They may all still lead to the old primary.
            fix = "Check that it is running and reachable, and has connections to spare."
            return BrokerUnavailable(f"{self.label} is unavailable: {text}. {fix}"), RETRY_WINDOW
        if code.startswith(_CONTENDED):
            return BrokerUnavailable(
                f"{self.label} has kept a lock for {LOCK_TIMEOUT:g} s: {text}. An open transaction may have "
                "enqueued the same id or dedupe key, have made a debounced call for this job, or be holding up a "
                "migration. Commit it first."
            ), LOCK_TIMEOUT
        return BrokerUnavailable(f"{self.label} answered with an error: {text}."), 0

    async def _read_time(self) -> float:
        [(now,)] = await self.execute(Statement(b"SELECT date_part('epoch', clock_timestamp())"))
        return float(now)
