"""An idle worker's claim waits in Redis for the next job. It runs once at most, and never after it was taken back."""

import asyncio
import time
from functools import partial

import pytest

from bullwork.model.message import State
from bullwork.worker import lifecycle
from bullwork.worker.pump import Pump
from tests.conformance.conftest import Bench
from tests.support.proxy import FaultProxy
from tests.support.servers import RedisServer
from tests.support.waiting import auntil, until


@pytest.fixture(scope="module")
def server():
    with RedisServer("--appendonly", "no") as server:
        yield server


@pytest.fixture
def proxy(server):
    with FaultProxy(server.port) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def long_blocks(monkeypatch):
    monkeypatch.setattr("bullwork.brokers.redis.waiting._LONGEST_BLOCK", 600)


@pytest.fixture
async def bench(make_app, proxy):
    bench = Bench(make_app(f"redis://127.0.0.1:{proxy.port}").backend)
    yield bench
    await asyncio.gather(*(taker.consumer.close() for taker in bench.takers))


def claims_in_waiting(server):
    """How many blocked connections have a command behind their block."""
    with server.client() as client:
        return sum("b" in each["flags"] and int(each["qbuf"]) > 0 for each in client.client_list())


@pytest.fixture
async def idle(bench, server):
    """Gives a consumer whose early claim is waiting in Redis, and the event that its answer sets."""
    waits = []

    async def keep_waiting(consumer):
        while True:
            await consumer.wait(600)
            await asyncio.sleep(0.01)

    async def idle(*queues, **options):
        await auntil(lambda: not claims_in_waiting(server))
        consumer, answered = (await bench.taker(*queues, **options)).consumer, asyncio.Event()
        # A worker's first early claim is always sent directly, which creates its key.
        assert consumer.claim_early(5, answered.set)
        assert not (await consumer.exchange([], 5)).deliveries
        assert consumer.claim_early(5, answered.set)
        waits.append(asyncio.create_task(keep_waiting(consumer)))
        await auntil(lambda: claims_in_waiting(server) == len(queues))
        return consumer, answered

    yield idle
    for wait in waits:
        wait.cancel()


def push(server, bench, *ids, queue="q"):
    """Without a turn of this loop, and in one step."""
    base = bench.broker._client.base(queue)
    for id in ids:
        server.command("HSET", base + id, "name", "t", "data", "{}", "opts", "{}", "timestamp", 1)
    server.command("LPUSH", base + "wait", *ids)
    return base


def ids(exchange):
    return [each.id for each in exchange.deliveries]


async def test_a_job_is_leased_as_it_arrives_and_collected_without_a_call(bench, idle, server, proxy):
    consumer, answered = await idle("high", "low")
    base = push(server, bench, *"abcdef", queue="low")
    assert until(lambda: server.command("GET", base + "a:lock")).startswith("holder0:")
    await answered.wait()
    proxy.refuse()
    assert ids(await consumer.exchange([], 0)) == [*"abcde"]


async def test_only_one_of_the_copies_runs(bench, idle, server):
    consumer, answered = await idle("high", "low")
    push(server, bench, "first", queue="low")
    await answered.wait()
    push(server, bench, "second", queue="high")
    await auntil(lambda: not claims_in_waiting(server))
    assert ids(await consumer.exchange([], 5)) == ["first"]
    assert await bench.state("second", "high") is State.PENDING


async def test_a_copy_that_ran_just_before_it_was_taken_back_delivers_its_job(bench, idle, server):
    consumer, _ = await idle("q")
    base = push(server, bench, "job")
    until(lambda: server.command("EXISTS", base + "job:lock"))
    collected = await consumer.exchange([], 0)
    assert (ids(collected), collected.more) == (["job"], True)


