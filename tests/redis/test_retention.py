"""Who may delete a finished job, and what remembering that costs. The conformance suite has the common rules."""

import time

import pytest

from bullwork.model.message import State
from bullwork.model.transitions import Finish, Requeue
from tests.conformance.conftest import Bench
from tests.support.waiting import auntil


@pytest.fixture
async def bench_with(make_app, redis_server):
    benches = []

    def bench_with(ttl):
        benches.append(Bench(make_app(redis_server.url, result_ttl=ttl).backend))
        return benches[-1]

    yield bench_with
    for bench in benches:
        for taker in bench.takers:
            await taker.consumer.close()


@pytest.fixture
def end_without_a_promise(redis_server, namespace):
    """As Node or an older bullwork does, a minute ago unless told otherwise."""

    def end(id, at=None):
        base, at = f"{namespace}:q:", at or int((time.time() - 60) * 1000)
        redis_server.command("LREM", base + "wait", 0, id)
        redis_server.command("HSET", base + id, "finishedOn", at, "returnvalue", "1")
        redis_server.command("ZADD", base + "completed", at, id)

    return end


async def swept(bench, id, ttl):
    while await bench.jobs.sweep("q", ttl):
        pass
    return await bench.record(id) is None


async def test_promises_take_no_room_for_each_job_and_go_with_the_last(bench_with, redis_server, namespace):
    bench = bench_with(0.05)
    for batch in range(3):
        await bench.add(*(f"job{batch}-{n}" for n in range(900)))
    taker = await bench.taker()
    for _ in range(27):
        await taker.succeed(*await taker.claim(100))
    assert redis_server.command("ZRANGE", f"{namespace}:q:bw:promise:50", 0, -1) == [taker.holder]
    await auntil(lambda: swept(bench, "job2-899", 600))
    assert await bench.counts() == {}
    assert redis_server.command("KEYS", f"{namespace}:q:bw:promise*") == []


@pytest.mark.parametrize("options", [{}, {"dedupe_key": "key"}])
async def test_a_short_promise_covers_only_what_its_worker_ended(
    bench_with, end_without_a_promise, redis_server, namespace, options
):
    bench = bench_with(0.01)
    await bench.add("retried", "older")
    taker = await bench.taker()
    await bench.add("brief", lifo=True, **options)
    brief, retried = await taker.claim(2)
    await taker.settle(Requeue(retried, State.RETRY), Finish(brief, State.SUCCESS))
    base = f"{namespace}:q:"
    redis_server.command("HSET", base + "older", "bw:by", "another:0")
    for id in ("retried", "older"):
        end_without_a_promise(id, int(redis_server.command("ZSCORE", base + "completed", "brief")))
    await auntil(lambda: swept(bench, "brief", 600))
    assert await bench.counts() == {"success": 2}


async def test_a_job_without_a_promise_lasts_as_long_as_any_worker_has_announced(bench_with, end_without_a_promise):
    long, short = bench_with(600), bench_with(1)
    await short.add("job")
    end_without_a_promise("job")
    for bench in (long, short):
        await bench.taker()
    assert not await swept(long, "job", 600)
    assert not await swept(short, "job", 1)


async def test_a_worker_of_other_queues_defers_to_the_producers(bench_with, end_without_a_promise):
    producer, worker = bench_with(600), bench_with(1)
    await producer.add("job")
    end_without_a_promise("job")
    assert not await swept(worker, "job", 1)
    await worker.taker()
    assert await swept(worker, "job", 1)


async def test_promises_hold_in_bulls_old_sets_too(bench_with, redis_server, namespace):
    redis_server.command("SADD", f"{namespace}:q:failed", "old")
    long, short = bench_with(600), bench_with(0.01)
    await short.taker()  # So that the two holders have different names.
    for bench, id in ((long, "kept"), (short, "brief")):
        await bench.add(id)
        taker = await bench.taker()
        await taker.succeed(*await taker.claim(1))
    await auntil(lambda: swept(short, "brief", 0.01))
    assert redis_server.command("SMEMBERS", f"{namespace}:q:completed") == {"kept"}
