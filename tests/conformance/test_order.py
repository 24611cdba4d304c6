"""What a claim gives, and in which order."""

import asyncio
import time

from bullwork import Backoff
from bullwork.brokers.contracts import Feature
from bullwork.model.message import Options
from bullwork.model.transitions import Requeue


async def test_a_job_arrives_as_it_was_sent(bench):
    options = {
        "max_retries": 3,
        "backoff": Backoff.exponential(2, 30, False),
        "time_limit": 1.5,
        "expires_at": 4e9,
        "headers": {"a": "é"},
    }
    data = '{"text":"né \\" ☃","empty":[],"big":12345678901234567890}'.encode()
    await bench.add("é: 1", task="a.ü", data=data, **options)
    taker = await bench.taker()
    [message] = await taker.claim(1)
    assert (message.id, message.task, message.queue, message.data) == ("é: 1", "a.ü", "q", data)
    assert message.options == Options(**options)
    assert (message.retries, message.redeliveries, message.requeues, message.history) == (0, 0, 0, ())
    assert message.token.startswith(f"{taker.holder}:")
    assert abs(message.enqueued_at - time.time()) < 60


async def test_first_in_first_out_and_no_more_than_asked(bench):
    await bench.add("a", "b", "c")
    await bench.add("d")
    taker = await bench.taker()
    assert await taker.ids(3) == ["a", "b", "c"]
    assert await taker.ids(1) == ["d"]
    assert await taker.finds_nothing()


async def test_an_earlier_queue_is_drained_first(bench):
    await bench.add("low1", "low2", queue="low")
    await bench.add("high1", "high2", "high3", queue="high")
    taker = await bench.taker("high", "low")
    assert await taker.ids(4) == ["high1", "high2", "high3", "low1"]


async def test_queues_and_namespaces_are_apart(bench, make_app, setup):
    await bench.add("a", queue="other")
    assert await (await bench.taker()).finds_nothing()
    assert "other" in await bench.broker.queues()
    stranger = make_app(**{**setup, "namespace": setup["namespace"] + "x"})
    assert await stranger.backend.broker.queues(discover=True) == []


async def test_priority_runs_before_none_and_keeps_order_within(bench, needs):
    needs(Feature.PRIORITY)
    await bench.add("plain1")
    await bench.add("five1", "five2", priority=5)
    await bench.add("one", priority=1)
    await bench.add("plain2")
    await bench.add("five3", priority=5)
    await bench.add("three", priority=3)
    expected = ["one", "three", "five1", "five2", "five3", "plain1", "plain2"]
    assert await (await bench.taker()).ids(7) == expected


async def test_priority_holds_in_long_lines(bench, needs):
    needs(Feature.PRIORITY)
    lines = {priority: [f"p{priority}-{n}" for n in range(700)] for priority in (1, 2, 0)}
    for start, end in ((0, 600), (600, 602), (602, 700)):
        for priority in (0, 2, 1):
            await bench.add(*lines[priority][start:end], priority=priority)
    taker = await bench.taker()
    assert [id for _ in range(3) for id in await taker.ids(700)] == lines[1] + lines[2] + lines[0]


async def test_lifo_goes_to_the_front_of_its_priority(bench, needs):
    needs(Feature.LIFO, Feature.PRIORITY)
    await bench.add("plain")
    await bench.add("urgent", priority=1)
    await bench.add("last1", "last2", lifo=True)
    await bench.add("three", priority=3)
    assert await (await bench.taker()).ids(5) == ["urgent", "three", "last2", "last1", "plain"]


async def test_a_delayed_job_waits_unleased_and_a_long_delay_holds_up_no_short_one(bench):
    await bench.add("tomorrow", delay=86_400)
    began = time.time()
    await bench.add("soon", delay=0.4)
    taker = await bench.taker()
    assert await taker.ids(1) == ["soon"]
    assert time.time() >= began + 0.4
    assert await taker.finds_nothing()


async def test_jobs_due_together_keep_their_order(bench):
    ids = [f"j{n}" for n in range(30, 0, -1)]
    await bench.add(*ids, delay=0.1)
    assert await (await bench.taker()).ids(30) == ids


async def test_waiting_ends_when_a_job_arrives_or_falls_due(bench):
    taker = await bench.taker()
    for id, delay in (("now", None), ("later", 0.2)):
        assert await taker.finds_nothing()

        async def blocked_claim():
            while not (taken := (await taker.consumer.exchange([], 1)).deliveries):
                await taker.consumer.wait(600)
            return taken[0].id

        claiming = asyncio.create_task(blocked_claim())
        await asyncio.sleep(0.05)
        await bench.add(id, delay=delay)
        assert await asyncio.wait_for(claiming, 30) == id


async def test_waiting_blocks_while_there_is_no_work(bench):
    taker, returns = await bench.taker(), 0
    deadline = time.monotonic() + 0.6
    while time.monotonic() < deadline:
        await taker.consumer.exchange([], 1)
        await taker.consumer.wait(0.3)
        returns += 1
    assert returns <= 5


async def test_a_pause_holds_for_ready_new_due_and_returned_jobs(bench):
    await bench.add("held")
    taker = await bench.taker(concurrency=1)
    [held] = await taker.claim(1)
    await bench.broker.set_paused("q", True)
    await bench.broker.set_paused("q", True)
    await bench.add("new")
    await bench.add("due", delay=0.01)
    await taker.settle(Requeue(held))
    late = await bench.taker()
    assert await taker.finds_nothing()
    assert await late.finds_nothing()
    assert (await bench.broker.status("q")).paused
    await taker.consumer.close()
    await bench.broker.set_paused("q", False)
    assert sorted(await late.ids(3)) == ["due", "held", "new"]
    assert not (await bench.broker.status("q")).paused


async def test_numbers_are_never_given_twice(bench, needs):
    needs(Feature.NUMBERED)
    lasts = await asyncio.gather(*(bench.broker.take_numbers("q", 3) for _ in range(5)))
    assert sorted(lasts) == [3, 6, 9, 12, 15]
