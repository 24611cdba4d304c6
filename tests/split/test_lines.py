"""What is particular to lines on a ledger: their cost, their races, and what they leave behind."""

import asyncio
from collections import Counter

import pytest
from redis import Redis

from bullwork.brokers.contracts import Wake
from bullwork.brokers.split import line_release
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.lines import keys_of
from bullwork.model.message import Line
from bullwork.model.transitions import Hold
from tests.conformance.conftest import Bench
from tests.support.servers import RedisServer
from tests.support.waiting import auntil

LINE = Line("t", "a")
HOUR = 3600


@pytest.fixture
def traffic(app, monkeypatch):
    """Counts the calls to the ledger, and the values that they bring."""
    ledger, counts = app.backend.ledger, Counter()

    def count(name, size):
        async def counted(*args):
            result = await call(*args)
            counts.update(calls=1, values=size(result))
            return result

        call = getattr(ledger, name)
        monkeypatch.setattr(ledger, name, counted)

    count("read", lambda reading: sum(map(len, reading.values)))
    count("scan", lambda page: len(page.items))
    count("write", lambda sizes: 0)
    monkeypatch.setattr(line_release, "POLL_INTERVAL", HOUR)
    return counts


@pytest.fixture
async def taker(bench):
    return await bench.taker(lease=HOUR)


@pytest.fixture
def hold(bench, taker):
    async def hold(*ids, delay=HOUR):
        await bench.add(*ids)
        await taker.settle(*[Hold(each, LINE, delay) for each in await taker.claim(len(ids))])

    return hold


async def test_a_claim_asks_nothing_about_lines_where_there_are_none(traffic, taker):
    assert await taker.finds_nothing()
    assert await taker.finds_nothing()
    traffic.clear()
    assert await taker.finds_nothing()
    assert not traffic


async def test_letting_a_job_out_costs_no_more_among_many_lines(traffic, bench, taker, hold):
    async def cost():
        assert await taker.finds_nothing()
        traffic.clear()
        await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
        await taker.claim(1)
        return traffic["values"]

    await hold("a", "b", "c")
    alone = await cost()
    await bench.broker.wake([Wake("q", Line("t", str(n)), 0, HOUR + n) for n in range(3000)])
    assert await cost() <= alone + 10


async def test_adding_jobs_taking_them_out_and_moving_the_deadline_do_not_conflict(app, bench, hold):
    await hold("a", "b")
    await bench.add("new")
    adding, taking, timing = changes = [Change(app.backend.ledger, "q") for _ in range(3)]
    for number, change in enumerate(changes):
        change._shard = f"n:{number}"
        await change.load(["a", "new"], keys_of([LINE]))
    adding.hold("new", LINE)
    taking.move_and_resend("a")
    timing.line(LINE).set_deadline(60)
    assert [await change.commit() for change in changes] == [True] * 3


async def test_a_job_does_not_join_a_line_that_has_just_emptied(app, bench, taker, hold):
    await hold("last")
    await bench.add("new", delay=HOUR)
    await (joining := Change(app.backend.ledger, "q")).load(["new"], keys_of([LINE]))
    joining.hold("new", LINE)
    await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
    assert [each.turn.is_last for each in await taker.claim(1)] == [True]
    assert not await joining.commit()


async def test_consumers_that_share_a_line_let_each_job_out_once(bench, hold):
    ids, ran = [f"job{n}" for n in range(60)], []
    await hold(*ids)

    async def work(taker):
        while len(ran) < len(ids):
            if not (taken := (await taker.consumer.exchange([], 2)).deliveries):
                await taker.consumer.wait(0.1)
                continue
            ran.extend(each.id for each in taken)
            await taker.succeed(*taken)
            await bench.broker.wake([Wake("q", LINE, 3, HOUR)])

    takers = [await bench.taker(lease=HOUR) for _ in range(4)]
    await bench.broker.wake([Wake("q", LINE, 3, HOUR)])
    await asyncio.wait_for(asyncio.gather(*map(work, takers)), 30)
    assert sorted(ran) == sorted(ids)
    assert await bench.counts() == {"success": len(ids)}


