"""A job's history, and the waits that its entries end, on every set-up."""

import asyncio

import pytest
from msgspec.structs import replace

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Append, Refusal
from bullwork.client.history import read_stored
from bullwork.model.message import Line, State
from bullwork.model.transitions import FOREVER, Delay, Hold
from bullwork.worker import policy
from tests.support.waiting import auntil


@pytest.fixture
async def taker(bench):
    return await bench.taker()


@pytest.fixture
async def running(bench, taker):
    await bench.add("a")
    return (await taker.claim(1))[0]


async def history(bench, id="a", start=0):
    return (await bench.jobs.histories("q", [(id, start)]))[0]


def waiting(message, seen, delay=FOREVER):
    return Delay(replace(message, wait="signal:go"), State.SCHEDULED, delay, seen=seen)


async def test_entries_are_kept_in_order_and_each_key_once(bench, running):
    await bench.add("b")
    appends = [
        Append("a", "one\té", b"\x00\xff", running.token),
        Append("b", "one\té", b"other"),
        Append("a", "two", b""),
        Append("a", "one\té", b"again"),
        Append("nobody", "one", b"1"),
        Append("a", "three", b"3", limit=2),
        Append("a", "two", b"2", limit=2),
    ]
    assert await bench.jobs.append("q", appends) == [1, 1, 2, 2, Refusal.MISSING, Refusal.FULL, 2]
    wanted = [("a", 0), ("nobody", 0), ("b", 0), ("a", 1), ("a", 2)]
    assert await bench.jobs.histories("q", wanted) == [[b"\x00\xff", b""], [], [b"other"], [b""], []]
    assert await bench.jobs.append("unused", [Append("a", "one", b"1")]) == [Refusal.MISSING]
    assert await bench.jobs.histories("unused", [("a", 0)]) == [[]]


async def test_a_repeated_step_holds_up_no_other(bench, taker, running):
    await bench.add("b")
    appends = [Append(each.id, "k", b"1", each.token) for each in (running, *await taker.claim(1))]
    assert (await bench.jobs.append("q", appends[:1]), await bench.jobs.append("q", appends)) == ([1], [1, 1])
    assert await bench.jobs.histories("q", [("a", 0), ("b", 0)]) == [[b"1"], [b"1"]]


async def test_only_the_owner_stores_a_step_and_that_clears_the_redeliveries(bench, taker, running):
    await bench.broker.reset_leases(["q"], taker.holder, 0)
    assert await bench.jobs.append("q", [Append("a", "k", b"old", running.token)]) == [Refusal.NOT_OWNER]
    [again] = await (other := await bench.taker()).claim(1)
    appends = [Append("a", "k", b"old", running.token), Append("a", "signal", b"sent")]
    assert await bench.jobs.append("q", appends) == [Refusal.NOT_OWNER, 1]
    assert (await bench.record("a")).message.redeliveries == 1
    assert await bench.jobs.append("q", [Append("a", "k", b"new", again.token)]) == [2]
    assert (await bench.record("a")).message.redeliveries == 0
    assert await other.succeed(again) == await other.succeed(again) == []
    appends = [Append("a", "late", b"", again.token), Append("a", "late", b""), Append("a", "signal", b"sent")]
    assert await bench.jobs.append("q", appends) == [Refusal.NOT_OWNER, Refusal.FINISHED, 2]
    assert (await history(bench), (await bench.record("a")).value) == ([b"sent", b"new"], b"1")


@pytest.mark.parametrize("delay", [3600, FOREVER])
async def test_an_entry_wakes_the_job_that_waits_for_it(bench, taker, running, delay):
    await taker.settle(waiting(running, 0, delay))
    await bench.jobs.append("q", [Append("a", "1", b"", wakes="signal:other")])
    record = await bench.record("a")
    assert (record.state, record.message.wait, await bench.counts()) == ("scheduled", "signal:go", {"scheduled": 1})
    await bench.jobs.append("q", [Append("a", key, b"", wakes="signal:") for key in "23"])
    [woken] = await taker.claim(1)
    assert (woken.wait, woken.retries, woken.redeliveries) == ("signal:go", 0, 0)
    # A repeat must not end a later wait.
    await taker.settle(waiting(woken, 3, delay))
    await bench.jobs.append("q", [Append("a", "3", b"", wakes="signal:go")])
    assert await bench.counts() == {"scheduled": 1}


async def test_an_entry_that_comes_just_before_the_wait_is_not_slept_through(bench, taker, running):
    await bench.jobs.append("q", [Append("a", "1", b"", running.token), Append("a", "2", b"", wakes="signal:go")])
    assert await taker.settle(waiting(running, 1)) == await taker.settle(waiting(running, 1)) == []
    assert await bench.counts() == {"pending": 1}
    assert await taker.ids(1) == ["a"]


async def test_a_history_outlasts_a_replay_and_goes_with_its_job(bench):
    async def is_gone():
        await bench.jobs.sweep("q", 0)
        return await bench.record("a") is None

    bench.broker.result_ttl = 0.001
    await bench.add("a")
    [running] = await (taker := await bench.taker()).claim(1)
    await bench.jobs.append("q", [Append("a", "k", b"1")])
    await taker.fail(running)
    await bench.broker.replay("q", ["a"])
    [replayed] = await taker.claim(1)
    assert (await history(bench), replayed.wait) == ([b"1"], None)
    await taker.settle(waiting(replayed, 0))
    await taker.fail(*await taker.claim(1))
    await bench.broker.replay("q", ["a"])
    [replayed] = await taker.claim(1)
    assert replayed.wait == ""
    await taker.fail(replayed)
    await bench.broker.delete("q", ["a"])
    for ending in ("purge", "expiry", None):
        await bench.add("a")
        assert await bench.jobs.append("q", [Append("a", "k", b"2")]) == [1]
        assert await history(bench) == [b"2"]
        if ending == "purge":
            await taker.settle(waiting(*await taker.claim(1), 1))
            await bench.broker.purge("q")
        elif ending == "expiry":
            await taker.succeed(*await taker.claim(1))
            await auntil(is_gone)


async def test_large_histories_are_read_a_part_at_a_time(bench):
    await bench.add("a", "b")
    values = [bytes([number]) * (MAX_BATCH_BYTES // 2) for number in range(3)]
    for number, value in enumerate(values):
        await bench.jobs.append("q", [Append("a", str(number), value)])
    await bench.jobs.append("q", [Append("b", "k", b"small")])
    wanted = [("a", 0), ("b", 0)]
    assert [len(each) for each in await bench.jobs.histories("q", wanted)] == [2, 0]
    assert await read_stored(bench.jobs, "q", wanted) == [values, [b"small"]]


async def test_a_job_that_has_waited_does_not_expire_in_a_line(bench, taker):
    await bench.add("a", expires_at=1.0)
    [running] = await taker.claim(1)
    policy.resume(running)
    await taker.settle(Hold(running, Line("task", ""), 3600))
    assert await taker.finds_nothing()


async def test_a_late_success_leaves_the_next_owners_value_alone_though_both_count_no_redelivery(bench, taker, running):
    await bench.broker.reset_leases(["q"], taker.holder, 0, planned=True)
    [again] = await (other := await bench.taker()).claim(1)
    assert await asyncio.gather(taker.succeed(running, value=b"1"), other.succeed(again, value=b"2")) == [["a"], []]
    assert (await bench.record("a")).value == b"2"
