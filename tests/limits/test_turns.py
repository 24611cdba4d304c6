"""The order of a throttled backlog, and what else can happen to a job that waits in it."""

import asyncio
import random
import threading
import time

import pytest

from bullwork import Backoff, JobFailed, chain, current, group
from bullwork.brokers.contracts import Feature
from bullwork.model.message import Line
from tests.support.jobs import reaches
from tests.support.waiting import auntil

# With this, nothing moves because a lease or a line's deadline has run out.
PATIENT = {"visibility_timeout": 3600}


@pytest.fixture
def one_at_a_time(app):
    @app.task(max_concurrency=1, retries=1, backoff=Backoff.none())
    async def work(n: int):
        work.ran.append(n)
        await work.go_on.wait()
        if n < 0 and not current().retries:
            raise ValueError

    work.ran, work.go_on = [], asyncio.Event()
    return work


async def line_up(task, numbers):
    jobs = await task.adelay_many((n,) for n in numbers)
    for job in jobs:
        await reaches(job, "scheduled")
    return jobs


async def line_of(app, job):
    [record] = await app.backend.jobs.get(job.queue, [job.id])
    return record.message.options.line


async def test_a_job_shows_its_expected_start(app, start_worker):
    call = app.task(name="call", rate_limit="1/hour")(lambda: None)
    jobs = await call.adelay_many([()] * 4)
    await start_worker(app, concurrency=2)
    waits = [(await reaches(job, "scheduled")).eta.timestamp() - time.time() for job in jobs[1:]]
    assert waits == pytest.approx([3600, 7200, 10_800], abs=60)


@pytest.mark.parametrize("concurrency", [3, 40])
async def test_a_long_backlog_keeps_its_order(app, start_worker, concurrency):
    order = []

    @app.task(max_concurrency=7)
    async def work(n: int):
        order.append(n)
        await asyncio.sleep(0.002 * (n % 3))

    jobs = await work.adelay_many((n,) for n in range(120))
    await start_worker(app, concurrency=concurrency, **PATIENT)
    await asyncio.gather(*(job.aget(30) for job in jobs))
    assert order == list(range(120))


@pytest.mark.parametrize("setup", ["postgres"], indirect=True)
async def test_a_backlog_keeps_its_order_when_some_replies_are_late(app, setup, start_worker, monkeypatch):
    from bullwork.brokers.postgres.connection import Connection

    execute, dice = Connection.execute, random.Random(1)

    async def sometimes_late(*args, **keywords):
        reply = await execute(*args, **keywords)
        if dice.random() < 0.3:
            await asyncio.sleep(dice.random() * 0.008)
        return reply

    monkeypatch.setattr(Connection, "execute", sometimes_late)
    await test_a_long_backlog_keeps_its_order(app, start_worker, 40)


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
async def test_the_producer_names_the_line_that_the_worker_uses(app, start_worker):
    @app.task(name="new", aliases=["old"], rate_limit="1/hour", limit_key="price")
    async def call(price: float = 1): ...

    jobs = [await call.adelay(1.0), await call.adelay(1), await call.adelay(), await app.asend("old", {"price": 1.0})]
    lines = [await line_of(app, job) for job in jobs]
    assert lines[0] == lines[1] == lines[3] == Line("new", "0:price:1.0")
    assert await line_of(app, await call.using(priority=3).adelay(2)) == Line("new", "3:price:2.0")
    worker = await start_worker(app)
    await reaches(jobs[-1], "scheduled")
    # The last joined its line without being delivered.
    await worker.stop()
    assert worker.counters["scheduled"] == 1


async def test_jobs_that_name_no_line_share_the_limit(app, make_app, setup, start_worker):
    @app.task(name="call", rate_limit="1/hour", limit_key="customer")
    async def call(customer: str) -> str:
        return customer

    stranger = make_app(**setup)
    stranger.backend = app.backend
    await start_worker(app, concurrency=2)
    await (await call.adelay("acme")).aget(30)
    await reaches(await stranger.asend("call", {"customer": "acme"}), "scheduled")
    assert await (await group(call.s("a"), call.s("b")).adelay()).aget(30) == ["a", "b"]
    steps = await (await chain(call.s("c"), call.s()).adelay()).asteps()
    await reaches(app.job(steps[0].id, "default"), "success")

    async def both_are_held():
        return (await app.queue().acounts())["scheduled"] == 2

    await auntil(both_are_held)


