"""Fair keys, as brokers/contracts/keys.py describes them."""

import time

import pytest
from msgspec.structs import replace

from bullwork.brokers.contracts import Feature, Wake
from bullwork.model.message import Line, State
from bullwork.model.transitions import Hold, Requeue
from tests.support.waiting import auntil

LINE = Line("t", "limit")


@pytest.fixture(autouse=True)
def _keys(needs):
    needs(Feature.FAIR_KEYS)


async def ready(taker, most=100):
    return {each.id: each for each in (await taker.consumer.exchange([], most)).deliveries}


async def drained(taker, count, at_once=1):
    return " ".join([id for _ in range(count // at_once) for id in await taker.ids(at_once)])


async def hold(bench, taker, *ids, **options):
    await bench.add(*ids, **options)
    await taker.settle(*(Hold(each, LINE, 3600, spacing=100) for each in await taker.claim(len(ids))))


async def join(bench, taker, *ids, **options):
    await bench.add(*ids, line=LINE, **options)
    assert not await ready(taker)


async def let_out(bench, taker, count):
    await bench.broker.wake([Wake("q", LINE, count, 3600)])
    return await taker.claim(count)


async def turns(bench, taker, count):
    return " ".join(each.id for each in await let_out(bench, taker, count))


@pytest.mark.parametrize("at_once", [1, 3, 12])
async def test_fair_keys_take_turns_and_jobs_with_no_key_are_one_more(bench, at_once):
    await bench.add("p1", "p2", "p3", "p4", "p5")
    await bench.add("a1", "a2", "a3", "a4", fair_key="a")
    await bench.add("b1", "b2", fair_key="b")
    await bench.add("urgent", fair_key="a", priority=1)
    assert await bench.counts() == {State.PENDING: 12}
    assert len((await bench.jobs.page("q", State.PENDING, None, 100)).items) == 12
    assert await drained(await bench.taker(), 12, at_once) == "urgent p1 a1 b1 p2 a2 b2 p3 a3 p4 a4 p5"


async def test_an_idle_key_saves_up_nothing_and_is_served_in_the_next_round(bench):
    await bench.add(*(f"a{n}" for n in range(20)), fair_key="a")
    taker = await bench.taker()
    await taker.claim(10)
    await bench.add("b1", "b2", "b3", fair_key="b")
    await bench.add("p1", "p2")
    assert await drained(taker, 8) == "p1 a10 b1 p2 a11 b2 a12 b3"


async def test_a_fair_job_keeps_its_turn_at_the_front_and_otherwise_goes_behind_its_key(bench):
    await bench.add("a1", "a2", "a3", "a4", fair_key="a")
    await bench.add("a5", fair_key="a", delay=0.01)
    await bench.add("b1", "b2", fair_key="b", order_key="b")
    await bench.add("gone", fair_key="c")
    assert await bench.jobs.revoke("q", "gone") is State.PENDING
    taker = await bench.taker()

    async def is_promoted():
        await taker.consumer.exchange([], 1)
        return await bench.state("a5") is State.PENDING

    await bench.broker.set_paused("q", True)
    await auntil(is_promoted)
    await bench.broker.set_paused("q", False)
    a1, b1, a2 = await taker.claim(3)
    await taker.settle(Requeue(a1), Requeue(a2, front=True))
    await taker.succeed(b1)
    assert await drained(taker, 6) == "a2 a3 b2 a4 a5 a1"


async def test_lines_with_credit_and_fair_jobs_do_not_starve_each_other(bench):
    line, taker = Line("t", "limit"), await bench.taker()
    await bench.add(*(f"held{n}" for n in range(60)), fair_key="limited")
    await taker.settle(*(Hold(each, line, 3600) for each in await taker.claim(60)))
    await bench.add(*(f"fair{n}" for n in range(60)), fair_key="other")
    await bench.broker.wake([Wake("q", line, 100, 3600)])
    assert await drained(taker, 8, 4) == "held0 held1 fair0 fair1 held2 held3 fair2 fair3"
    assert {id[:4] for id in (await drained(taker, 40)).split()} == {"held", "fair"}


@pytest.mark.parametrize("at_once", [1, 4, 12])
async def test_fair_keys_take_turns_within_a_line_and_jobs_with_no_key_are_one_more(bench, at_once):
    taker = await bench.taker()
    await hold(bench, taker, "p1", "p2")
    await join(bench, taker, "a1", "a2", "a3", "a4", "a5", fair_key="a")
    await hold(bench, taker, "b1", fair_key="")
    await join(bench, taker, "c1", "c2", fair_key='é: "c"')
    await join(bench, taker, "p3", "p4")
    assert await bench.counts() == {State.SCHEDULED: 12}
    taken = [each for _ in range(12 // at_once) for each in await let_out(bench, taker, at_once)]
    assert " ".join(each.id for each in taken) == "p1 a1 b1 c1 p2 a2 c2 p3 a3 p4 a4 a5"
    assert [each.turn.is_last for each in taken] == [False] * (12 - at_once) + [True] * at_once


async def test_a_key_that_comes_late_to_a_line_is_served_in_the_next_round_and_has_saved_up_nothing(bench):
    taker = await bench.taker()
    await hold(bench, taker, *(f"a{n}" for n in range(20)), fair_key="a")
    await let_out(bench, taker, 10)
    first, last = [(await bench.record(id)).message.eta for id in ("a10", "a19")]
    assert last - first == pytest.approx(900)
    await join(bench, taker, "b1", "b2", "b3", fair_key="b")
    await hold(bench, taker, "p1", "p2")
    assert [(await bench.record(id)).message.eta for id in ("a19", "b1", "p1")] == [None] * 3
    assert await turns(bench, taker, 10) == "a10 b1 p1 a11 b2 p2 a12 b3 a13 a14"


async def test_the_key_of_a_job_that_is_held_again_keeps_its_turn(bench):
    taker = await bench.taker()
    await hold(bench, taker, "p1", "p2")
    for key in "abc":
        await join(bench, taker, f"{key}1", f"{key}2", fair_key=key)
    for _ in range(2):
        for refused in await let_out(bench, taker, 2):
            await taker.settle(Hold(refused, LINE, 3600))
    _, *refused = await let_out(bench, taker, 8)
    await taker.settle(*(Hold(each, LINE, 3600) for each in refused))
    assert await turns(bench, taker, 7) == "a1 b1 c1 p2 a2 b2 c2"


async def test_jobs_that_leave_a_line_in_other_ways_cost_their_key_no_turn(bench):
    taker = await bench.taker()
    await hold(bench, taker, "purged", fair_key="purged")
    await bench.broker.purge("q")
    await hold(bench, taker, "a1", "a2", "a3", fair_key="a")
    await hold(bench, taker, "gone", fair_key="gone")
    await hold(bench, taker, "expired1", "expired2", fair_key="b", expires_at=time.time() - 1)
    assert sorted(await taker.ids(2)) == ["expired1", "expired2"]
    await hold(bench, taker, "revoked1", "revoked2", "early", "b1", "b2", fair_key="b")
    await bench.jobs.revoke_many("q", ["gone", "revoked1", "revoked2"])
    await bench.jobs.run_now("q", ["early"])
    assert await taker.ids(1) == ["early"]
    assert await turns(bench, taker, 5) == "a1 b1 a2 b2 a3"


async def test_rekeyed_jobs_in_a_line_take_the_turns_of_their_new_keys(app, bench):
    taker = await bench.taker()
    await hold(bench, taker, "a1", "a2", "a3", "b1", "b2", "p1", "p2", fair_key="a")
    await bench.add("c1", fair_key="a", order_key="c")
    [started] = await taker.claim(1)
    for id in ("b1", "b2", "p1", "p2", "c1"):
        message, key = (await bench.record(id)).message, None if id[0] == "p" else id[0]
        await app.backend.keys.rekey([replace(message, options=replace(message.options, fair_key=key))])
    await taker.settle(Hold(started, LINE, 3600))
    assert await turns(bench, taker, 8) == "a1 b1 p1 c1 a2 b2 p2 a3"


async def test_rekeying_gives_a_held_durable_job_no_expiry_back(app, bench):
    taker = await bench.taker()
    await bench.add("resumed", fair_key="old", expires_at=time.time() - 1)
    [job] = await taker.claim(1)
    # A worker drops the expiry of a job that has waited, but its stored options keep it.
    await taker.settle(Hold(replace(job, wait="", options=replace(job.options, expires_at=None)), LINE, 3600))
    await app.backend.keys.rekey([replace(job, options=replace(job.options, fair_key="new"))])
    assert not await ready(taker)
    assert await turns(bench, taker, 1) == "resumed"


async def test_a_waiting_consumer_hears_of_a_fair_job(bench):
    taker = await bench.taker()
    await taker.finds_nothing()
    await bench.add("a1", fair_key="a")
    assert await taker.ids(1) == ["a1"]
    assert await taker.finds_nothing()


async def test_backlogs_count_the_waiting_jobs_of_each_key(app, bench):
    await bench.add("old", fair_key="old", delay=3600)
    await bench.add("a1", "a2", "a3", fair_key="a", order_key="é")
    await bench.add("plain")
    found = {(each.kind, each.key): each for each in await app.backend.keys.backlogs("q", 5)}
    assert {name: each.waiting for name, each in found.items()} == {
        ("fair", "old"): 1,
        ("fair", "a"): 3,
        ("order", "é"): 3,
    }
    assert found["fair", "old"].waiting_since == pytest.approx(
        (await bench.record("old")).message.enqueued_at, abs=0.002
    )
