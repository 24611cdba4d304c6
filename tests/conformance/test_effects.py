"""What commits together with a job's ending, on every set-up."""

import time

import pytest

from bullwork.brokers.contracts import Feature, Write
from bullwork.model.effects import Effects
from bullwork.model.message import Message, Options, State
from bullwork.model.transitions import Finish


@pytest.fixture
async def taker(bench):
    return await bench.taker()


@pytest.fixture
def finishing(bench, taker):
    async def finishing(id, writes=(), jobs=(), **more):
        await bench.add(id, follow_up="flow")
        following = [Message(id, "t", queue, b"{}", time.time(), Options(follow_up="flow")) for queue, id in jobs]
        return Finish(*await taker.claim(1), State.SUCCESS, b"7", effects=Effects(writes, following, **more))

    return finishing


async def listed(bench):
    return [record.message.id for record in await bench.jobs.follow_ups("q", 0, 10)]


async def test_effects_commit_with_the_ending_and_their_jobs_can_be_claimed_at_once(
    app, bench, taker, finishing, needs
):
    needs(Feature.EFFECTS)
    outcome = await finishing("a", [Write("done", {"a": b"7"}, {"revoked": None})], [("q", "b"), ("elsewhere", "c")])
    result = await taker.consumer.exchange([outcome], 1)
    assert ([each.id for each in result.deliveries], list(result.owed)) == (["b"], [])
    assert await app.backend.ledger.items("done") == {"a": b"7"}
    assert ((await bench.record("a")).value, await bench.state("c", "elsewhere")) == (b"7", "pending")
    assert "elsewhere" in await bench.broker.queues()
    assert await listed(bench) == []
    # A repeat after a lost reply must not do them again.
    await app.backend.ledger.drop("done")
    assert not (await taker.consumer.exchange([outcome], 0)).refused
    assert await app.backend.ledger.items("done") == {}


async def test_if_one_condition_fails_no_effect_happens_and_the_follow_up_is_owed(app, bench, taker, finishing):
    await app.backend.ledger.write([Write("flow", {"revoked": b"1"})])
    outcome = await finishing("a", [Write("done", {"a": b"7"}), Write("flow", expect={"revoked": None})], [("q", "b")])
    for _ in range(2):
        assert list((await taker.consumer.exchange([outcome], 0)).owed) == [outcome]
    assert (await app.backend.ledger.items("done"), await bench.state("a"), await bench.state("b")) == (
        {}, State.SUCCESS, None,
    )  # fmt: skip
    assert await listed(bench) == ["a"]


async def test_the_member_that_would_complete_a_join_is_owed(app, bench, taker, finishing, needs):
    needs(Feature.EFFECTS)
    outcomes = [await finishing(id, [Write("join", {id: b"1"})], unless_last=("join", 3)) for id in "abc"]
    assert list((await taker.consumer.exchange(outcomes, 0)).owed) == outcomes[2:]
    assert sorted(await app.backend.ledger.items("join")) == ["a", "b"]
    assert await listed(bench) == ["c"]


async def test_a_delivery_that_has_lost_its_job_has_no_effect(app, bench, taker, finishing):
    outcome = await finishing("a", [Write("done", {"a": b"7"})], [("q", "b")])
    await bench.broker.reset_leases(["q"], taker.holder, 0)
    result = await taker.consumer.exchange([outcome], 0)
    assert (list(result.refused), list(result.owed)) == ([outcome], [])
    assert (await app.backend.ledger.items("done"), await bench.state("b")) == ({}, None)


async def test_a_producer_stores_writes_and_jobs_together_or_not_at_all(app, bench, taker, needs):
    needs(Feature.EFFECTS)
    ledger = app.backend.ledger

    async def store(*ids):
        writes = [
            Write("flow", {"header": b"\xff\0"}, {"header": None}),
            Write("open", {ids[0]: b"1"}, keep_existing=True),
        ]
        jobs = [Message(id, "t", queue, b"{}", time.time()) for id, queue in zip(ids, ("q", "elsewhere"), strict=True)]
        return await bench.broker.enqueue_with(writes, jobs)

    assert (await store("a", "b"), await store("c", "d")) == (True, False)
    assert (await ledger.items("flow"), await ledger.items("open")) == ({"header": b"\xff\0"}, {"a": b"1"})
    assert await ledger.size("open") == 1
    assert (await taker.ids(1), await bench.state("b", "elsewhere")) == (["a"], "pending")
    assert (await bench.state("c"), await bench.state("d", "elsewhere")) == (None, None)
    assert "elsewhere" in await bench.broker.queues()
