"""Enqueuing through a user's own connection to the queue's file.

That connection may hold the file's one write lock, so everything goes through it, even making the tables.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from sqlite3 import Connection

from bullwork.brokers.contracts import Transaction, UserConnection, Write
from bullwork.brokers.sqlite import rows, schema
from bullwork.brokers.sqlite.connection import T, Work
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.settling import Settler
from bullwork.errors import InvalidOption
from bullwork.model.effects import Effects
from bullwork.model.message import Message

# A write that changes nothing. The driver opens a transaction for it exactly if it would for the user's own INSERT.
# It comes before any read, because SQLite waits for the write lock only in a transaction that has not read yet.
_TAKE_WRITE_LOCK = "UPDATE bullwork_schema SET version = version WHERE 0"


class SqliteTransaction(Transaction):
    def __init__(self, connection: UserConnection, database: Database, queues: rows.Queues, settler: Settler) -> None:
        self._connection = connection
        self._path = database.path
        self._commits = database.commits
        self._queues = queues
        self._settler = settler
        if connection.database != "sqlite":
            raise self._elsewhere(f"a {connection.database} database")

    async def enqueue(self, messages: Sequence[Message]) -> Mapping[str, str]:
        return await self._write(lambda db: self._queues.enqueue(db, messages, time.time()))

    async def take_numbers(self, queue: str, count: int) -> int:
        return await self._write(lambda db: rows.take_numbers(db, self._queues.make(db, queue), count))

    async def write(self, writes: Sequence[Write], jobs: Sequence[Message] = ()) -> bool:
        return await self._write(lambda db: self._settler.apply_effects(db, Effects(writes, jobs), time.time()))

    async def _write(self, work: Work[T]) -> T:
        def transact(db: Connection) -> T:
            self._require_same_file(db)
            try:
                db.execute(_TAKE_WRITE_LOCK)
            except Exception as error:  # Each library has classes of its own.
                if "no such table" not in str(error):
                    raise
                with _atomically(db):
                    schema.bring_up_to_date(db, self._path)
                db.execute(_TAKE_WRITE_LOCK)
            with _atomically(db):
                schema.bring_up_to_date(db, self._path)
                return work(db)

        value = await self._connection.run(transact)
        self._commits.tell_other_processes()
        return value

    def _require_same_file(self, db: Connection) -> None:
        # Only the main file will do: in WAL mode, a commit is not atomic across attached ones.
        theirs = db.execute("PRAGMA database_list").fetchall()[0][2]
        with suppress(OSError):
            if self._path and os.path.samefile(theirs, self._path):
                return
        raise self._elsewhere(theirs or "a database in memory")

    def _elsewhere(self, theirs: str) -> InvalidOption:
        return InvalidOption(
            f"The connection is to {theirs}, but this app's jobs are in {self._path or 'its own memory'}, so no worker "
            "would see the job. Give App the URL of the database that holds your rows, or leave out connection=."
        )


@contextmanager
def _atomically(db: Connection) -> Iterator[None]:
    """Makes several statements atomic. It ends only what it began, so the user's transaction stays as it was."""
    if db.in_transaction:
        begin, keep, undo = "SAVEPOINT bullwork", "RELEASE bullwork", ["ROLLBACK TO bullwork", "RELEASE bullwork"]
    else:
        begin, keep, undo = "BEGIN IMMEDIATE", "COMMIT", ["ROLLBACK"]
    db.execute(begin)
    try:
        yield
        db.execute(keep)
    except BaseException:
        # After some errors, such as a full disk, SQLite has rolled back already.
        with suppress(Exception):
            for statement in undo:
                db.execute(statement)
        raise
