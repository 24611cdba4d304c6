"""RabbitMQ alone: everything in the worker's contract holds, and the rest is refused with its fix."""

import asyncio
import time

import aio_pika
import pytest

from bullwork import Backoff, Reject, Unsupported, chain
from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.rabbitmq import layout
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app, rabbit_server):
    return make_app(rabbit_server.url)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(app, ran):
    @app.task(name="note")
    async def note(what: int | str):
        ran.append(what)

    return note


async def dead(app, count):
    async def listed():
        letters = await app.adead_letters()
        return len(letters) == count and letters

    return await auntil(listed)


def test_what_cannot_work_is_refused_with_the_fix(app, note):
    job = note.delay(1)
    for asked, fix in [
        (lambda: job.get(1), "results="),
        (job.info, "results="),
        (job.logs, "results="),
        (job.revoke, "results="),
        (job.run_now, "results="),
        (lambda: note.using(id="mine").delay(1), "results="),
        (lambda: note.using(numbered=True).delay(1), "results="),
        (lambda: note.using(dedupe_key="k").delay(1), "results="),
        (lambda: chain(note.si(1), note.si(2)).delay(), "results="),
        (lambda: app.task(name="limited", rate_limit="1/s")(lambda: None).delay(), "results="),
        (lambda: note.using(lifo=True).delay(1), "Redis or SQLite"),
        (lambda: note.using(priority=1).delay(1), "urgent queue"),
        (lambda: app.queue().jobs("pending"), "Redis or SQLite"),
    ]:
        with pytest.raises(Unsupported, match=fix):
            asked()
    assert app.queue().counts() == {"pending": 1, "scheduled": 0}


async def test_earlier_queues_are_drained_first_and_each_in_order(app, note, ran):
    await note.using(queue="low").adelay_many((f"low{n}",) for n in range(20))
    await note.using(queue="high").adelay_many((f"high{n}",) for n in range(20))
    await app.worker(queues=["high", "low"], concurrency=3, burst=True).run()
    assert ran == [f"{queue}{n}" for queue in ("high", "low") for n in range(20)]
    assert [queue.name for queue in await app.aqueues()] == ["high", "low"]


async def test_a_worker_takes_no_more_than_it_has_slots_for(app, start_worker, ran):
    go_on = asyncio.Event()

    @app.task
    async def hold():
        ran.append(1)
        await go_on.wait()

    async def pending(count):
        return sum([(await app.queue(name).acounts())["pending"] for name in "ab"]) == count

    await start_worker(app, queues=["a", "b"], concurrency=3)
    await asyncio.gather(*(hold.using(queue=name).adelay_many([()] * 10) for name in "ab"))
    await auntil(lambda: len(ran) == 3)
    await auntil(lambda: pending(17))
    go_on.set()
    await auntil(lambda: len(ran) == 20)


async def test_a_short_delay_passes_a_long_one_and_waits_in_the_broker(app, note, ran, start_worker):
    await note.using(countdown=86_400 * 400).adelay("next year")
    await note.using(countdown=60).adelay("later")
    worker = await start_worker(app)
    began = time.time()
    await note.using(countdown=0.7).adelay("soon")
    await auntil(lambda: ran, interval=0.002)
    assert time.time() - began >= 0.7
    assert await app.queue().acounts() == {"pending": 0, "scheduled": 2}
    await worker.stop()
    assert (ran, await app.queue().apurge()) == (["soon"], 2)
    assert await app.queue().acounts() == {"pending": 0, "scheduled": 0}


@pytest.mark.parametrize("delay", [0.001, 0.04, 0.3, 1, 59.9, 3600, 86_400 * 3])
def test_the_delay_queues_of_a_delay_add_up_to_it(delay):
    left, hops = delay, 0
    while left > 0:
        left, hops = left - 2.0 ** layout.delay_level(left), hops + 1
    assert -1 / 32 <= left <= 0 and hops <= 22


async def test_a_job_is_retried_dead_lettered_and_replayed_once(app, start_worker, ran):
    @app.task(retries=2, backoff=Backoff.fixed(0.05))
    async def flaky(n: int):
        ran.append(n)
        if ran.count(n) <= 3:
            raise ValueError(f"né {n}")

    await start_worker(app)
    first, second = await flaky.adelay_many([(1,), (2,)])
    letter = {each.id: each for each in await dead(app, 2)}[first.id]
    assert (letter.reason, letter.queue, letter.data, letter.retries) == ("retries_exhausted", "default", {"n": 1}, 2)
    assert (str(letter.error), len(letter.attempts)) == ("ValueError: né 1", 3)
    assert (await app.queue().astatus()).dead_letters == 2
    assert sum(await asyncio.gather(*(app.areplay_dead_letters(first.id) for _ in range(3)))) == 1
    await auntil(lambda: ran.count(1) == 4)
    assert [each.id for each in await dead(app, 1)] == [second.id]
    assert await app.adelete_dead_letters() == 1
    assert await app.adead_letters() == []
    assert (ran.count(1), ran.count(2)) == (4, 3)


async def test_readers_in_several_processes_each_see_every_dead_letter(app, make_app, rabbit_server):
    await app.asend_many("nobody.knows", [{}] * 1200)
    await app.worker(max_requeues=0, concurrency=200, burst=True).run()
    lists = await asyncio.gather(*(make_app(rabbit_server.url).adead_letters() for _ in range(3)))
    assert [len(letters) for letters in lists] == [1200] * 3


