"""Redis as broker and store, in the layout of Node's Bull 4."""

from __future__ import annotations

from functools import partial

from bullwork.brokers.contracts import Backend, Feature
from bullwork.brokers.redis.broker import RedisBroker
from bullwork.brokers.redis.bus import RedisBus
from bullwork.brokers.redis.client import address
from bullwork.brokers.redis.client.client import Client
from bullwork.brokers.redis.client.subscriptions import Subscriptions
from bullwork.brokers.redis.keys import RedisKeys
from bullwork.brokers.redis.ledger import RedisLedger
from bullwork.brokers.redis.permits import RedisPermits
from bullwork.brokers.redis.watches import Watches
from bullwork.support.bridge import PerLoop


def open_redis(url: str, namespace: str) -> Backend:
    client = Client(address.parse(url), namespace)
    subscriptions = PerLoop(partial(Subscriptions, client), Subscriptions.close)
    watches = Watches(client, subscriptions)
    broker = RedisBroker(client, subscriptions, watches)
    lacking = {Feature.TRANSACTIONS, Feature.EFFECTS} if client.address.mode == "cluster" else {Feature.TRANSACTIONS}
    return Backend(
        label=client.address.label,
        broker=broker,
        bus=RedisBus(client, subscriptions),
        features=frozenset(Feature) - lacking,
        jobs=broker.jobs,
        ledger=RedisLedger(client),
        permits=RedisPermits(client),
        keys=RedisKeys(client),
        shared=True,
    )
