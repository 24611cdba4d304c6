"""Holding jobs in lines, and waking them, on every set-up."""

import asyncio
import time

import pytest

from bullwork.brokers.contracts import Feature, Wake
from bullwork.model.message import Line, State
from bullwork.model.transitions import Hold, Requeue
from tests.support.waiting import auntil

LINE, OTHER = Line("t", "a"), Line("t", "b")
HOUR = 3600


@pytest.fixture
async def taker(bench):
    return await bench.taker(lease=HOUR)


@pytest.fixture
def hold(bench, taker):
    async def hold(*ids, line=LINE, delay=HOUR, rule="one", spacing=0.0):
        await bench.add(*ids)
        outcomes = [Hold(each, line, delay, rule, spacing) for each in await taker.claim(len(ids))]
        assert await taker.settle(*outcomes) == []
        return outcomes

    return hold


async def wake(bench, count, line=LINE, delay=HOUR):
    await bench.broker.wake([Wake("q", line, count, delay)])


async def test_held_jobs_are_scheduled_until_they_are_woken_in_order(bench, taker, hold):
    await hold("c", "a", "b")
    await hold("other", line=OTHER)
    assert await bench.counts() == {"scheduled": 4}
    assert await bench.state("a") is State.SCHEDULED
    assert await taker.finds_nothing()
    await wake(bench, 2)
    woken = await taker.claim(2)
    assert [(each.id, each.turn.line, each.turn.is_last) for each in woken] == [("c", LINE, False), ("a", LINE, False)]
    assert await taker.finds_nothing()
    await wake(bench, 5)
    [last] = await taker.claim(1)
    assert (last.id, last.turn.is_last, last.redeliveries, last.requeues) == ("b", True, 0, 0)
    assert await bench.state("other") is State.SCHEDULED


async def test_a_wake_ends_the_wait_of_an_idle_consumer(bench, taker, hold):
    await hold("a")
    assert await taker.finds_nothing()
    waiting = asyncio.create_task(taker.consumer.wait(HOUR))
    await wake(bench, 1)
    await asyncio.wait_for(waiting, 30)
    assert await taker.ids(1) == ["a"]


async def test_a_wake_that_comes_first_is_remembered(bench, taker, hold):
    await wake(bench, 1)
    assert await taker.finds_nothing()
    await hold("a", "b")
    assert await taker.ids(1) == ["a"]
    assert await taker.finds_nothing()


async def test_a_later_wake_takes_no_credit_away(bench, taker, hold):
    await hold("a", "b", "c")
    for count in (2, 1, 0):
        await wake(bench, count)
    assert await taker.ids(2) == ["a", "b"]
    assert await taker.finds_nothing()


async def test_at_its_deadline_a_line_lets_out_one_job_and_another_after_each_lease(bench, taker, hold):
    began = time.time()
    await hold("a", "b", "c", delay=0.2)
    await taker.consumer.close()
    brief = await bench.taker(lease=0.5)
    await asyncio.wait_for(brief.consumer.wait(HOUR), 30)
    assert await brief.ids(1) == ["a"]
    assert time.time() >= began + 0.2
    assert await brief.ids(1) == ["b"]
    assert time.time() >= began + 0.7


async def test_a_hold_without_a_delay_leaves_the_deadline_and_a_new_line_is_due_at_once(taker, hold):
    await hold("a")
    await hold("b", delay=None)
    assert await taker.finds_nothing()
    await hold("new", line=OTHER, delay=None)
    assert await taker.ids(1) == ["new"]


async def test_a_job_that_is_held_again_keeps_its_place(bench, taker, hold):
    await hold("a", "b", "c")
    await wake(bench, 2)
    a, b = await taker.claim(2)
    for message in (b, a):
        await taker.settle(Hold(message, LINE, HOUR))
    await wake(bench, 3)
    assert await taker.ids(3) == ["a", "b", "c"]


