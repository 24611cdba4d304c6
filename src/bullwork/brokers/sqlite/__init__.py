"""SQLite as broker and store. `memory://` is the same code on a database that has no file."""

from __future__ import annotations

import sqlite3
import weakref

from bullwork.brokers.contracts import Backend, Feature
from bullwork.brokers.sqlite.broker import SqliteBroker
from bullwork.brokers.sqlite.bus import SqliteBus
from bullwork.brokers.sqlite.database import Database
from bullwork.brokers.sqlite.jobs import SqliteJobs
from bullwork.brokers.sqlite.keys import SqliteKeys
from bullwork.brokers.sqlite.ledger import SqliteLedger
from bullwork.brokers.sqlite.permits import SqlitePermits
from bullwork.brokers.sqlite.retention import Retention
from bullwork.brokers.sqlite.rows import Queues
from bullwork.brokers.sqlite.settling import Settler
from bullwork.errors import InvalidOption, Unsupported

_named_memories: weakref.WeakValueDictionary[str, Database] = weakref.WeakValueDictionary()


def open_sqlite(url: str, namespace: str) -> Backend:
    if sqlite3.sqlite_version_info < (3, 35):
        raise Unsupported(f"bullwork needs SQLite 3.35 or newer; this Python has {sqlite3.sqlite_version}.")
    database = _database(url)
    queues, retention = Queues(namespace), Retention()
    ledger = SqliteLedger(database, namespace)
    return Backend(
        label=f"SQLite {database.path}" if database.path else "memory",
        broker=SqliteBroker(database, queues, retention, ledger, Settler(queues, retention, ledger)),
        bus=SqliteBus(database, namespace),
        features=frozenset(Feature) - {Feature.BULL},
        jobs=SqliteJobs(database, queues, retention),
        ledger=ledger,
        permits=SqlitePermits(database, namespace),
        keys=SqliteKeys(database, queues),
        in_memory=not database.path,
        schemas=(database,) if database.path else (),
    )


def _database(url: str) -> Database:
    scheme, _, rest = url.partition("://")
    if scheme == "memory":
        return _named_memories.setdefault(rest, Database(None)) if rest else Database(None)
    if rest == "/:memory:":
        raise InvalidOption("For a queue in memory, use the URL 'memory://'.")
    if not rest.startswith("/") or rest == "/":
        raise InvalidOption(
            "The SQLite URL names no file. Write 'sqlite:///relative.db' with three slashes, or "
            "'sqlite:////absolute/path.db' with four."
        )
    if "=" in rest.partition("?")[2]:
        raise InvalidOption("A SQLite URL takes no parameters. Remove the '?' and what follows.")
    return Database(rest[1:])
