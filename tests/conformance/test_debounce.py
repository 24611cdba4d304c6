"""Merging debounced calls, on every set-up."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from bullwork.brokers.contracts import Feature, Wake
from bullwork.model.message import Line, Message, Options, State
from bullwork.model.transitions import Delay, Hold

HOUR = 3600


@pytest.fixture
def call(bench):
    async def call(*ids, wait=0.001, longest=HOUR, ago=0, **options):
        """Each call's data is its id. Returns the id of the job that has the last."""
        now = time.time() - ago
        shared = Options(dedupe_key="k", debounce=wait, debounce_max=longest, **options)
        existing = await bench.broker.enqueue(
            [Message(id, "t", "q", b'"%s"' % id.encode(), now, shared, eta=now + wait) for id in ids]
        )
        return existing.get(ids[-1], ids[-1])

    return call


async def test_calls_move_the_start_as_far_as_the_longest_wait(bench, call):
    async def waits():
        message = (await bench.record("a")).message
        return message.data, message.options.headers, message.eta - message.enqueued_at

    assert await call("a", "b", wait=HOUR, longest=3 * HOUR, ago=HOUR / 2, headers={"n": "1"}) == "a"
    assert await waits() == (b'"b"', {"n": "1"}, pytest.approx(HOUR, abs=1))
    assert await call("c", wait=HOUR, longest=3 * HOUR, headers={"n": "2"}) == "a"
    assert await waits() == (b'"c"', {"n": "2"}, pytest.approx(1.5 * HOUR, abs=120))
    assert await call("d", wait=3 * HOUR, longest=3 * HOUR) == "a"
    assert await waits() == (b'"d"', None, pytest.approx(3 * HOUR, abs=1))
    taker = await bench.taker()
    assert await taker.finds_nothing()
    assert await call("e") == "a"
    assert [(each.id, each.data) for each in await taker.claim(1)] == [("a", b'"e"')]
    assert await bench.counts() == {"started": 1}


async def test_a_job_that_is_overdue_takes_the_arguments_and_waits_no_longer(bench, call):
    await call("a", wait=1, longest=60, ago=HOUR)
    assert await call("b", wait=60, longest=60) == "a"
    assert [(each.id, each.data) for each in await (await bench.taker()).claim(1)] == [("a", b'"b"')]


@pytest.mark.parametrize("fate", ["started", "retry", "success"])
async def test_a_call_after_the_start_makes_a_new_job(bench, call, fate):
    taker = await bench.taker(lease=HOUR)
    await call("a")
    [first] = await taker.claim(1)
    if fate == "retry":
        await taker.settle(Delay(replace(first, retries=1), State.RETRY, HOUR))
    elif fate == "success":
        await taker.succeed(first)
    assert await call("b", wait=HOUR) == "b"
    if fate == "started":
        # The earlier job's end must not free the key.
        await taker.succeed(first)
    assert await call("c") == "b"
    assert [(each.id, each.data) for each in await taker.claim(1)] == [("b", b'"c"')]
    assert (await bench.record("a")).message.data == b'"a"'


@pytest.mark.parametrize("place", ["queue", "priority", "fair", "line", "paused"])
async def test_a_job_that_is_due_and_has_not_started_waits_anew(bench, call, needs, place):
    needs(*{"priority": [Feature.PRIORITY], "fair": [Feature.FAIR_KEYS]}.get(place, ()))
    options = {"priority": {"priority": 2}, "fair": {"fair_key": "f"}}.get(place, {})
    taker, line = await bench.taker(lease=HOUR), Line("t", "")
    await bench.add("before", order_key="o")
    await call("a", wait=1, longest=3 * HOUR, ago=60, order_key="o", **options)
    await bench.jobs.revoke("q", "before")
    if place == "line":
        await taker.settle(Hold(*await taker.claim(1), line, HOUR))
    elif place == "fair":
        # On Redis only a claim gives a delayed job its round.
        await bench.add("urgent", priority=1)
        assert await taker.ids(1) == ["urgent"]
    else:
        await bench.jobs.run_now("q", ["a"])
    assert await bench.state("a") is (State.SCHEDULED if place == "line" else State.PENDING)
    await bench.broker.set_paused("q", place == "paused")
    assert await call("b", wait=HOUR, longest=3 * HOUR, order_key="o", **options) == "a"
    await bench.broker.set_paused("q", False)
    await bench.broker.wake([Wake("q", line, 1, HOUR)])
    assert await taker.finds_nothing()
    assert State.PENDING not in await bench.counts()
    assert (await bench.record("a")).message.eta == pytest.approx(time.time() + HOUR, abs=120)
    assert await call("c", longest=3 * HOUR, order_key="o", **options) == "a"
    assert [(each.id, each.data, each.turn) for each in await taker.claim(1)] == [("a", b'"c"', None)]


