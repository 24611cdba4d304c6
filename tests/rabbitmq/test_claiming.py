"""Long runs of messages that start no job, and acknowledgements that overlap."""

import asyncio
import struct
import time

import pytest

from bullwork.brokers import prefetch_growth
from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.rabbitmq import layout
from bullwork.brokers.rabbitmq.address import Address
from bullwork.brokers.rabbitmq.client import Client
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
        await client.tell(client.publish([(client.layout.main("q"), layout.encode(each)) for each in early]))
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


async def test_overlapping_acknowledgements_do_not_close_the_channel(client):
    async def work(head_start):
        await client.publish([(spec := client.layout.main("q"), b"")] * 200)
        feed = await client.asking.feed(spec.name)
        while len(feed.arrived) < 200:
            await feed.fetch(200 - len(feed.arrived))
        first, *middle, last = (parcel.tag for parcel in feed.arrived)
        one_by_one = asyncio.create_task(feed.acknowledge(middle))
        for _ in range(head_start):
            await asyncio.sleep(0)
        await feed.acknowledge([first, last])
        await one_by_one
        return await feed.count()

    for head_start in range(1, 6):
        assert await client.ask(work(head_start)) == 0


async def test_a_message_with_properties_that_cannot_be_decoded_is_claimed_like_any_other(
    make_app, rabbit_server, client, monkeypatch
):
    def with_a_timestamp(kind, channel, _size, class_id, weight, body_size, *_):
        # The only property is a timestamp, which is past any date that Python has.
        return struct.pack(">BHIHHQHQB", kind, channel, 22, class_id, weight, body_size, 0x0040, 2**63, 0xCE)

    broker = make_app(rabbit_server.url).backend.broker
    await broker.prepare("q")
    with monkeypatch.context() as patch:
        patch.setattr("bullwork.brokers.rabbitmq.batch._header", with_a_timestamp)
        await broker.enqueue(messages("odd", 3))
    consumer = broker.consumer(Subscriber(("q",), "holder", 60, 3))
    try:
        assert [each.id for each in (await consumer.exchange([], 3)).deliveries] == ["odd0", "odd1", "odd2"]
    finally:
        await consumer.close()
