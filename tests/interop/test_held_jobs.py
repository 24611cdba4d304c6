"""What Node sees of jobs that are held in a line, and what becomes of the line when Node moves them."""

import time

import pytest

from bullwork.brokers.contracts import Wake
from bullwork.model.message import Line, State
from bullwork.model.transitions import Hold
from tests.conformance.conftest import Bench

LINE, HOUR = Line("work", "key"), 3600


@pytest.fixture
def bench(app):
    return Bench(app.backend)


@pytest.fixture
async def taker(bench):
    """It has held `a`, and `b` and `c` have joined that line."""
    taker = await bench.taker("default", lease=HOUR)
    await bench.add("a", "b", "c", queue="default", task="work", line=LINE)
    await taker.settle(Hold(*await taker.claim(1), LINE, HOUR))
    assert await taker.finds_nothing()
    yield taker
    await taker.consumer.close()


async def woken(bench, taker):
    await bench.broker.wake([Wake("default", LINE, 10, HOUR)])
    return [message.id for message in (await taker.consumer.exchange([], 10)).deliveries]


async def test_node_lists_them_as_delayed_and_leaves_them_there(node, bench, taker):
    await node.work()
    await node.until_state(await node.add({}, delay=1), "completed")
    assert (await node.counts())["delayed"] == 3
    assert sorted(await node("return (await q.getDelayed()).map((job) => job.id)")) == ["a", "b", "c"]
    assert ((await node.report("b"))["state"], len(await node.starts())) == ("delayed", 1)


async def test_a_job_that_node_removes_costs_its_line_no_turn(node, bench, taker):
    await node("await (await q.getJob('a')).remove()")
    await node.add({}, jobId="a", delay=HOUR * 1000)
    await bench.broker.wake([Wake("default", LINE, 1, HOUR)])
    assert await taker.ids(1) == ["b"]
    assert await bench.state("a", "default") is State.SCHEDULED


async def test_a_job_that_node_removes_costs_its_fair_key_no_turn(node, bench, taker):
    await bench.add("x1", "x2", "x3", queue="default", task="work", line=LINE, fair_key="x")
    assert await taker.finds_nothing()
    await node("await (await q.getJob('x1')).remove()")
    assert await woken(bench, taker) == ["a", "x2", "b", "x3", "c"]


async def test_a_job_that_node_promotes_is_delivered_once_with_a_turn(node, bench, taker):
    await node("await (await q.getJob('b')).promote()")
    [message] = await taker.claim(1)
    assert (message.id, message.turn.line, message.turn.is_last) == ("b", LINE, False)
    assert await woken(bench, taker) == ["a", "c"]


async def test_a_job_that_node_promotes_and_runs_does_not_run_again(node, bench, taker):
    await node.work()
    await node("await (await q.getJob('b')).promote()")
    await node.until_state("b", "completed")
    await node("await q.pause(true)")
    await bench.broker.wake([Wake("default", LINE, 10, HOUR)])
    assert await taker.ids(2) == ["a", "c"]
    assert await taker.finds_nothing()


async def test_a_line_that_node_empties_goes_away(node, bench, taker, redis, base):
    await node("await q.empty()")
    assert await woken(bench, taker) == []
    await bench.broker.reopen_lines("default", LINE.group, "")
    assert redis.keys(f"{base}bw:line*") == []


async def test_a_job_with_an_expiry_that_node_replaces_has_left_its_line(node, bench, taker):
    await bench.add("d", queue="default", task="work", line=LINE, expires_at=time.time() + HOUR)
    assert await taker.finds_nothing()
    await node("await (await q.getJob('d')).remove()")
    await node.add({}, jobId="d", delay=HOUR * 1000)
    assert await woken(bench, taker) == ["a", "b", "c"]