@pytest.mark.parametrize("upset", [(), ("FLUSHALL",)], ids=str)
async def test_a_claim_that_was_taken_back_takes_nothing(bench, idle, server, upset):
    consumer, answered = await idle("q")
    assert ids(await consumer.exchange([], 0)) == []
    if upset:
        server.command(*upset)
    push(server, bench, "job")
    await auntil(lambda: not claims_in_waiting(server))
    assert (await bench.state("job"), answered.is_set()) == (State.PENDING, False)


async def test_the_claim_of_a_released_worker_takes_nothing(bench, idle, server):
    """A killed worker's connections stay open for as long as a process that it forked is alive."""
    await idle("high", "low")
    await bench.broker.reset_leases(("high", "low"), bench.takers[0].holder, 0)
    base = push(server, bench, "job", queue="low")
    until(lambda: claims_in_waiting(server) == 1)
    assert server.command("LLEN", base + "wait") == 1


async def test_a_server_that_has_lost_its_scripts_is_asked_directly(bench, idle, server):
    consumer, answered = await idle("q")
    server.command("SCRIPT", "FLUSH")
    push(server, bench, "job")
    await answered.wait()
    assert ids(await consumer.exchange([], 5)) == ["job"]


async def test_a_direct_claim_whose_reply_is_lost_is_repeated(bench, idle, proxy):
    consumer, _ = await idle("q")
    lost = proxy.drop_next_reply(b"bw:early")
    assert ids(await asyncio.wait_for(consumer.exchange([], 5), 30)) == []
    assert lost.is_set()


async def test_the_job_of_a_copy_whose_reply_is_lost_has_a_lease(bench, idle, server, proxy):
    consumer, _ = await idle("q", lease=0.2)
    proxy.swallow()
    base = push(server, bench, "job")
    until(lambda: server.command("LLEN", base + "active"))
    proxy.cut()
    proxy.heal()
    assert ids(await consumer.exchange([], 5)) == []
    job = await bench.takers[0].take_over()
    assert (job.id, job.redeliveries) == ("job", 1)


async def test_a_job_that_was_taken_over_while_the_worker_was_frozen_is_not_delivered(bench, idle, server):
    consumer, answered = await idle("q", lease=0.05)
    base = push(server, bench, "job")
    # This wait blocks the loop.
    until(lambda: server.command("LLEN", base + "active") and not server.command("EXISTS", base + "job:lock"))
    server.command("SET", base + "job:lock", "another worker")
    await answered.wait()
    assert ids(await consumer.exchange([], 5)) == []


async def test_a_job_revoked_while_the_worker_was_frozen_is_delivered_as_revoked(bench, idle, server, monkeypatch):
    consumer, answered = await idle("q", lease=600)
    push(server, bench, "job")
    await answered.wait()
    await bench.jobs.revoke("q", "job")
    monkeypatch.setattr(type(bench.broker.clock), "estimate", lambda _: time.time() + 300)
    assert [each.revoked for each in (await consumer.exchange([], 5)).deliveries] == [True]


async def test_a_worker_runs_every_kind_of_job_and_takes_none_once_paused(app_at, start_worker, server, monkeypatch):
    pumps = []

    def make_pump(*args, **options):
        pumps.append(Pump(*args, **options | {"claims_early": True}))
        return pumps[0]

    monkeypatch.setattr(lifecycle, "Pump", make_pump)
    app = app_at(server.url)
    worker = await start_worker(app, reserve_timeout=600)
    send = partial(app.asend, "work", {"value": 1})
    for options in ({}, {}, {"countdown": 0.01}, {"fair_key": "k"}, {}):
        await auntil(lambda: claims_in_waiting(server))
        assert await (await send(**options)).aget(30) == 1
    await auntil(lambda: claims_in_waiting(server) and pumps[0].is_idle)
    pumps[0].pause_claims()
    await pumps[0].until(lambda: not pumps[0].in_flight)
    job = await send()
    await auntil(lambda: not claims_in_waiting(server))
    assert (await job.ainfo()).state == "pending"
    pumps[0].resume_claims()
    assert await job.aget(30) == 1
    await worker.stop()
    assert (await (await send()).ainfo()).state == "pending"
