"""Order keys, as brokers/contracts/keys.py describes them."""

import time

import pytest
from msgspec.structs import replace

from bullwork.brokers.contracts import Feature, Wake
from bullwork.model.message import Line, Message, Options, State
from bullwork.model.transitions import Delay, Hold, Requeue


@pytest.fixture(autouse=True)
def _keys(needs):
    needs(Feature.ORDER_KEYS)


async def only(bench, taker, *ids):
    """Claims these jobs, and checks that no other is ready."""
    taken = await taker.claim(len(ids))
    assert [each.id for each in taken] == list(ids)
    assert not (await taker.consumer.exchange([], 100)).deliveries
    assert State.PENDING not in await bench.counts()
    return taken


async def test_only_the_first_job_of_an_order_key_is_delivered_whatever_the_others_ask_for(app, bench):
    await bench.add("a1", order_key="a")
    await bench.add("a2", order_key="a", task="other", priority=int(Feature.PRIORITY in app.backend.features))
    await bench.add("b1", "b2", "b1", order_key="")
    await bench.add("a1", order_key="a", queue="elsewhere")
    assert await bench.counts() == {State.PENDING: 2, State.SCHEDULED: 2}
    assert ((await bench.record("a2")).message.eta, await bench.jobs.run_now("q", ["a2"])) == (None, 0)
    if Feature.LISTING in app.backend.features:
        listed = await bench.jobs.page("q", State.SCHEDULED, None, 9)
        assert [each.message.id for each in listed.items] == ["a2", "b2"]
    taker = await bench.taker()
    first = await only(bench, taker, "a1", "b1")
    await taker.succeed(*first)
    await taker.succeed(*first)
    await only(bench, taker, "a2", "b2")
    assert await bench.state("a1", "elsewhere") is State.PENDING


async def test_a_job_keeps_its_order_key_until_it_ends(bench):
    await bench.add("first", "second", order_key="k")
    taker, line = await bench.taker(), Line("t", "limit")
    await taker.settle(Requeue((await taker.claim(1))[0]))
    for step in ("delay", "hold", "crash"):
        [job] = await only(bench, taker, "first")
        if step == "delay":
            await taker.settle(Delay(job, State.RETRY, 3600))
            await only(bench, taker)
            await bench.jobs.run_now("q", ["first"])
        elif step == "hold":
            await taker.settle(Hold(job, line, 3600))
            await only(bench, taker)
            await bench.broker.wake([Wake("q", line, 1, 3600)])
        else:
            await bench.broker.reset_leases(["q"], taker.holder, 0)
            assert await taker.succeed(job) == ["first"]
    await only(bench, taker, "first")


async def test_every_ending_passes_an_order_key_on_and_a_replay_goes_last(bench):
    await bench.add("revoked", "dead", "skipped", order_key="k")
    await bench.add("discarded", order_key="k", discard=True)
    await bench.add("later", order_key="k", delay=3600)
    await bench.add("followed", order_key="k", follow_up="flow")
    taker = await bench.taker()
    assert await bench.jobs.revoke_many("q", ["skipped", "revoked"]) == [State.SCHEDULED, State.PENDING]
    await taker.fail(*await taker.claim(1))
    assert await bench.broker.replay("q", ["dead"]) == 1
    await taker.succeed(*await only(bench, taker, "discarded"))
    await only(bench, taker)
    assert (await bench.record("later")).message.eta
    await bench.jobs.run_now("q", ["later"])
    for id in ("later", "followed", "dead"):
        await taker.succeed(*await only(bench, taker, id))


async def test_a_purge_leaves_no_job_and_no_key_blocked(app, bench):
    fair = Feature.FAIR_KEYS in app.backend.features
    await bench.add(*(f"a{n}" for n in range(1100)), order_key="a", fair_key="a" if fair else None)
    await bench.add("b1", "b2", order_key="b")
    await bench.add("c1", "c2", order_key="c", follow_up="flow")
    taker = await bench.taker()
    taken = {each.id: each for each in await taker.claim(3)}
    await bench.add("d1", "d2", fair_key="d" if fair else None)
    await taker.settle(Delay(taken["a0"], State.RETRY, 3600), Requeue(taken["c1"]))
    assert await bench.broker.purge("q") == 1105
    assert await bench.counts() == {State.STARTED: 1, State.REVOKED: 2}
    for key in "abc":
        await bench.add(f"new-{key}", order_key=key)
    await only(bench, taker, "new-a", "new-c")
    await taker.succeed(taken["b1"])
    await only(bench, taker, "new-b")


async def test_a_debounced_call_moves_a_blocked_jobs_start_and_not_its_place(bench):
    async def call(id, wait):
        options = Options(order_key="k", dedupe_key="once", debounce=wait, debounce_max=7200)
        return await bench.broker.enqueue([Message(id, "t", "q", b"{}", now, options, eta=now + wait)])

    now, taker = time.time(), await bench.taker()
    await bench.add("first", order_key="k")
    await call("debounced", 0.001)
    await bench.add("last", order_key="k")
    assert await call("again", 3600) == {"again": "debounced"}
    await taker.succeed(*await only(bench, taker, "first"))
    await only(bench, taker)
    assert (await bench.record("debounced")).message.eta == pytest.approx(now + 3600, abs=1)


async def test_backlogs_count_the_waiting_jobs_of_each_order_key(app, bench):
    await bench.add("a1", "a2", "a3", order_key="é")
    await bench.add("plain")
    await (await bench.taker()).claim(1)
    [found] = await app.backend.keys.backlogs("q", 5)
    assert (found.kind, found.key, found.waiting) == ("order", "é", 2)


async def test_rekeyed_jobs_follow_their_new_keys_in_the_order_given(app, bench):
    keys, taker = app.backend.keys, await bench.taker()
    await bench.add("x1", "y1", "x2", "free", "y2", "stays", order_key="old", key_rule="before")
    assert await keys.rules(["q", "other"]) == [["before"], []]
    [running] = await taker.claim(1)
    listed = [each.message.id async for page in keys.unfinished(bench.jobs, "q") for each in page]
    assert [id for id in listed if id != "x1"] == ["y1", "x2", "free", "y2", "stays"]
    for id in ("x1", "y1", "x2", "free", "y2"):
        message, key = (await bench.record(id)).message, None if id == "free" else id[0]
        await keys.rekey([replace(message, options=replace(message.options, order_key=key, key_rule="after"))])
    await keys.forget_rule("q", "before")
    assert await keys.rules(["q"]) == [["after"]]
    taken = {each.id: each for each in await taker.claim(3)}
    assert {id: each.options.order_key for id, each in taken.items()} == {"y1": "y", "free": None, "stays": "old"}
    await only(bench, taker)
    await taker.succeed(running, taken["y1"])
    await only(bench, taker, "x2", "y2")
