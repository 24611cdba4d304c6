"""However many calls are made at once, they share a few channels."""

import asyncio
from contextlib import AsyncExitStack

from bullwork import BrokerUnavailable
from bullwork.brokers.rabbitmq.link import SHARED_CHANNELS
from tests.support.proxy import FaultProxy


def open_channels(server, name):
    connections = server.ctl("list_connections", "client_properties", "channels", "--no-table-headers").splitlines()
    return [int(line.split()[-1]) for line in connections if name in line]


async def test_thousands_of_calls_at_once_succeed_on_a_few_channels(make_app, rabbit_server, namespace):
    app = make_app(f"{rabbit_server.url}?name={namespace}@box")
    broker, bus = app.backend.broker, app.backend.bus
    await asyncio.gather(
        *(app.asend("t", countdown=600 if n % 10 == 0 else None) for n in range(3000)),
        *(broker.is_paused("default") for _ in range(200)),
        *(bus.publish("events", b"x") for _ in range(200)),
        *(broker.queues() for _ in range(20)),
    )
    assert await app.queue().acounts() == {"pending": 2700, "scheduled": 300}
    async with AsyncExitStack() as stack:
        inboxes = await asyncio.gather(*(stack.enter_async_context(bus.subscribe("news")) for _ in range(2100)))
        await bus.publish("news", b"hello")
        assert {await inbox.get() for inbox in inboxes} == {b"hello"}
    assert not await bus.has_listeners("news")
    counts = open_channels(rabbit_server, f"{namespace}@box")
    assert len(counts) == 2 and max(counts) <= SHARED_CHANNELS


async def test_a_long_line_of_calls_ends_when_the_server_stops_answering(make_app, rabbit_server, monkeypatch):
    with FaultProxy(rabbit_server.port) as proxy:
        app = make_app(f"amqp://127.0.0.1:{proxy.port}")
        await app.asend("t")
        monkeypatch.setattr("bullwork.brokers.rabbitmq.link.Link.call.__defaults__", (1.0,))
        proxy.swallow()
        calls = asyncio.gather(*(app.asend("t") for _ in range(500)), return_exceptions=True)
        assert {type(error) for error in await asyncio.wait_for(calls, 20)} == {BrokerUnavailable}
