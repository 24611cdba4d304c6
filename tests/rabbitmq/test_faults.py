"""Restarts, alarms, timeouts and broken networks, with and without a store."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import suppress

import pytest

from bullwork import Backoff, BrokerUnavailable, Retry, current
from tests.support.proxy import FaultProxy
from tests.support.servers import RabbitServer
from tests.support.waiting import auntil

STORES = (None, "memory://")


@pytest.fixture(scope="module")
def server():
    with RabbitServer() as server:
        yield server


@pytest.fixture
def pair(make_app, namespace):
    """An app without a store and one with, so that one slow fault serves both."""

    def make(url, **options):
        return [make_app(url, results=store, namespace=f"{namespace}{n}", **options) for n, store in enumerate(STORES)]

    return make


def counting(app):
    ran = Counter()

    @app.task(name="count", retries=1, backoff=Backoff.fixed(0.05))
    async def count(n: int | str):
        ran[n] += 1
        if n == "retried" and not current().retries:
            raise Retry()

    return count, ran


async def test_a_crash_under_load_loses_no_job_delayed_or_not(server, pair, start_worker):
    async def produce(count, confirmed):
        for n in itertools.count(step=20):
            began = time.monotonic()
            with suppress(BrokerUnavailable):
                await count.adelay_many((each,) for each in range(n, n + 20))
                confirmed.update(range(n, n + 20))
            assert time.monotonic() - began < 25
            if done.is_set():
                return
            await asyncio.sleep(0.02)

    done, runs, producers = asyncio.Event(), [], []
    for app in pair(server.url):
        (count, ran), confirmed = counting(app), {"delayed"}
        await start_worker(app, concurrency=10)
        await count.using(countdown=4).adelay("delayed")
        runs.append((ran, confirmed))
        producers.append(asyncio.create_task(produce(count, confirmed)))
    await auntil(lambda: all(len(ran) > 100 for ran, _ in runs))
    server.kill()
    await asyncio.to_thread(server.start)
    before = [len(confirmed) for _, confirmed in runs]
    await auntil(lambda: all(len(confirmed) > had + 100 for (_, confirmed), had in zip(runs, before, strict=True)))
    done.set()
    await asyncio.gather(*producers)

    def missing():
        return [confirmed - ran.keys() for ran, confirmed in runs]

    await auntil(lambda: not any(missing()), 15, message=lambda: f"{missing()}\n{server.output[-6000:]}")
    assert set(runs[1][0].values()) == {1}, "with a store, nothing runs twice"


async def test_under_a_memory_alarm_enqueues_raise_and_workers_keep_draining(server, pair, start_worker):
    runs = [(app, *counting(app)) for app in pair(server.url)]
    for _, count, _ in runs:
        await count.adelay_many([("retried",), *((n,) for n in range(30))])
    await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0")
    try:
        for app, count, ran in runs:
            # The first finds out about the alarm after it has sent its job. The second sends nothing.
            for name in ("unknown", "refused"):
                with pytest.raises(BrokerUnavailable, match="memory or disk alarm"):
                    await asyncio.wait_for(count.adelay(name), 15)
            await start_worker(app, concurrency=2)
            await auntil(lambda ran=ran: ran.keys() >= set(range(30)))
    finally:
        await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.4")
    for _, count, ran in runs:
        await auntil(lambda ran=ran: ran["retried"] == 2)
        await count.adelay("after")
        await auntil(lambda ran=ran: ran["after"])
        assert (ran["retried"], ran["refused"]) == (2, 0)
        assert ran["unknown"] <= 1


async def test_a_job_longer_than_the_consumer_timeout_runs_once_or_fails_clearly(pair, start_worker, caplog):
    def declare(app, starts):
        @app.task
        async def long() -> str:
            starts.append(1)
            await go_on.wait()
            return "done"

        return long

    advanced = "[{rabbit, [{channel_tick_interval, 200}]}]."
    with await asyncio.to_thread(RabbitServer(consumer_timeout=500, advanced=advanced).start) as server:
        (alone, stored), go_on, starts = pair(server.url, visibility_timeout=3), asyncio.Event(), ([], [])
        workers = [await start_worker(alone), await start_worker(stored), await start_worker(stored)]
        count, ran = counting(alone)
        await count.using(countdown=1.5).adelay("a delay is not held")
        await declare(alone, starts[0]).adelay()
        job = await declare(stored, starts[1]).adelay()
        if "3.10." in server.output or "3.11." in server.output:
            await auntil(lambda: server.output.count("acknowledgement on channel") >= 2)
            [letter] = await auntil(alone.adead_letters)
            assert "consumer_timeout of 0.5 s" in letter.error.message
            assert "consumer_timeout" in caplog.text
        else:  # Later versions heed the queue's own timeout.
            await asyncio.sleep(2)
        go_on.set()
        assert await job.aget(30) == "done"
        await auntil(lambda: ran)
        assert starts == ([1], [1]) and list(ran.values()) == [1]
        for worker in workers:
            assert worker.is_running
            await worker.stop()


@pytest.mark.parametrize("results", STORES)
async def test_work_resumes_after_cuts_and_a_running_job_is_not_lost(make_app, rabbit_server, start_worker, results):
    with FaultProxy(rabbit_server.port) as proxy:
        app = make_app(f"amqp://127.0.0.1:{proxy.port}", results=results, visibility_timeout=3)
        (count, ran), go_on, steps = counting(app), asyncio.Event(), []

        @app.task
        async def long():
            steps.append("start")
            await go_on.wait()
            steps.append("end")

        async def enqueued(n):
            with suppress(BrokerUnavailable):
                return await count.adelay(n)

        worker = await start_worker(app, concurrency=4)
        await long.adelay()
        await auntil(lambda: steps)
        for n in range(2):
            proxy.cut()
            await auntil(lambda n=n: enqueued(n))
            await auntil(lambda n=n: ran[n])
        go_on.set()
        await auntil(lambda: "end" in steps)
        await worker.stop()
        if results:
            assert steps == ["start", "end"]


async def test_a_network_that_swallows_traffic_is_noticed_by_both_ends(make_app, rabbit_server, start_worker):
    with FaultProxy(rabbit_server.port) as proxy:
        app, starts = make_app(f"amqp://127.0.0.1:{proxy.port}", visibility_timeout=2), []

        @app.task
        async def stuck():
            starts.append(current().redeliveries)
            if len(starts) == 1:
                await asyncio.Event().wait()

        worker = await start_worker(app)
        await stuck.adelay()
        await auntil(lambda: starts)
        proxy.swallow()
        proxy.heal()
        with pytest.raises(BrokerUnavailable):
            await asyncio.wait_for(stuck.adelay(), 25)
        await auntil(lambda: starts == [0, 1])
        await worker.stop(timeout=1)


async def test_a_lost_confirm_makes_one_job(make_app, rabbit_server):
    with FaultProxy(rabbit_server.port) as proxy:
        app = make_app(f"amqp://127.0.0.1:{proxy.port}")
        count, ran = counting(app)
        await count.adelay("first")
        proxy.drop_next_reply(b"unconfirmed")
        with pytest.raises(BrokerUnavailable):
            await count.adelay("unconfirmed")
        await app.worker(burst=True).run()
        assert ran == {"first": 1, "unconfirmed": 1}


async def test_a_handler_that_blocks_the_loop_keeps_its_job(make_app, rabbit_server, start_worker):
    app, deliveries, done = make_app(rabbit_server.url, visibility_timeout=1), [], asyncio.Event()

    @app.task
    async def rude():
        deliveries.append(current().redeliveries)
        time.sleep(4)

    worker = await start_worker(app, concurrency=2)
    worker.on_success(lambda *_: done.set())
    await rude.adelay()
    await asyncio.wait_for(done.wait(), 30)
    assert deliveries == [0]
