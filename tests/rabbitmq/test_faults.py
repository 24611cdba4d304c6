"""Restarts, alarms, timeouts and broken networks, with and without a store."""

import asyncio
import itertools
import re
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
    # RabbitMQ tries again to forward a delayed message that fell due while it was starting: by default in 3 minutes.
    advanced = "[{rabbit, [{channel_tick_interval, 200}, {dead_letter_worker_publisher_confirm_timeout, 1000}]}]."
    with RabbitServer(advanced=advanced) as server:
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

    await auntil(lambda: not any(missing()), 60, message=lambda: str(missing()))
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


async def test_a_job_longer_than_the_consumer_timeout_runs_once_or_fails_clearly(server, pair, start_worker, caplog):
    def declare(app, starts):
        @app.task
        async def long() -> str:
            starts.append(1)
            await go_on.wait()
            return "done"

        return long

    # No other test here holds a job for this long, so the setting can stay.
    await asyncio.to_thread(server.ctl, "eval", "application:set_env(rabbit, consumer_timeout, 1000).")
    (alone, stored), go_on, starts = pair(server.url, visibility_timeout=3), asyncio.Event(), ([], [])
    workers = [await start_worker(alone), await start_worker(stored), await start_worker(stored)]
    count, ran = counting(alone)
    await count.using(countdown=2).adelay("a delay is not held")
    await declare(alone, starts[0]).adelay()
    job = await declare(stored, starts[1]).adelay()
    if re.search(r"RabbitMQ 3\.1[01]\.", server.output):
        await auntil(lambda: server.output.count("has timed out waiting for delivery acknowledgement") >= 2)
        [letter] = await auntil(alone.adead_letters)
        assert "consumer_timeout of 1 s" in letter.error.message
        assert "consumer_timeout" in caplog.text
    else:  # Later versions heed the queue's own timeout.
        await asyncio.sleep(3)
    go_on.set()
    assert await job.aget(30) == "done"
    await auntil(lambda: ran)
    assert starts == ([1], [1]) and list(ran.values()) == [1]
    assert all(worker.is_running for worker in workers)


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
