"""Counting running jobs and starts against a shared limit, on every set-up."""

import asyncio

import pytest

from bullwork.brokers.contracts.permits import Change, Request, Return, Rule
from tests.support.waiting import auntil

HOUR = 3600
ONE, HOURLY = Rule(concurrency=1), Rule(starts=2, period=HOUR)


@pytest.fixture
def change(app):
    async def change(rule, *items, key="k", lease=HOUR):
        returns, requests = ([each for each in items if isinstance(each, kind)] for kind in (Return, Request))
        [answer] = await app.backend.permits.change([Change("t", key, rule, returns, requests)], lease)
        return answer

    return change


def ask(job, token="one", line="line", **flags):
    return Request(job, token, line, **flags)


async def test_a_permit_is_held_until_it_is_returned(change):
    answer = await change(ONE, ask("a"), ask("b"), lease=600)
    assert (answer.granted, answer.room, answer.waiting) == ([True, False], 0, ["line"])
    assert answer.wait == pytest.approx(600, abs=30)
    assert (await change(ONE, ask("c"), key="other")).granted == [True]
    assert (await change(ONE, Return("a", "stale"))).room == 0
    answer = await change(ONE, Return("a", "one"))
    assert (answer.room, answer.wait, answer.waiting) == (1, 0, ["line"])


async def test_a_newcomer_does_not_overtake_a_waiting_line(change):
    await change(ONE, ask("a"), ask("b"), ask("urgent", line="another"))
    answer = await change(ONE, Return("a", "one"), ask("new"))
    assert (answer.granted, answer.room, answer.waiting) == ([False], 1, ["line", "another"])
    answer = await change(ONE, ask("b", has_turn=True, is_last=True))
    assert (answer.granted, answer.waiting) == ([True], ["another"])
    assert (await change(ONE, Return("b", "one"), ask("newer"))).granted == [True]


async def test_a_jobs_next_delivery_takes_over_its_permit(change):
    await change(ONE, ask("a"), ask("b"))
    assert (await change(ONE, ask("a", "two"))).granted == [True]
    assert (await change(ONE, Return("a", "one"))).room == 0
    assert (await change(ONE, Return("a", "two"))).room == 1


async def test_a_permit_lapses_unless_it_is_renewed(change):
    await change(Rule(concurrency=2), ask("renewed"), ask("dead"), lease=0.2)
    await change(Rule(concurrency=2), ask("renewed", is_running=True))

    async def room():
        return (await change(Rule(concurrency=2))).room

    assert await auntil(room) == 1


async def test_a_running_job_gets_its_permit_back_whatever_the_count(change):
    await change(ONE, ask("a"))
    assert (await change(ONE, ask("cut off", is_running=True))).granted == [True]
    assert (await change(ONE, Return("a", "one"))).room == 0


async def test_a_rate_counts_each_real_start_once(change):
    for _ in range(2):  # The second is a repeat after a lost reply.
        assert (await change(HOURLY, ask("a"))).room == 1
    assert (await change(HOURLY, Return("a", "one"), ask("stopped"))).room == 0
    for _ in range(2):
        assert (await change(HOURLY, Return("stopped", "one", is_unused=True))).room == 1
    answer = await change(HOURLY, ask("a", "retry"), ask("b"))
    assert (answer.granted, answer.wait) == ([True, False], pytest.approx(HOUR, abs=60))
    assert (await change(HOURLY, ask("a", "redelivery"))).granted == [False]


async def test_a_rate_reopens_and_follows_a_new_rule(change):
    await change(Rule(starts=1, period=0.2), ask("a"))
    assert (await change(Rule(starts=3, period=0.2))).room >= 2

    async def room():
        return (await change(Rule(starts=1, period=0.2))).room

    assert await auntil(room) == 1


async def test_callers_at_once_never_pass_the_limit(app):
    rule, permits = Rule(concurrency=7), app.backend.permits
    batches = [[Change("t", key, rule, (), [ask(f"job{n}", has_turn=True)]) for key in "abc"] for n in range(32)]
    answers = await asyncio.gather(*(permits.change(batch, HOUR) for batch in batches))
    assert [sum(each[index].granted[0] for each in answers) for index in range(3)] == [7, 7, 7]


async def test_starts_are_kept_for_a_longer_period_that_a_deploy_brings(change):
    brief, hourly = Rule(starts=1, period=0.5), Rule(starts=1, period=HOUR)
    await change(brief, ask("a"), lease=0.01)
    assert (await change(hourly, lease=0.01)).room == 0
    await change(brief, ask("a"), key="clock", lease=0.01)

    async def has_passed():
        return (await change(brief, key="clock", lease=0.01)).room

    await auntil(has_passed)
    assert (await change(hourly)).room == 0


async def test_a_renewal_does_not_take_a_permit_from_the_jobs_next_delivery(change):
    await change(ONE, ask("a", "new"))
    await change(ONE, ask("a", "old", is_running=True))
    assert (await change(ONE, Return("a", "old"))).room == 0
    assert (await change(ONE, Return("a", "new"))).room == 1


async def test_an_unused_start_that_has_left_the_period_refunds_no_later_one(app, change):
    brief = Rule(starts=1, period=0.2)
    await change(brief, ask("unused"))

    async def room():
        return (await change(brief)).room

    await auntil(room)
    changes = [Change("t", "k", brief, (), [ask("b")]), Change("t", "k", brief, [Return("unused", "one", True)])]
    started, returned = await app.backend.permits.change(changes, HOUR)
    assert (started.granted, returned.room) == ([True], 0)
