"""A workflow with an id of the user's starts once."""

import asyncio

import pytest

from bullwork import InvalidOption, JobNotFound, chain, group
from bullwork.workflow.plan import Plan
from bullwork.workflow.starting import start
from tests.support.waiting import auntil


async def test_it_starts_once_and_is_found_by_its_id(app, t, start_worker):
    flow = chain(t.add.s(1, 2), t.add.s(10)).using(id=" order 17 ")
    workflows = await asyncio.gather(*(flow.adelay() for _ in range(4)))
    assert {each.id for each in workflows} == {info.id for info in await app.aworkflows()} == {"order 17"}
    await start_worker(app)
    assert await app.workflow("order 17").aget(30) == 13
    assert await (await flow.adelay()).aget(30) == 13
    assert t.runs == {"add": 2}


@pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)
async def test_its_id_is_free_once_it_has_expired_though_its_jobs_remain(make_app, setup, define, start_worker):
    app = make_app(**setup, result_ttl=0.2)
    t = define(app)
    flow = group(t.flaky.s(1), allow_failures=True).using(id="nightly")
    await start_worker(app)

    def has_expired():
        try:
            return not app.workflow("nightly").info()
        except JobNotFound:
            return True

    await flow.adelay()
    await auntil(has_expired)
    await flow.adelay()
    await auntil(lambda: len(app.dead_letters()) == 2)


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
def test_only_a_whole_workflow_or_a_lone_call_takes_one(app, t):
    assert t.add.s(1, 2).using(id="sum").delay().id == "sum"
    flow = t.add.s(1, 2) | t.add.s(1)
    with pytest.raises(InvalidOption, match="outermost"):
        flow.using(id="inner") | t.echo.s()
    with pytest.raises(InvalidOption, match="no option 'queue'"):
        flow.using(queue="sums")
    with pytest.raises(InvalidOption, match="one job only"):
        app.schedule("sums", flow.using(id="once"), every=60)
    with pytest.raises(InvalidOption, match="generated"):
        flow.using(id="wf1-0")


@pytest.mark.parametrize("setup", ["memory", "split"], indirect=True)
async def test_a_waiter_is_told_of_the_end_before_the_results_can_expire(make_app, setup, define, start_worker):
    app, told = make_app(**setup, result_ttl=0.001), {}
    t = define(app)

    async def workflow_changed(waiter, id):
        await asyncio.sleep(0.02)
        told.setdefault(waiter, await app.workflow(id).aget(0))

    app.job_owner.workflow_changed = workflow_changed
    await start(app, Plan(t.add.s(1, 2) | t.add.s(10)), waiter="parent")
    await start_worker(app)
    await auntil(lambda: told == {"parent": 13})