async def test_the_latest_calls_options_count(app, bench, call):
    priority = int(Feature.PRIORITY in app.backend.features)
    await bench.add("plain")
    await call("a", wait=HOUR, ago=120, max_retries=1)
    assert await call("b", wait=1, ago=60, max_retries=3, time_limit=5, priority=priority) == "a"
    taken = await (await bench.taker()).claim(2)
    [job] = [each for each in taken if each.id == "a"]
    assert (job.options.max_retries, job.options.time_limit, job.options.priority) == (3, 5, priority)
    assert not priority or taken[0] is job


async def test_a_held_job_that_has_waited_its_longest_takes_the_arguments_and_keeps_its_place(bench, call):
    taker, line = await bench.taker(lease=HOUR), Line("t", "")
    await call("a", wait=1, longest=60, ago=HOUR)
    await taker.settle(Hold(*await taker.claim(1), line, HOUR))
    assert await call("b", wait=60, longest=60) == "a"
    assert await taker.finds_nothing()
    await bench.broker.wake([Wake("q", line, 1, HOUR)])
    assert [(each.id, each.data) for each in await taker.claim(1)] == [("a", b'"b"')]


async def test_a_call_is_merged_only_into_a_job_that_is_like_it(bench, call):
    await bench.add("plain", dedupe_key="k", delay=HOUR)
    assert await call("a", wait=HOUR) == "a"
    assert await call("b", wait=HOUR, order_key="other") == "b"
    assert await bench.add("other", dedupe_key="k") == {"other": "b"}
    await bench.jobs.revoke("q", "b")
    assert await call("c", wait=HOUR, order_key="other") == "c"


async def test_calls_that_race_with_claims_are_never_lost(bench, call):
    taker, ran = await bench.taker(lease=HOUR), {}

    async def work():
        while b'"n39"' not in ran.values():
            [message] = await taker.claim(1)
            ran[message.id] = message.data
            await taker.succeed(message)

    async with asyncio.timeout(120):
        working = asyncio.create_task(work())
        latest = {await call(f"n{number}"): b'"n%d"' % number for number in range(40)}
        await working
        for message in await taker.claim(len(latest) - len(ran)) if len(ran) < len(latest) else ():
            ran[message.id] = message.data
    assert ran == latest


@pytest.mark.parametrize(("order_key", "is_merged"), [("new", True), ("old", False)])
async def test_a_rekeyed_job_is_like_the_calls_that_have_its_new_key(app, bench, call, order_key, is_merged):
    await call("a", wait=HOUR, order_key="old")
    message = (await bench.record("a")).message
    await app.backend.keys.rekey([replace(message, options=replace(message.options, order_key="new"))])
    assert await call("b", wait=HOUR, order_key=order_key) == ("a" if is_merged else "b")
    assert (await bench.record("a")).message.options.order_key == "new"


async def test_rekeying_keeps_a_call_that_was_merged_after_the_job_was_read(app, bench, call):
    await call("a", wait=HOUR, order_key="old", headers={"n": "1"})
    message = (await bench.record("a")).message
    assert await call("b", wait=HOUR, order_key="old", headers={"n": "2"}) == "a"
    await app.backend.keys.rekey([replace(message, options=replace(message.options, order_key="new"))])
    message = (await bench.record("a")).message
    assert (message.data, message.options.headers, message.options.order_key) == (b'"b"', {"n": "2"}, "new")
