"""Long runs of messages that start no job, and acknowledgements out of order, and foreign properties."""

import asyncio
import time

import pika
import pytest

from bullwork.brokers import prefetch_growth
from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.rabbitmq import layout
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.client import Client
from bullwork.brokers.rabbitmq.layout import Outgoing
from bullwork.brokers.rabbitmq.queue_reader import QueueReader
from bullwork.model.message import Message, Options, State
from bullwork.model.transitions import Finish
from tests.support.waiting import auntil

RUN = 400


def messages(prefix, count, eta=None):
    return [Message(f"{prefix}{n}", "t", "q", b"{}", time.time(), Options(), eta=eta) for n in range(count)]


@pytest.fixture
async def client(rabbit_server, namespace):
    client = Client(Address.parse(rabbit_server.url), namespace)
    yield client
    await client.close()


@pytest.fixture(params=["revoked", "not due", "not due, with a store"])
async def blocked(request, make_app, rabbit_server, client):
    """A broker whose queue has five jobs behind a run of other messages."""
    backend = make_app(rabbit_server.url, results=None if request.param == "not due" else "memory://").backend
    if request.param == "revoked":
        await backend.broker.enqueue(run := messages("revoked", RUN))
        await backend.jobs.revoke_many("q", [each.id for each in run])
    else:
        # As when they come from one delay queue and need another.
        early = messages("early", RUN, eta=time.time() + 600)
        await client.run_publish(
            client.publish([Outgoing(client.layout.main("q"), layout.encode(each)) for each in early])
        )
    await backend.broker.enqueue(messages("job", 5))
    return backend.broker


async def test_one_slot_gets_past_a_long_run_in_few_claims_and_keeps_the_order(blocked):
    consumer = blocked.consumer(Subscriber(("q",), "holder", 60, 1))
    await consumer.open()
    try:
        for _ in range(6):
            if (claim := await consumer.exchange([], 1)).deliveries:
                break
            assert claim.more, "a burst worker would stop here"
        ran = claim.deliveries
        assert len(ran) == 1
        while len(ran) < 5:
            ran += (await consumer.exchange([Finish(ran[-1], State.SUCCESS)], 1)).deliveries
        assert [(each.id, each.redeliveries) for each in ran] == [(f"job{n}", 0) for n in range(5)]
    finally:
        await consumer.close()


async def test_jobs_that_came_with_a_long_run_go_to_another_worker(blocked):
    async def claimed(consumer, want):
        return [each.id for each in (await consumer.exchange([], want)).deliveries]

    async def rest():
        others.extend(await claimed(idle, 4))
        return len(others) == 4

    (busy, idle), others = (blocked.consumer(Subscriber(("q",), holder, 60, 4)) for holder in "ab"), []
    await asyncio.gather(busy.open(), idle.open())
    try:
        assert await auntil(lambda: claimed(busy, 1)) == ["job0"]
        await auntil(rest)
        assert sorted(others) == ["job1", "job2", "job3", "job4"]
    finally:
        await asyncio.gather(busy.close(), idle.close())


def test_the_prefetch_grows_little_over_large_messages():
    pace, large = prefetch_growth.PrefetchGrowth(), Message("id", "t", "q", bytes(2**20), 0.0, Options())
    pace.note([large] * 500, found_job=False)
    assert 1 < pace.widened(1) <= 9


async def test_acknowledgements_out_of_order_do_not_close_the_channel(client):
    async def work():
        await client.publish([Outgoing(spec := client.layout.main("q"), b"")] * 200)
        reader = QueueReader(await client.querying.channel(), spec.name)
        while len(reader.arrived) < 200:
            await reader.fetch(200 - len(reader.arrived))
        first, *middle, last = (delivery.tag for delivery in reader.arrived)
        reader.acknowledge(middle)
        reader.acknowledge([first, last])
        return await reader.count()

    assert await client.run_query(work()) == 0


def publish_with_header(url, queue, message, field):
    """`field` is the header's value as it is on the wire. The timestamp is past any date that Python has."""

    class Properties(pika.BasicProperties):
        def encode(self):
            table = b"\x01\xff" + field
            return [b"\x20\x40", len(table).to_bytes(4), table, (2**63).to_bytes(8)]

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        (channel := connection.channel()).confirm_delivery()
        channel.basic_publish("", queue, layout.encode(message), Properties())


def nested(depth):
    return b"V" if depth == 0 else b"A" + len(inner := nested(depth - 1)).to_bytes(4) + inner


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
@pytest.mark.parametrize("want", [1, 10])
async def test_properties_that_cannot_be_decoded_block_no_queue_and_end_no_connection(
    make_app, rabbit_server, namespace, caplog, want
):
    broker = make_app(rabbit_server.url).backend.broker
    await broker.prepare("q")
    fields = [b"T" + (2**63).to_bytes(8), b"S\0\0\0\1\xff", nested(32), nested(200)]
    for message, field in zip(messages("odd", 4), fields, strict=True):
        publish_with_header(rabbit_server.url, f"{namespace}.q", message, field)
    await broker.enqueue(messages("job", 1))
    consumer, claimed = broker.consumer(Subscriber(("q",), "holder", 60, want)), []

    async def reached_the_job():
        claimed.extend((await consumer.exchange([], want)).deliveries)
        return claimed and claimed[-1].id == "job0"

    try:
        await auntil(reached_the_job)
        assert [each.id for each in claimed] == ["odd0", "odd1", "odd2", "job0"]
        assert (await consumer.renew(claimed)).lost == []
        assert "nest more than 32 deep" in caplog.text
    finally:
        await consumer.close()