async def test_an_urgent_job_does_not_wait_behind_a_plain_backlog(app, start_worker, one_at_a_time, needs):
    needs(Feature.PRIORITY)
    await start_worker(app, concurrency=4, **PATIENT)
    await reaches(await one_at_a_time.adelay(0), "started")
    plain = await line_up(one_at_a_time, [1, 2, 3])
    await line_up(one_at_a_time.using(priority=1), [100])
    one_at_a_time.go_on.set()
    await plain[-1].aget(30)
    assert one_at_a_time.ran == [0, 100, 1, 2, 3]


async def test_a_paused_queue_keeps_its_backlog_and_holds_up_no_other(app, start_worker, one_at_a_time):
    await start_worker(app, queues=["paused", "default"], concurrency=4, **PATIENT)
    await reaches(await one_at_a_time.adelay(0), "started")
    paused = await line_up(one_at_a_time.using(queue="paused"), [10, 11])
    others = await line_up(one_at_a_time, [1, 2])
    await app.queue("paused").apause()
    one_at_a_time.go_on.set()
    await others[-1].aget(30)
    assert one_at_a_time.ran == [0, 1, 2]
    await app.queue("paused").aresume()
    await paused[-1].aget(30)
    assert one_at_a_time.ran == [0, 1, 2, 10, 11]


async def test_a_retry_gives_up_its_permit_and_is_a_start(app, start_worker, one_at_a_time):
    @app.task(rate_limit="1/hour", retries=1, backoff=Backoff.none())
    async def failing():
        raise ValueError

    await start_worker(app, concurrency=4, **PATIENT)
    await reaches(first := await one_at_a_time.adelay(-1), "started")
    jobs = await line_up(one_at_a_time, [1, 2])
    one_at_a_time.go_on.set()
    await asyncio.gather(*(job.aget(30) for job in (first, *jobs)))
    assert sorted(one_at_a_time.ran) == [-1, -1, 1, 2]
    assert (await reaches(await failing.adelay(), "scheduled")).retries == 1


async def test_a_line_that_was_emptied_holds_up_no_newcomer(app, start_worker, one_at_a_time):
    await start_worker(app, concurrency=4, **PATIENT)
    await reaches(first := await one_at_a_time.adelay(0), "started")
    [revoked] = await line_up(one_at_a_time, [1])
    await revoked.arevoke()
    one_at_a_time.go_on.set()
    await first.aget(30)
    for n in (2, 3):
        await (await one_at_a_time.adelay(n)).aget(30)


async def test_a_job_that_is_run_early_still_keeps_to_its_limit(app, start_worker, one_at_a_time):
    await start_worker(app, concurrency=4, **PATIENT)
    await reaches(await one_at_a_time.adelay(0), "started")
    jobs = await line_up(one_at_a_time, [1, 2, 3])
    assert await jobs[1].arun_now()
    await reaches(jobs[1], "scheduled")
    one_at_a_time.go_on.set()
    await jobs[-1].aget(30)
    assert one_at_a_time.ran == [0, 1, 2, 3]


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)
async def test_a_thread_that_is_stuck_past_its_time_limit_keeps_its_permit(app, start_worker):
    lock, ran = threading.Lock(), []

    @app.task(max_concurrency=1, time_limit=0.05)
    def work(n: int):
        ran.append(n)
        with lock:
            pass

    worker = await start_worker(app, concurrency=2, visibility_timeout=0.6)
    with lock:
        stuck, behind = await work.adelay_many([(0,), (1,)])
        with pytest.raises(JobFailed, match="time limit"):
            await stuck.aget(30)
        # Each time that the permit would have lapsed, the job behind asks again.
        held = worker.counters.get("scheduled", 0)
        await auntil(lambda: worker.counters.get("scheduled", 0) >= held + 2)
        assert await app.areplay_dead_letters() == 1
        await reaches(stuck, "scheduled")
        assert ran == [0]
    await asyncio.gather(stuck.aget(30), behind.aget(30))


@pytest.mark.parametrize("limit", [{"rate_limit": "3/0.1s"}, {"max_concurrency": 1}])
async def test_a_burst_waits_for_its_whole_backlog(app, limit):
    ran = []

    @app.task(**limit)
    async def call(n: int):
        ran.append(n)

    await call.adelay_many((n,) for n in range(14))
    await asyncio.wait_for(app.worker(burst=True, concurrency=2, **PATIENT).run(), 30)
    assert ran == list(range(14))


async def test_a_burst_does_not_take_an_emptied_line_for_a_backlog(app, start_worker):
    call = app.task(name="call", rate_limit="1/day")(lambda: None)
    await call.using(countdown=3600).adelay()
    first, second = await call.adelay_many([()] * 2)
    worker = await start_worker(app, burst=True, **PATIENT)
    await first.aget(10)
    await reaches(second, "scheduled")
    await second.arevoke()
    await auntil(lambda: not worker.is_running, 10)
