"""Limits under stops, deaths, lost replies, contention and a full store."""

import asyncio
import itertools
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.contracts.permits import Change, Request, Rule
from bullwork.limits.rules import Limit
from bullwork.model.transitions import Hold
from tests.support.jobs import reaches
from tests.support.servers import RedisServer
from tests.support.waiting import auntil

HOUR = 3600
PATIENT = {"visibility_timeout": HOUR}


def after_each(target, method, then):
    """Calls `then` once the store has done the work, and before the caller learns of it."""
    original = getattr(target, method)

    async def call(*args):
        reply = await original(*args)
        await then(*args)
        return reply

    return mock.patch.object(target, method, call)


@pytest.mark.parametrize("is_reply_lost", [False, True])
async def test_a_stop_between_the_grant_and_the_start_spends_nothing(app, start_worker, is_reply_lost):
    ran, stops = [], []
    call = app.task(name="call", rate_limit="1/hour", max_concurrency=1)(lambda: ran.append(1))
    worker = await start_worker(app, **PATIENT)

    async def stop(changes, _):
        if changes[0].requests and not stops:
            stops.append(asyncio.create_task(worker.stop(timeout=0)))
            await asyncio.sleep(0.01)
            if is_reply_lost:
                raise BrokerUnavailable("The reply was lost.")

    with after_each(app.backend.permits, "change", stop):
        job = await call.adelay()
        await auntil(lambda: stops)
        await stops[0]
    assert not ran
    await start_worker(app, **PATIENT)
    await job.aget(10)


async def test_a_job_that_a_stop_finds_with_its_turn_keeps_its_place(app, start_worker):
    ran, stops, go_on = [], [], asyncio.Event()

    @app.task(max_concurrency=1)
    async def work(n: int):
        ran.append(n)
        await go_on.wait()

    async def stop(changes, _):
        if any(request.has_turn for request in changes[0].requests) and not stops:
            stops.append(asyncio.create_task(worker.stop()))
            await asyncio.sleep(0.01)

    jobs = await work.adelay_many((n,) for n in range(4))
    worker = await start_worker(app, concurrency=4, **PATIENT)
    await reaches(jobs[-1], "scheduled")
    with after_each(app.backend.permits, "change", stop):
        go_on.set()
        await auntil(lambda: stops)
        await stops[0]
    assert ran == [0]
    await start_worker(app, concurrency=4, **PATIENT)
    await jobs[-1].aget(30)
    assert ran == [0, 1, 2, 3]


async def test_lost_replies_count_no_start_twice_and_strand_no_job(app, start_worker, monkeypatch):
    monkeypatch.setattr("bullwork.worker.background.ERROR_PAUSE", 0.005)
    ran = []

    @app.task(rate_limit="8/hour", max_concurrency=1)
    async def call(n: int):
        ran.append(n)

    def every_other():
        calls = itertools.count()

        async def lose(*_):
            if next(calls) % 2 == 0:
                raise BrokerUnavailable("The reply was lost.")

        return lose

    backend = app.backend
    jobs = await call.adelay_many((n,) for n in range(9))
    with after_each(backend.permits, "change", every_other()), after_each(backend.broker, "wake", every_other()):
        await start_worker(app, concurrency=4, **PATIENT)
        await jobs[7].aget(30)
        await reaches(jobs[8], "scheduled")
    assert ran == list(range(8))


async def test_a_limit_that_is_never_reached_holds_nothing_among_32_workers(app, start_worker):
    @app.task(rate_limit="100000/min", max_concurrency=1000)
    async def call(): ...

    asked = []

    async def note(changes, _):
        # A worker's first renewal comes as it starts, and may find jobs running already.
        asked.extend(request.job for change in changes for request in change.requests if not request.is_running)

    with after_each(app.backend.permits, "change", note):
        workers = await asyncio.gather(*(start_worker(app, concurrency=2, **PATIENT) for _ in range(32)))
        jobs = await call.adelay_many([()] * 200)
        await asyncio.gather(*(job.aget(60) for job in jobs))
        await asyncio.gather(*(worker.stop() for worker in workers))
    assert len(asked) == len(set(asked)) == 200
    assert sum(worker.counters.get("scheduled", 0) for worker in workers) == 0


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)
async def test_a_dead_workers_jobs_run_again_at_once_among_10000_throttled_keys(app, start_worker):
    @app.task(max_concurrency=1, limit_key="key")
    async def work(key: int): ...

    @app.task(rate_limit="1/hour", limit_key="key")
    async def other(key: int): ...

    broker = app.backend.broker
    await other.adelay_many((key,) for key in range(10_000))
    jobs = await work.adelay_many((key,) for key in range(3))
    dead = broker.consumer(Subscriber(("default",), "dead", HOUR, 1000))
    await dead.open()
    holds, running = [], []
    while len(running) < 3 or holds:
        claimed = (await dead.exchange(holds, 1000)).deliveries
        holds = [Limit(other).hold(each, each.options.line, HOUR) for each in claimed if each.task == other.name]
        running += [each for each in claimed if each.task == work.name]
    await dead.close()
    for key, each in enumerate(running):
        request = Request(f"default@{each.id}", each.token, "0@default")
        await app.backend.permits.change([Change(work.name, str(key), Rule(1), (), [request])], HOUR)
    behind = await work.adelay(0)
    worker = await start_worker(app, concurrency=4, **PATIENT)
    await reaches(behind, "scheduled")
    await broker.reset_leases(["default"], "dead", 0)
    await asyncio.gather(*(job.aget(30) for job in (*jobs, behind)))
    assert worker.counters["scheduled"] == 1


