"""Two processes at one workflow, and replies that are lost."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import pytest
import redis

from bullwork import BrokerUnavailable, JobRevoked, chain, group
from bullwork.brokers.contracts import Write
from bullwork.worker import pump
from bullwork.workflow import service, starting, store
from bullwork.workflow.plan import Plan
from tests.support.waiting import auntil

OPTIONS = [{"priority": 1}, {"priority": 5}, {"countdown": 0.01}, {"expires": 60}, {"queue": "other"}]

with_effects = pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis"], indirect=True)


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "cluster"], indirect=True)
@pytest.mark.parametrize("ending", ["success", "revoke"])
async def test_a_start_that_is_overtaken_changes_nothing(app, t, monkeypatch, ending):
    """Every worker may start a schedule's workflow, under the same id."""
    id, plan, write = store.new_id(app, "abc"), Plan(chain(t.add.s(1, 1), t.add.s(1))), starting.write_nodes

    async def overtaken(*args):
        monkeypatch.setattr(starting, "write_nodes", write)
        workflow = await starting.start(app, plan, id)
        if ending == "revoke":
            await workflow.arevoke()
        await app.worker(burst=True).run()
        assert await app.aworkflows() == []
        return await write(*args)

    monkeypatch.setattr(starting, "write_nodes", overtaken)
    await starting.start(app, plan, id)
    assert await app.aworkflows() == []


@with_effects
async def test_a_step_whose_effects_cannot_be_made_holds_up_no_other_job(app, t, start_worker, monkeypatch):
    monkeypatch.setattr(service, "effects_of", lambda *args: 1 / 0)
    workflow, job = await chain(t.add.s(1, 1), t.add.s(1)).adelay(), await t.add.adelay(2, 2)
    await start_worker(app, concurrency=4)
    assert (await job.aget(5), await workflow.aget(5)) == (4, 3)


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
async def test_a_failure_that_the_first_release_recorded_expires_with_its_workflow(app, t, setup):
    workflow = await chain(t.add.s(1, 1), t.add.s(1)).adelay()
    # That release leaves the mark `intact`, so the replayed step has effects.
    await app.backend.ledger.write([Write(f"{workflow.id}:setbacks", {"0": b"replayed since"})])
    await app.worker(burst=True).run()
    assert await workflow.aget(0) == 3
    with redis.Redis.from_url(setup["url"]) as client:
        assert all(client.ttl(key) > 0 for key in client.keys(f"*{workflow.id}*:ledger"))


@with_effects
async def test_steps_with_any_options_run_once_through_lost_replies_and_revokes(app, start_worker, monkeypatch):
    dice, runs = random.Random(1), Counter()

    async def longer(before: Any, name: int) -> int:
        runs[name] += 1
        return longest(before) + 1

    def longest(before):
        return max(map(longest, before)) if isinstance(before, list) else before

    plain = app.task(name="longer")(longer)
    limited = app.task(name="limited", max_concurrency=2)(longer)
    tasks = [plain, limited, *(plain.using(**each) for each in OPTIONS)]
    names = iter(range(10**6))

    def part(depth):
        """With the number of steps on its longest path."""
        if depth == 0 or dice.random() < 0.3:
            return dice.choice(tasks).s(next(names)), 1
        parts, lengths = zip(*(part(depth - 1) for _ in range(dice.randint(1, 3))), strict=True)
        return (chain(parts), sum(lengths)) if dice.random() < 0.6 else (group(parts), max(lengths))

    consumer = app.backend.broker.consumer

    def forgetful(*args):
        made = consumer(*args)
        exchange = made.exchange

        async def lossy(outcomes, want):
            if outcomes and dice.random() < 0.2:
                await exchange(outcomes, 0)
                raise BrokerUnavailable("The reply was lost.")
            return await exchange(outcomes, want)

        made.exchange = lossy
        return made

    monkeypatch.setattr(pump, "ERROR_PAUSE", 0.01)
    monkeypatch.setattr(app.backend.broker, "consumer", forgetful)
    started = []
    for _ in range(40):
        middle, length = part(3)
        flow = chain(plain.s(0, next(names)), middle, plain.s(next(names)))
        started.append((await flow.adelay(), length + 2))
    for _ in range(2):
        await start_worker(app, concurrency=20, queues=["default", "other"])
    for workflow, _ in started[:10]:
        await (workflow if dice.random() < 0.5 else app.job(f"{workflow.id}.2")).arevoke()
    for number, (workflow, expected) in enumerate(started):
        with suppress(JobRevoked) if number < 10 else nullcontext():
            assert await workflow.aget(30) == expected
    await auntil(lambda: not app.workflows())
    assert set(runs.values()) == {1}


@with_effects
async def test_a_renamed_task_is_given_a_result_with_its_time_zone(app, make_app, setup):
    async def same(moment: datetime) -> datetime:
        return moment

    old, moment = make_app(**setup).task(name="old")(same), datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo"))
    app.task(name="new", aliases=["old"])(same)
    workflow = await chain(old.s(moment), old.s(), group(old.s())).adelay()
    await app.worker(burst=True).run()
    assert [(each, each.tzinfo) for each in await app.workflow(workflow.id).aget(0)] == [(moment, moment.tzinfo)]


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
async def test_of_two_revokes_one_succeeds_even_if_its_reply_is_lost(app, t, monkeypatch):
    flow, ledger = await chain(t.add.s(1, 1), t.add.s(1)).adelay(), app.backend.ledger
    write, both_have_read = ledger.write, asyncio.Barrier(2)

    async def sent_twice(writes):
        if store.REVOKED in writes[-1].changes:
            await both_have_read.wait()
            await write(writes)
        return await write(writes)

    monkeypatch.setattr(ledger, "write", sent_twice)
    assert sorted(await asyncio.gather(flow.arevoke(), flow.arevoke())) == [False, True]
    assert (await app.job(f"{flow.id}.0").ainfo()).state == "revoked"


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_a_retry_that_a_revoke_overtakes_leaves_no_job_to_run(app, t, monkeypatch):
    flow, replay = await chain(t.flaky.s(1), t.add.s(1)).adelay(), app.backend.broker.replay
    await app.worker(burst=True).run()

    async def late(*args):
        assert await flow.arevoke()
        return await replay(*args)

    monkeypatch.setattr(app.backend.broker, "replay", late)
    await flow.aretry()
    assert (await app.queue().acounts())["pending"] == 0
