"""PostgreSQL as broker and store.

Each operation calls one of the SQL functions in functions/. It therefore takes one round trip, and the server keeps its
query plans, even behind a pooler.
"""

from __future__ import annotations

import psycopg

from bullwork.brokers.contracts import Backend, Feature
from bullwork.brokers.postgres import address
from bullwork.brokers.postgres.broker import PostgresBroker
from bullwork.brokers.postgres.bus import PostgresBus
from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.jobs import PostgresJobs
from bullwork.brokers.postgres.keys import PostgresKeys
from bullwork.brokers.postgres.ledger import PostgresLedger
from bullwork.brokers.postgres.permits import PostgresPermits
from bullwork.errors import Unsupported


def open_postgres(url: str, namespace: str) -> Backend:
    if not psycopg.capabilities.has_pipeline():
        raise Unsupported("bullwork needs libpq 14 or newer. Install psycopg[binary], which comes with one.")
    client = Client(address.parse(url), namespace)
    broker = PostgresBroker(client)
    return Backend(
        label=client.label,
        broker=broker,
        bus=PostgresBus(client),
        features=frozenset(Feature) - {Feature.BULL},
        jobs=PostgresJobs(client, broker),
        ledger=PostgresLedger(client),
        permits=PostgresPermits(client),
        keys=PostgresKeys(client),
        schemas=(client,),
    )
