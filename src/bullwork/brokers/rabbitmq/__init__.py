"""RabbitMQ as a broker. It keeps no results: `brokers.split` joins it to a store."""

from __future__ import annotations

from bullwork.brokers.contracts import Backend, StoreClock
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.broker import RabbitBroker
from bullwork.brokers.rabbitmq.bus import RabbitBus
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.clock import ServerClock


def open_rabbitmq(url: str, namespace: str) -> Backend:
    client = Client(Address.parse(url), namespace)
    client.clock = StoreClock(ServerClock(client).read)
    return Backend(client.address.label, RabbitBroker(client), RabbitBus(client), features=frozenset(), shared=True)