async def test_lines_that_are_due_together_go_by_their_deadlines(bench, taker):
    await bench.add(*"abcde")
    await taker.settle(*[Hold(each, Line("t", each.id), HOUR) for each in await taker.claim(5)])
    await bench.broker.wake([Wake("q", Line("t", id), 1, HOUR + n) for n, id in enumerate("daebc")])
    assert [(await taker.ids(1))[0] for _ in range(5)] == list("daebc")


async def test_holds_under_two_rules_leave_none_recorded(bench, taker):
    seen = []
    for id, rule in (("a", "old"), ("b", "old"), ("c", "new"), ("d", "new")):
        await bench.add(id)
        result = await taker.consumer.exchange([Hold(*await taker.claim(1), Line("t", id), HOUR, rule)], 1)
        seen.append(result.rules["q", "t"])
    assert seen == ["old", "old", "", ""]


async def test_a_long_run_of_revoked_jobs_is_passed_over(bench, taker, hold):
    ids = [f"job{n}" for n in range(1200)]
    await hold("first")
    await bench.add(*ids[:600], line=LINE)
    await bench.add(*ids[600:], "last", line=LINE)
    await bench.add("free")
    await taker.claim(1)
    await bench.jobs.revoke_many("q", ids)
    await bench.broker.wake([Wake("q", LINE, 2, HOUR)])
    assert await taker.ids(2) == ["first", "last"]


async def test_a_wake_whose_hint_is_lost_is_found_all_the_same(app, bench, taker, hold, monkeypatch):
    monkeypatch.setattr(line_release, "POLL_INTERVAL", 0.2)
    monkeypatch.setattr(app.backend.bus, "publish", lambda *_: asyncio.sleep(0))
    await hold("a")
    assert await taker.finds_nothing()
    await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
    await asyncio.wait_for(taker.consumer.wait(HOUR), 30)
    assert await taker.ids(1) == ["a"]


async def test_nothing_of_a_line_stays_stored(bench, redis_server, namespace, monkeypatch):
    async def is_all_gone():
        await brief.consumer.exchange([], 1)
        fields = redis.hkeys(*redis.keys(f"{namespace}:*jobs-1:q*"))
        return not redis.keys(f"{namespace}:*:line*") and not any(b"[" in field for field in fields)

    monkeypatch.setattr(line_release, "POLL_INTERVAL", 0.05)
    brief = await bench.taker(lease=0.2)
    await bench.add("ran", "revoked")
    await brief.settle(*[Hold(each, Line("t", each.id), 0.3, "rule") for each in await brief.claim(2)])
    await bench.jobs.revoke("q", "revoked")
    await bench.broker.wake([Wake("q", Line("u", "never used"), 2, 0.1)])
    with Redis.from_url(redis_server.url) as redis:
        assert redis.keys(f"{namespace}:*:line*")
        await brief.succeed(*await brief.claim(1))
        await auntil(is_all_gone)


async def test_a_full_store_holds_wakes_and_reopens(make_app, rabbit_server):
    with RedisServer() as store, Redis.from_url(store.url) as redis:
        bench = Bench(make_app(rabbit_server.url, results=store.url).backend)
        await bench.add("a")
        taker = await bench.taker(lease=HOUR, concurrency=1)
        try:
            first = await taker.claim(1)
            await taker.settle(Hold(*first, LINE, HOUR, "rule"))
            await bench.add("b", "c", line=LINE)
            redis.config_set("maxmemory", 1)

            async def have_joined():
                return await taker.finds_nothing() and await bench.counts() == {"scheduled": 3}

            await auntil(have_joined)
            for id in "ab":
                await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
                await taker.settle(Hold(*await taker.claim(1), LINE, HOUR, "rule"))
                await bench.broker.wake([Wake("q", LINE, 1, HOUR)])
                [message] = await taker.claim(1)
                assert (message.id, await taker.succeed(message)) == (id, [])
            await bench.broker.reopen_lines("q", LINE.group, "new")
            await taker.succeed(*await taker.claim(1))
            await bench.broker.wake([Wake("q", LINE, 0, 0)])

            async def is_all_gone():
                # The index by time keeps the earlier deadlines until they come.
                return await taker.finds_nothing() and all(b"lines-due" in key for key in redis.keys("*:line*"))

            await auntil(is_all_gone)
        finally:
            await taker.consumer.close()