async def test_limited_jobs_drain_from_a_full_redis(make_app, start_worker):
    with RedisServer() as server:
        app = make_app(server.url)
        one = app.task(name="one", max_concurrency=1, limit_key="key")(lambda key: 1)
        paced = app.task(name="paced", rate_limit="5/0.05s")(lambda: 1)
        jobs = await one.adelay_many((n % 3,) for n in range(15)) + await paced.adelay_many([()] * 15)
        jobs.append(await app.task(name="free")(lambda: 1).adelay())
        server.command("CONFIG", "SET", "maxmemory", 1)
        worker = await start_worker(app, concurrency=8, **PATIENT)
        assert [await job.aget(20) for job in jobs] == [1] * 31
        await worker.stop()


async def test_limits_spread_over_the_slots_of_a_cluster(make_app, redis_cluster, namespace):
    permits = make_app(redis_cluster.url).backend.permits
    request = Request("job", "token", "line")
    await permits.change([Change(f"task{n}", "", Rule(1), (), [request]) for n in range(20)], 60)
    with redis_cluster.client() as client:
        keys = [key.decode() for key in client.scan_iter(f"*{namespace}*task*")]
    slots = set(map(redis_cluster.slot_of, keys))
    assert len(slots) > 5
    assert len({redis_cluster.owner_of(slot).port for slot in slots}) == 3


@pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)
async def test_nothing_stays_stored_afterwards(app, setup, start_worker, redis_server):
    @app.task(name="limited", rate_limit="4/0.05s", max_concurrency=1, limit_key="key")
    async def call(key: str): ...

    def leftovers():
        if setup["url"].startswith("redis"):
            with redis_server.client() as client:
                keys = [key.decode().partition(":")[2] for key in client.scan_iter(f"{app.namespace}:*", 10_000)]
            return [key for key in keys if any(word in key for word in ("limit", "line", "permit", "held", "rule"))]
        with closing(sqlite3.connect(setup["url"].removeprefix("sqlite:///"))) as db:
            tables = ("lines", "line_rules", "limits")
            return [row for table in tables for row in db.execute(f"SELECT * FROM bullwork_{table}")]

    async def is_clean():
        await app.backend.jobs.sweep("default", HOUR)
        return not leftovers()

    jobs = await call.adelay_many((key,) for key in "ab" * 8)
    await start_worker(app, concurrency=4, visibility_timeout=0.5, reserve_timeout=0.1)
    await auntil(leftovers, interval=0.002)
    await asyncio.gather(*(job.aget(30) for job in jobs))
    await auntil(is_clean, message=leftovers)


async def test_a_hold_that_arrives_after_the_wake_does_not_put_its_line_to_sleep(app, start_worker):
    """The job is refused for concurrency. Before its hold is stored, the permit is back and only the rate is full."""
    go_on, is_woken = asyncio.Event(), asyncio.Event()

    @app.task(max_concurrency=1, rate_limit="1/s")
    async def work():
        await go_on.wait()

    async def note(wakes):
        is_woken.set()

    worker = await start_worker(app, concurrency=2, **PATIENT)
    consumer = worker._session._consumer
    exchange = consumer.exchange

    async def hold_late(outcomes, want):
        if any(isinstance(each, Hold) for each in outcomes):
            go_on.set()
            await is_woken.wait()
        return await exchange(outcomes, want)

    with after_each(app.backend.broker, "wake", note), mock.patch.object(consumer, "exchange", hold_late):
        jobs = await work.adelay_many([()] * 2)
        await jobs[1].aget(10)
