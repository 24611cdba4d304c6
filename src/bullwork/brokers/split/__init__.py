"""Joins a broker to a separate store, using only the store's ledger and bus.

A broker that keeps jobs by id stays in charge of them, and only their return values move to the store. `values.py`
describes that. With a transport, the store keeps each job's state, and a message only tells a worker to look at that
state. `outbox.py` is the place to start for that.
"""

from __future__ import annotations

import dataclasses

from bullwork.brokers.contracts import Backend, Feature, Transport
from bullwork.brokers.split.broker import SplitBroker
from bullwork.brokers.split.external_results import ExternalResultsBroker, ExternalResultsJobs
from bullwork.brokers.split.jobs import SplitJobs
from bullwork.brokers.split.keys import SplitKeys
from bullwork.brokers.split.outbox import Outbox
from bullwork.brokers.split.receipts import Receipts
from bullwork.brokers.split.values import Values

_FROM_THE_STORE = {Feature.STORE, Feature.RESULTS, Feature.NUMBERED, Feature.TIMED_LEASES}


def with_store(backend: Backend, store: Backend) -> Backend:
    ledger = store.need_ledger("Keeping results")
    joined = dataclasses.replace(
        backend,
        label=f"{backend.label} with results in {store.label}",
        features=(backend.features | _FROM_THE_STORE) - {Feature.EFFECTS, Feature.TRANSACTIONS},
        ledger=ledger,
        permits=store.permits,
        shared=backend.shared or store.shared,
    )
    if isinstance(backend.broker, Transport):
        outbox = Outbox(backend.broker, ledger, store.bus)
        jobs = SplitJobs(outbox)
        # The store's bus keeps working while the broker blocks publishers.
        joined = dataclasses.replace(joined, broker=SplitBroker(outbox, jobs, store.broker), jobs=jobs, bus=store.bus)
        if store.in_memory:
            # A blocked job is only in the store, so no other process would see it, and it would end with this one.
            return joined
        return dataclasses.replace(joined, keys=SplitKeys(outbox), features=joined.features | {Feature.ORDER_KEYS})
    values = Values(ledger, backend.broker)
    receipts = Receipts(ledger, backend.need_ledger("A separate store"))
    return dataclasses.replace(
        joined,
        broker=ExternalResultsBroker(backend.broker, values, store.broker),
        jobs=ExternalResultsJobs(backend.need_jobs("A separate store"), values, receipts, backend.broker.clock),
    )
