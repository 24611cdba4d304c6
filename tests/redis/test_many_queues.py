"""A worker on many queues has few connections, and is still woken by every push."""

import time

import pytest

from bullwork.brokers.contracts import Subscriber
from bullwork.brokers.redis.waiting import MOST_BLOCKED_QUEUES
from bullwork.model.message import State
from bullwork.model.transitions import Finish
from tests.conformance.conftest import Bench
from tests.redis.test_deployments import LEAST_RIGHTS
from tests.support.proxy import FaultProxy
from tests.support.servers import RedisServer
from tests.support.waiting import auntil

MANY = [f"q{number}" for number in range(MOST_BLOCKED_QUEUES + 1)]
KEYS_TRACKED = 5


def push_silently(client, base, id):
    """As Bull does for a retry."""
    client.hset(base + id, mapping={"name": "work", "data": "{}", "opts": "{}", "timestamp": 1})
    client.lpush(base + "wait", id)


async def is_woken(app, client, runs, queue, id):
    """The workers here would otherwise sleep for ten minutes."""
    push_silently(client, f"{app.namespace}:{queue}:", id)
    return await auntil(lambda: id in runs)


async def test_a_thousand_queues_need_a_handful_of_connections(app_at, start_worker, runs, namespace):
    with RedisServer() as server, server.client() as client:
        rights = f"on >secret resetchannels ~{namespace}:* &{namespace}:* {LEAST_RIGHTS}"
        server.command("ACL", "SETUSER", "app", *rights.split())
        app = app_at(server.url.replace("://", "://app:secret@"))
        worker = await start_worker(app, queues=[f"q{number}" for number in range(1000)], reserve_timeout=600)
        await auntil(lambda: server.command("INFO", "stats")["tracking_total_keys"] == 1000 * KEYS_TRACKED)
        for turn, queue in enumerate(["q999", "q0", "q999"]):
            assert await is_woken(app, client, runs, queue, f"silent{turn}")
        assert await (await app.asend("work", {"value": 1}, queue="q500")).aget(20) == 1
        assert await (await app.asend("work", {"value": 2}, queue="q501", countdown=0.1)).aget(20) == 2
        assert len([each for each in client.client_list() if each["user"] == "app"]) <= 20
        assert client.acl_log() == []
        await worker.stop()


async def test_more_queues_than_lua_can_pass_to_a_command_are_claimed_in_order(app_at):
    with RedisServer() as server:
        app, queues = app_at(server.url), tuple(f"q{number}" for number in range(8100))
        for queue, options in {"q8099": {}, "q32": {"fair_key": "k"}, "q31": {}, "q4000": {"order_key": "k"}}.items():
            await app.asend("work", queue=queue, **options)
        delayed = await app.asend("work", queue="q5000", countdown=600)
        server.command("ZADD", f"{app.namespace}:q5000:delayed", 1, delayed.id)
        consumer = app.backend.broker.consumer(Subscriber(queues, "me", 60))
        claimed = (await consumer.exchange([], 10)).deliveries
        await consumer.close()
        assert [each.queue for each in claimed] == ["q31", "q32", "q4000", "q5000", "q8099"]
        assert await consumer.recover(0) == 0


@pytest.mark.parametrize("slots", [1, 2])
async def test_a_lone_job_is_claimed_without_a_look_at_the_empty_queues(
    make_app, own_server, calls, slots, monkeypatch
):
    monkeypatch.setattr("bullwork.brokers.redis.consumer._QUICK_JOB", 600, raising=False)
    bench = Bench(make_app(own_server.url).backend)
    await bench.add("later", queue="q7", delay=600)
    taker = await bench.taker(*(f"q{number}" for number in range(480)))
    consumer = taker.consumer

    async def has_read_all_queues():
        await taker.finds_nothing()
        return consumer._waiter.queues_in_use == {"q7"}

    await auntil(has_read_all_queues)
    await bench.add("lone", queue="q319")
    await auntil(lambda: "q319" in consumer._waiter.queues_in_use and consumer._waiter.is_woken_by_list)
    with calls() as made:
        [job] = (await consumer.exchange([], slots)).deliveries
        await consumer.exchange([Finish(job, State.SUCCESS)], slots)
    # A look at all the queues takes two EXISTS for every 32 of them.
    assert made["exists"] < 30

    # With a backlog, the order of the queues holds even for a job that has not been reported yet.
    await bench.add("low1", "low2", queue="q319")
    [low] = await taker.claim(1)
    with own_server.client() as client:
        push_silently(client, bench.broker._client.base("q0"), "high")
    assert [each.id for each in (await consumer.exchange([Finish(low, State.SUCCESS)], 1)).deliveries] == ["high"]
    await consumer.close()


