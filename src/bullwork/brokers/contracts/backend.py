"""The contracts of one set-up together, and what it can do."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from bullwork.brokers.contracts.broker import Broker
from bullwork.brokers.contracts.bus import Bus
from bullwork.brokers.contracts.jobs import Jobs
from bullwork.brokers.contracts.keys import Keys
from bullwork.brokers.contracts.ledger import Ledger
from bullwork.brokers.contracts.permits import Permits
from bullwork.brokers.contracts.schema import Migrated, Schema
from bullwork.errors import Unsupported


class Feature(enum.Enum):
    """Something that not every set-up can do. The value says what, and how to get it."""

    LIFO = "LIFO order", "Use PostgreSQL, Redis or SQLite as the broker."
    PRIORITY = "Job priority", "Use an urgent queue ahead of the others, or PostgreSQL, Redis or SQLite as the broker."
    LISTING = "Listing jobs", "Use PostgreSQL, Redis or SQLite as the broker."
    FAIR_KEYS = "A fair_key", "Use PostgreSQL, Redis or SQLite as the broker."
    ORDER_KEYS = "An order_key", "Give App a store with results='postgresql://...', 'redis://...' or 'sqlite:///...'."
    NUMBERED = "A numbered id", "Give App a store with results='postgresql://...', 'redis://...' or 'sqlite:///...'."
    RESULTS = "Reading a result", "Give App a store with results='postgresql://...', 'redis://...' or 'sqlite:///...'."
    STORE = "This", "Give App a store with results='postgresql://...', 'redis://...' or 'sqlite:///...'."
    TIMED_LEASES = (
        "A lease that lapses while its worker stays connected",
        "Use PostgreSQL, Redis or SQLite as the broker.",
    )
    EFFECTS = (
        "Committing a follow-up with its job",
        "Use PostgreSQL, SQLite, or Redis without Cluster, as broker and store.",
    )
    TRANSACTIONS = (
        "Enqueuing through connection=",
        "Use the PostgreSQL or SQLite database that holds your rows as broker and store, or enqueue after the commit.",
    )
    BULL = "An option of Bull's", "Use Redis as the broker."


@dataclass(frozen=True)
class Backend:
    """One set-up: a broker and whatever store goes with it."""

    #: Says where it is. It has no password, so it can be logged.
    label: str
    broker: Broker
    bus: Bus
    features: frozenset[Feature]
    #: These three are set if and only if the features include STORE.
    jobs: Jobs | None = None
    ledger: Ledger | None = None
    permits: Permits | None = None
    #: Set if and only if the features include ORDER_KEYS. A set-up with FAIR_KEYS has that feature too.
    keys: Keys | None = None
    #: Other applications may be using the same server.
    shared: bool = False
    #: Whatever it stores is lost when this process ends.
    in_memory: bool = False
    #: It belongs to a test's `Sandbox`, so only this process can run its jobs.
    is_sandbox: bool = False
    #: The schemas of the broker and of the store, if they have tables.
    schemas: tuple[Schema, ...] = ()

    async def migrate(self) -> list[Migrated]:
        return [await schema.migrate() for schema in self.schemas]

    def migration_sql(self) -> str | None:
        """None unless the broker or the store is PostgreSQL."""
        return next(filter(None, (schema.sql() for schema in self.schemas)), None)

    def require(self, feature: Feature, what: str | None = None) -> None:
        if feature not in self.features:
            subject, fix = feature.value
            raise Unsupported(f"{what or subject} is not possible with this set-up ({self.label}). {fix}")

    def need_jobs(self, what: str) -> Jobs:
        self.require(Feature.STORE, what)
        assert self.jobs is not None
        return self.jobs

    def need_permits(self, what: str) -> Permits:
        self.require(Feature.STORE, what)
        assert self.permits is not None
        return self.permits

    def need_ledger(self, what: str) -> Ledger:
        self.require(Feature.STORE, what)
        assert self.ledger is not None
        return self.ledger
