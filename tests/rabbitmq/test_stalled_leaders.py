"""RabbitMQ reports a count of 0 for a queue whose leader does not answer. Nothing may take that for a fact."""

import asyncio
from contextlib import suppress

import aio_pika
import pytest

from bullwork import BrokerUnavailable, Retry, current
from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.rabbitmq.connection import Channel
from bullwork.brokers.rabbitmq.layout import Layout
from tests.support.waiting import auntil

# RabbitMQ gives up on a leader after 0.25 s.
STALL = 1.5


@pytest.fixture
def app(make_app, rabbit_server):
    return make_app(rabbit_server.url)


@pytest.fixture
def during_a_stall(rabbit_server):
    async def run(queues, *calls):
        with rabbit_server.stalled(*queues) as end:
            asyncio.get_running_loop().call_later(STALL, end)
            return await asyncio.gather(*calls)

    return run


def noting(app, ran):
    @app.task(name="note")
    async def note(n: int):
        ran.append(n)

    return note


async def test_a_pause_holds_for_several_workers_and_can_be_lifted(
    make_app, rabbit_server, namespace, start_worker, during_a_stall
):
    apps, ran = [make_app(rabbit_server.url, results=store) for store in (None, None, "memory://")], []
    notes = [noting(app, ran) for app in apps]
    await apps[0].queue().apause()
    await notes[0].adelay_many((n,) for n in range(20))
    for app in apps:
        await start_worker(app)
    [paused] = await during_a_stall([f"{namespace}.default@paused"], apps[0].backend.broker.is_paused("default"))
    assert paused and (await apps[0].queue().astatus()).paused
    assert ran == []
    await apps[0].queue().aresume()
    await auntil(lambda: sorted(ran) == list(range(20)))


async def test_dead_letters_the_registry_and_a_purge_wait_for_the_leader(
    app, make_app, rabbit_server, namespace, during_a_stall
):
    jobs = await app.asend_many("nobody.knows", [{}] * 3)
    await app.worker(max_requeues=0, burst=True).run()
    await app.asend_many("t", [{}] * 4, queue="other")
    one, two, three, four = (make_app(rabbit_server.url) for _ in range(4))
    letters, replayed, queues, purged = await during_a_stall(
        [f"{namespace}.default@dead", f"{namespace}.@queues"],
        one.backend.broker.dead_letters("default", None, 10),
        two.backend.broker.replay("default", [jobs[0].id]),
        three.backend.broker.queues(),
        four.queue("other").apurge(),
    )
    assert {each.message.id for each in letters.items} >= {job.id for job in jobs[1:]}
    assert (replayed, sorted(queues), purged) == (1, ["default", "other"], 4)


@pytest.mark.parametrize("stalled", ["default", "default@delay.512000", "default@dead"])
async def test_a_status_counts_all_and_costs_no_job_a_redelivery(app, namespace, during_a_stall, stalled):
    await app.asend("nobody.knows")
    await app.worker(max_requeues=0, burst=True).run()
    jobs = await app.asend_many("t", [{}] * 3)
    await app.asend("t", countdown=600)
    [status] = await during_a_stall([f"{namespace}.{stalled}"], app.queue().astatus())
    assert (status.counts, status.dead_letters) == ({"pending": 3, "scheduled": 1}, 1)
    consumer = app.backend.broker.consumer(Subscriber(("default",), "holder", 30))
    claimed = (await consumer.exchange([], 10)).deliveries
    await consumer.close()
    assert [(each.id, each.redeliveries) for each in claimed] == [(job.id, 0) for job in jobs]


async def test_a_status_trusts_a_count_of_consumers_only_from_the_leader(
    app, rabbit_server, namespace, during_a_stall, monkeypatch
):
    asked, get = [], Channel.get
    monkeypatch.setattr(Channel, "get", lambda channel, queue: asked.append(queue) or get(channel, queue))
    await app.asend("t")
    async with await aio_pika.connect(rabbit_server.url) as connection:
        await (channel := await connection.channel()).set_qos(prefetch_count=1)
        taken = asyncio.Queue()
        await (await channel.get_queue(f"{namespace}.default")).consume(taken.put)
        await taken.get()
        assert (await app.queue().astatus()).counts["pending"] == 0
        assert f"{namespace}.default" not in asked
        await app.asend_many("t", [{}] * 2)
        [status] = await during_a_stall([f"{namespace}.default"], app.queue().astatus())
        assert status.counts["pending"] == 2


async def test_a_burst_worker_waits_for_a_stalled_queue_and_keeps_the_order_of_queues(app, namespace, during_a_stall):
    note = noting(app, ran := [])
    await note.using(queue="high").adelay_many([(0,), (1,)])
    await note.using(queue="low").adelay(2)
    await during_a_stall([f"{namespace}.high"], app.worker(queues=["high", "low"], burst=True).run())
    assert ran == [0, 1, 2]


async def test_queues_without_a_leader_are_not_read_as_running_or_empty(app, rabbit_server, namespace):
    await app.queue().apause()
    await app.asend("t", queue="other")
    consumer = app.backend.broker.consumer(Subscriber(("other",), "holder", 30, burst=True))
    await consumer.open()
    rabbit_server.stop_leaders(f"{namespace}.default@paused", f"{namespace}.other")
    for call in (app.backend.broker.is_paused("default"), app.queue("other").astatus(), consumer.exchange([], 1)):
        with pytest.raises(BrokerUnavailable):
            await call
    await consumer.close()


async def test_retries_go_around_a_delay_queue_that_a_crash_left_without_a_leader(
    app, rabbit_server, namespace, start_worker, monkeypatch
):
    ran = []

    @app.task(retries=2)
    async def flaky():
        ran.append(current().retries)
        if current().retries < 2:
            raise Retry(countdown=0.4)

    await flaky.adelay()
    async with await aio_pika.connect(rabbit_server.url) as connection:
        spec = Layout(namespace).delay("default", -2)
        await (await connection.channel()).declare_queue(spec.name, durable=True, arguments=spec.arguments)
    rabbit_server.recover_without_leader(spec.name)
    monkeypatch.setattr("bullwork.brokers.rabbitmq.link.Link.call.__defaults__", (1.5,))
    await start_worker(app)
    await auntil(lambda: 2 in ran)


async def test_enqueues_go_around_a_delay_queue_that_has_failed_until_its_substitute_fails_too(app, monkeypatch):
    used, publish = [], Channel.publish

    async def publish_unless_broken(channel, messages):
        used.extend(name.rpartition(".")[2] for each in messages if "@delay" in (name := each.spec.name))
        if messages[0].spec.name.endswith(f"@delay.{broken}"):
            raise ConnectionResetError
        return await publish(channel, messages)

    monkeypatch.setattr(Channel, "publish", publish_unless_broken)
    for broken in (512000, 512000, 512000, 256000, 256000):  # noqa: B007
        with suppress(BrokerUnavailable):
            await app.asend("t", countdown=1000)
    assert used == ["512000", "256000", "256000", "256000", "512000"]