async def lone_job_among_many_queues(bench):
    """A consumer that knows all its queues but the last to be empty, and the job that it took from that one."""
    taker = await bench.taker(*MANY)

    async def has_read_all_queues():
        await taker.finds_nothing()
        return not taker.consumer._waiter.queues_in_use

    await auntil(has_read_all_queues)
    await bench.add("lone", queue=MANY[-1])
    await auntil(lambda: taker.consumer._waiter.is_woken_by_list)
    [job] = await taker.claim(1)
    return taker.consumer, job


async def test_the_order_of_the_queues_holds_after_a_job_that_blocked_the_loop(make_app, redis_server):
    bench = Bench(make_app(redis_server.url).backend)
    consumer, job = await lone_job_among_many_queues(bench)
    with redis_server.client() as client:
        push_silently(client, bench.broker._client.base(MANY[0]), "high")
        push_silently(client, bench.broker._client.base(MANY[-1]), "low")
    time.sleep(0.05)  # The job, during which no report is read.
    assert [each.id for each in (await consumer.exchange([Finish(job, State.SUCCESS)], 1)).deliveries] == ["high"]
    await consumer.close()


async def test_a_busy_worker_notices_that_tracking_has_ended(make_app, own_server, monkeypatch):
    monkeypatch.setattr("bullwork.brokers.redis.tracking.PING_INTERVAL", 0.05)
    consumer, _ = await lone_job_among_many_queues(Bench(make_app(own_server.url).backend))
    with own_server.client() as client:
        [reader] = [each["id"] for each in client.client_list() if "t" in each["flags"]]
        client.client_kill_filter(reader)
    await auntil(lambda: consumer._waiter.queues_in_use == set(MANY))
    await consumer.close()


@pytest.mark.parametrize("options", [{"fair_key": "k"}, {"order_key": "k"}, {"countdown": 0.01}], ids=str)
async def test_jobs_outside_the_list_are_found_among_many_queues(redis_server, app_at, start_worker, options):
    app = app_at(redis_server.url)
    await start_worker(app, queues=MANY, concurrency=4, reserve_timeout=600)
    for queue in MANY[:3]:
        jobs = [await app.asend("work", {"value": 1}, queue=queue, **each) for each in ({}, options, options)]
        assert await app.aget_many(jobs, 20) == [1, 1, 1]


async def test_watching_survives_a_flush_a_cut_and_a_pause(app_at, start_worker, runs):
    with RedisServer() as server, server.client() as client, FaultProxy(server.port) as proxy:
        app = app_at(f"redis://127.0.0.1:{proxy.port}")
        worker = await start_worker(app, queues=MANY, reserve_timeout=600)
        for name, upset in {"flush": client.flushall, "cut": proxy.cut}.items():
            await auntil(lambda: server.command("INFO", "stats")["tracking_total_keys"] == len(MANY) * KEYS_TRACKED)
            upset()
            assert await is_woken(app, client, runs, "q3", name)
        await app.queue("q4").apause()
        job = await app.asend("work", queue="q4")
        await app.queue("q4").aresume()
        await job.aget(20)
        await worker.stop()


async def test_a_server_that_forbids_tracking_is_polled(app_at, start_worker, runs):
    with RedisServer("--rename-command", "CLIENT", "") as server, server.client() as client:
        app = app_at(server.url)
        worker = await start_worker(app, queues=MANY, reserve_timeout=600)
        for id in ("first", "second"):
            assert await is_woken(app, client, runs, "q3", id)
        await worker.stop()


async def test_queues_all_over_a_cluster(redis_cluster, app_at, start_worker):
    app = app_at(redis_cluster.url)
    await start_worker(app, queues=MANY, reserve_timeout=600)
    for queue in MANY:
        await (await app.asend("work", queue=queue)).aget(20)


@pytest.mark.parametrize("skew", [-30, 30])
async def test_a_published_due_time_is_read_by_the_servers_clock(redis_server, app_at, start_worker, monkeypatch, skew):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)
    app = app_at(redis_server.url)
    await start_worker(app, reserve_timeout=600)
    await (await app.asend("work")).aget(20)
    await auntil(lambda: redis_server.command("INFO", "clients")["blocked_clients"])
    await (await app.asend("work", countdown=0.1)).aget(20)
