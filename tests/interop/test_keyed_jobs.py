"""What Node sees of jobs with keys, and what becomes of an order key when Node moves its jobs."""

import pytest

from tests.conformance.conftest import Bench


@pytest.fixture
def bench(app):
    return Bench(app.backend)


@pytest.fixture
async def look(bench, redis, base):
    """What a claim gets once the order keys are due for their check."""
    taker = await bench.taker("default")

    async def claim():
        redis.zunionstore(f"{base}bw:orders", {f"{base}bw:orders": 0})
        return [message.id for message in (await taker.consumer.exchange([], 10)).deliveries]

    yield claim
    await taker.consumer.close()


async def test_node_runs_the_first_of_an_order_key_and_no_fair_job(node, bench, look):
    await bench.add("a", "b", "c", queue="default", task="__default__", order_key="k")
    await bench.add("fair", queue="default", task="__default__", fair_key="k")
    await node.work()
    await node.until_state("a", "completed")
    assert [(await node.report(id))["state"] for id in ("b", "fair")] == ["delayed", "stuck"]
    assert len(await node.starts()) == 1
    await node("await q.pause(true)")
    assert sorted(await look()) == ["b", "fair"]


async def test_a_key_moves_on_when_node_removes_its_jobs(node, bench, look):
    await bench.add("a", "b", "c", "d", queue="default", order_key="k")
    await bench.add("gone", "kept", queue="default", fair_key="k")
    await node("for (const id of ['a', 'b', 'gone']) await (await q.getJob(id)).remove()")
    assert sorted(await look()) == ["c", "kept"]


async def test_a_key_is_free_once_node_has_emptied_the_queue(node, bench, look, redis, base):
    await bench.add("later", queue="default", order_key="k", delay=3600)
    await bench.add("behind", queue="default", order_key="k")
    await node("await q.empty()")
    assert (await look(), redis.keys(f"{base}bw:order*")) == ([], [])
    await bench.add("new", queue="default", order_key="k")
    assert await look() == ["new"]


@pytest.mark.parametrize("wait", ["debounce", "countdown"])
async def test_a_dedupe_key_is_free_once_node_has_emptied_the_queue(node, app, wait):
    first = await app.asend("work", dedupe_key="k", **{wait: 3600})
    await node("await q.empty()")
    second = await app.asend("work", dedupe_key="k", **{wait: 3600})
    assert first != second == await app.asend("work", dedupe_key="k", **{wait: 3600})
    assert (await second.ainfo()).state == "scheduled"