async def test_requeues_are_limited(app, start_worker, ran):
    @app.task
    async def picky():
        ran.append(1)
        raise Reject(requeue=True)

    await start_worker(app, max_requeues=3)
    await picky.adelay()
    assert ((await dead(app, 1))[0].reason, len(ran)) == ("too_many_requeues", 4)


async def test_redeliveries_are_counted_and_limited(app, note, ran, start_worker):
    await note.adelay(1)
    for expected in range(3):
        consumer = app.backend.broker.consumer(Subscriber(("default",), "doomed", 12))

        async def claimed(consumer=consumer):
            return (await consumer.exchange([], 1)).deliveries

        assert (await auntil(claimed))[0].redeliveries == expected
        await consumer.close()
    await start_worker(app, max_redeliveries=2)
    assert ((await dead(app, 1))[0].reason, ran) == ("too_many_redeliveries", [])


async def test_a_pause_is_stored_and_holds_for_every_worker(app, note, ran, start_worker):
    await start_worker(app, queues=["default", "other"])
    await app.queue().apause()
    await start_worker(app, queues=["default", "other"])
    await note.adelay("held")
    await note.using(queue="other").adelay("free")

    async def back_in_the_broker():
        status = await app.queue().astatus()
        return status.paused and status.counts["pending"] == 1

    await auntil(back_in_the_broker)
    await auntil(lambda: ran == ["free"])
    await app.queue().aresume()
    await auntil(lambda: ran == ["free", "held"])


async def test_events_presence_and_control_cross_connections(app, note, make_app, rabbit_server, start_worker):
    observer, types = make_app(rabbit_server.url), []
    assert not await app.backend.bus.has_listeners("events")
    worker = await start_worker(app, id="w1")
    await auntil(lambda: worker.is_ready)
    assert [each.id for each in await observer.aworkers()] == ["w1"]
    async with observer.events() as events, asyncio.timeout(30):
        await note.adelay(1)
        while "task_succeeded" not in types:
            types.append((await anext(events)).type)
    assert [type for type in types if type.startswith("task_")] == ["task_received", "task_started", "task_succeeded"]
    await observer.adrain_worker("w1")
    await auntil(lambda: not worker.is_running)


@pytest.mark.parametrize("results", [None, "memory://"])
async def test_a_message_that_cannot_be_read_is_kept_and_harms_no_other(
    make_app, rabbit_server, namespace, start_worker, ran, results
):
    app = make_app(rabbit_server.url, results=results)

    @app.task(name="note")
    async def note(what: str):
        ran.append(what)

    newer = b'{"v":2,"id":"a","task":"note","enqueued_at":1}\n{}'
    bodies = [b"\xff not ours", b"", newer]
    odd = b'{"v":1,"id":"b","task":"note","enqueued_at":1,"options":{"native":{"copy":7}}}\n{"what":"foreign"}'
    await note.adelay("before")
    async with await aio_pika.connect(rabbit_server.url) as connection:
        exchange = (await connection.channel()).default_exchange
        for body in (*bodies, odd):
            await exchange.publish(aio_pika.Message(body, headers={"x": [1]}), f"{namespace}.default")
    await note.adelay("after")
    await start_worker(app, concurrency=10)
    await dead(app, 3)
    records = (await app.backend.broker.dead_letters("default", None, 10)).items
    assert {record.message.data for record in records} == set(bodies)
    assert any("format 2" in record.error.message for record in records)
    await auntil(lambda: ran == ["before", "foreign", "after"])


async def test_large_jobs_and_odd_names_arrive_whole(make_app, rabbit_server, start_worker, namespace, ran):
    queue = "é/#% ." + "長" * 190
    app, neighbour = make_app(rabbit_server.url, namespace=f"{namespace}.a"), make_app(rabbit_server.url)

    @app.task(name="size")
    async def size(text: str):
        ran.append((len(text), text[-1]))

    await neighbour.asend("size", {"text": "not ours"}, queue="a.b")
    await start_worker(app, queues=[queue, "b"], concurrency=3)
    await size.using(queue=queue).adelay_many([("x" * 3_000_000 + "y",), ("z",)])
    await auntil(lambda: len(ran) == 2)
    assert ran == [(3_000_001, "y"), (1, "z")]
    assert {each.name for each in await app.aqueues()} == {queue, "b"}
    assert (await neighbour.queue("a.b").acounts())["pending"] == 1


async def test_a_deleted_queue_is_declared_again(app, note, ran, start_worker, rabbit_server, namespace, monkeypatch):
    monkeypatch.setattr("bullwork.brokers.rabbitmq.consumer._CHANNEL_AGE", 1)
    await start_worker(app, reserve_timeout=0.5)
    await note.adelay(1)
    await auntil(lambda: ran == [1])
    async with await aio_pika.connect(rabbit_server.url) as connection:
        await (await connection.channel()).queue_delete(f"{namespace}.default")
    await note.adelay(2)
    await auntil(lambda: ran == [1, 2], message=lambda: str(ran))


async def test_the_registry_keeps_its_names_when_it_is_rewritten(app, note, monkeypatch):
    monkeypatch.setattr("bullwork.brokers.rabbitmq.broker._REWRITE_AFTER", 2)
    await note.adelay(1)
    for _ in range(7):
        assert [queue.name for queue in await app.aqueues()] == ["default"]


async def test_channels_that_the_server_closes_do_not_end_the_connection(app, note):
    # Looking for a queue that does not exist yet closes a channel, while others are being opened.
    await asyncio.gather(*(note.using(queue=f"q{n % 8}").adelay(n) for n in range(40)))
    assert [(await queue.acounts())["pending"] for queue in await app.aqueues()] == [5] * 8