async def test_a_turn_is_for_one_delivery(bench, taker, hold):
    await hold("a")
    await wake(bench, 1)
    await taker.settle(Requeue(*await taker.claim(1)))
    assert [message.turn for message in await taker.claim(1)] == [None]


async def test_a_repeated_hold_changes_nothing(bench, taker, hold):
    outcomes = await hold("a", "b")
    await wake(bench, 1)
    assert await taker.settle(outcomes[0]) == []
    assert await taker.ids(1) == ["a"]
    assert await bench.counts() == {"scheduled": 1, "started": 1}


async def test_a_hold_needs_the_token_and_gives_way_to_a_revoke(bench, taker):
    await bench.add("revoked", "lost")
    revoked, lost = [Hold(each, LINE, HOUR) for each in await taker.claim(2)]
    await bench.jobs.revoke("q", "revoked")
    assert list((await taker.consumer.exchange([revoked], 0)).revoked) == [revoked]
    await bench.broker.reset_leases(["q"], taker.holder, 0)
    assert await taker.settle(lost) == ["lost"]


async def test_revoked_and_purged_jobs_leave_their_line(bench, taker, hold):
    await hold("purged", "also purged")
    assert await bench.broker.purge("q") == 2
    await hold("revoked", "a", "purged")
    assert await bench.jobs.revoke("q", "revoked") is State.SCHEDULED
    await wake(bench, 2)
    assert await taker.ids(2) == ["a", "purged"]


async def test_a_held_job_can_be_run_early(bench, taker, hold):
    await hold("a", "b", "c")
    assert await bench.jobs.run_now("q", ["b"]) == 1
    [early] = await taker.claim(1)
    assert (early.id, early.turn.line) == ("b", LINE)
    await wake(bench, 3)
    assert await taker.ids(2) == ["a", "c"]
    assert await taker.finds_nothing()


async def test_a_paused_queue_lets_nothing_out(bench, taker, hold):
    await hold("a")
    await bench.broker.set_paused("q", True)
    await wake(bench, 1)
    assert await taker.finds_nothing()
    await bench.broker.set_paused("q", False)
    assert await taker.ids(1) == ["a"]


async def test_woken_jobs_go_ahead_of_the_backlog(bench, taker, hold, needs):
    needs(Feature.PRIORITY)
    await hold("held")
    await bench.add("plain")
    await bench.add("urgent", priority=1)
    await wake(bench, 1)
    assert await taker.ids(3) == ["urgent", "held", "plain"]


async def test_new_jobs_join_the_line_that_they_name_without_being_delivered(bench, taker, hold):
    await hold("first")
    backlog = [f"job{n}" for n in range(1500)]
    await bench.add(*backlog[:1000], line=LINE)
    await bench.add(*backlog[1000:], line=LINE)
    await bench.add("free", line=OTHER)
    [free] = await taker.claim(1)
    assert (free.id, free.turn, free.options.line) == ("free", None, OTHER)
    assert await bench.counts() == {"scheduled": 1501, "started": 1}
    await wake(bench, 3)
    assert await taker.ids(3) == ["first", "job0", "job1"]


async def test_a_job_that_has_been_claimed_before_is_delivered_past_its_line(bench, taker, hold):
    await bench.add("retried", line=LINE)
    [message] = await taker.claim(1)
    await hold("held")
    await taker.settle(Requeue(message))
    assert await taker.ids(1) == ["retried"]


async def test_a_held_job_shows_its_expected_start(bench, hold):
    await hold("a", "b", "c", delay=600, spacing=100)
    await hold("unknown", line=OTHER)
    etas = [(await bench.record(id)).message.eta - time.time() for id in "abc"]
    assert etas == pytest.approx([600, 700, 800], abs=30)
    assert (await bench.record("unknown")).message.eta is None


async def test_an_expected_start_does_not_count_jobs_that_have_left_the_line(bench, taker, hold):
    await hold("refused", "started", "revoked", "last")
    await wake(bench, 2)
    refused, _ = await taker.claim(2)
    await taker.settle(Hold(refused, LINE, HOUR, spacing=100))
    await bench.jobs.revoke("q", "revoked")
    first, last = [(await bench.record(id)).message.eta for id in ("refused", "last")]
    assert last - first == pytest.approx(100)


async def test_a_claim_tells_the_rules_of_its_lines_and_they_can_be_reopened(bench, taker, hold):
    async def rules():
        return dict((await taker.consumer.exchange([], 1)).rules)

    assert await rules() == {}
    await hold("a1", "a2")
    await hold("b1", line=OTHER)
    await hold("kept", line=Line("u", ""), rule="two")
    assert await rules() == {("q", "t"): "one", ("q", "u"): "two"}
    await bench.broker.reopen_lines("q", "t", "new")
    assert sorted(await taker.ids(2)) == ["a1", "b1"]
    assert await rules() == {("q", "t"): "new", ("q", "u"): "two"}


async def test_an_empty_line_goes_at_its_deadline(bench, taker, hold):
    await hold("a")
    await wake(bench, 5)
    await taker.succeed(*await taker.claim(1))
    await wake(bench, 5, delay=0.05)

    async def is_gone():
        return not (await taker.consumer.exchange([], 1)).rules

    await auntil(is_gone)
    await hold("b")
    assert await taker.finds_nothing()


async def test_a_held_job_leaves_its_line_when_it_expires(bench, taker, hold):
    await hold("first")
    expires_at = time.time() + 1
    await bench.add("held", expires_at=expires_at)
    await taker.settle(Hold(*await taker.claim(1), LINE, HOUR))
    await bench.add("joined", line=LINE, expires_at=expires_at)
    await bench.add("late", line=LINE, expires_at=1.0)
    await bench.add("last", line=LINE, expires_at=time.time() + HOUR)
    expired = await taker.claim(3)
    assert time.time() >= expires_at
    assert {each.id: each.turn.line for each in expired} == {"held": LINE, "joined": LINE, "late": LINE}
    assert await taker.finds_nothing()
    await wake(bench, 5)
    assert await taker.ids(2) == ["first", "last"]
    assert await bench.counts() == {"started": 5}


async def test_an_expiry_ends_the_wait_of_an_idle_consumer_and_spares_jobs_that_have_left(bench, taker):
    await bench.add("woken", "revoked", "expired", expires_at=time.time() + 1)
    await taker.settle(*[Hold(each, LINE, HOUR) for each in await taker.claim(3)])
    await bench.jobs.revoke("q", "revoked")
    await wake(bench, 1)
    assert await taker.ids(1) == ["woken"]
    async with asyncio.timeout(20):
        while not (found := (await taker.consumer.exchange([], 5)).deliveries):
            await taker.consumer.wait(HOUR)
    assert [each.id for each in found] == ["expired"]
    assert await bench.counts() == {"started": 2, "revoked": 1}


async def test_a_held_job_that_will_expire_shows_its_expected_start(bench, taker):
    await bench.add("a", expires_at=time.time() + HOUR)
    await taker.settle(Hold(*await taker.claim(1), LINE, 600, spacing=100))
    assert (await bench.record("a")).message.eta - time.time() == pytest.approx(600, abs=30)


@pytest.mark.parametrize("key", ["", 'a\0b "{x}" \\ ]}\n', ',"expires_at":1,"line":["t","a"]}', "é😀\u2028"])
async def test_any_text_names_a_line(bench, taker, hold, key):
    line = Line(key, key)
    await hold("held", line=line)
    await bench.add("joined", line=line)
    assert await taker.finds_nothing()
    await wake(bench, 2, line)
    assert [(each.id, each.turn.line) for each in await taker.claim(2)] == [("held", line), ("joined", line)]


async def test_reopening_deletes_an_emptied_line_and_its_rule(bench, taker, hold):
    await hold("a")
    await bench.jobs.revoke("q", "a")
    await bench.broker.reopen_lines("q", LINE.group, "new")

    async def is_gone():
        return not (await taker.consumer.exchange([], 1)).rules

    await auntil(is_gone)
