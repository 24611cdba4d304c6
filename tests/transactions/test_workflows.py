"""A workflow that starts inside a transaction."""

from contextlib import contextmanager, nullcontext

import pytest

from bullwork import InvalidOption, JobNotFound, chord, group
from bullwork.testing import Sandbox
from bullwork.workflow import store
from tests.transactions import users

pytestmark = pytest.mark.parametrize("kind", users.ONE_FOR_EACH_DATABASE)


async def start(user, flow, **options):
    return await user.call(flow.using(connection=user.connection, **options), "delay")


async def test_first_steps_of_any_task_and_queue_commit_with_it(shop, user, start_worker):
    flow = chord([shop.confirm.s(1), shop.total.s([2, 3]), shop.confirm.using(priority=1).s(4)], shop.total.s())
    async with user.transaction():
        workflow = await start(user, flow)
        with pytest.raises(JobNotFound, match="transaction"):
            workflow.info()
    assert (shop.jobs(), shop.app.queue("reports").counts()["pending"]) == ([1, 4], 1)
    assert [each.id for each in shop.app.workflows()] == [workflow.id]
    await start_worker(shop.app, queues=["default", "reports"])
    assert await workflow.aget(60) == 10


async def test_workers_release_what_one_call_cannot_hold(shop, user, start_worker, monkeypatch):
    monkeypatch.setattr(store, "SLICE", 3)
    wide, empty = (chord([shop.confirm.s(order) for order in range(size)], shop.total.s()) for size in (8, 0))
    async with user.rolled_back():
        await start(user, wide)
    async with user.transaction():
        workflows = [await start(user, wide), await start(user, empty)]
    await start_worker(shop.app, queues=["default", "reports"])
    assert [await each.aget(60) for each in workflows] == [28, 0]
    assert shop.app.queue().counts()["success"] == 8


async def test_an_id_starts_it_once(shop, user):
    async with user.rolled_back():
        await start(user, group(shop.confirm.s(1)), id="order-17")
    async with user.transaction():
        first, second = [await start(user, group(shop.confirm.s(order)), id="order-17") for order in (2, 3)]
    third = group(shop.confirm.s(4)).using(id="order-17").delay()
    assert (shop.jobs(), len(shop.app.workflows())) == ([2], 1)
    assert first.info().id == second.info().id == third.info().id


async def test_headers_of_enqueue_middleware_reach_every_step(shop, user, start_worker):
    @shop.app.enqueue_middleware
    @contextmanager
    def tenant(jobs):
        for job in jobs:
            job.headers["tenant"] = "acme"
        yield

    seen = []
    shop.app.middleware(lambda job: nullcontext(seen.append(dict(job.headers))))
    async with user.transaction():
        job = await user.delay(shop.confirm, 1)
        workflow = await start(user, chord([shop.confirm.s(2), shop.total.s([3])], shop.total.s()))
    await start_worker(shop.app, queues=["default", "reports"])
    assert await workflow.aget(60) == 5
    assert (await job.aget(60), seen) == (1, [{"tenant": "acme"}] * 4)


async def test_only_the_whole_can_have_a_connection(shop, user):
    step, inner = shop.confirm.using(connection=user.connection).s(1), group(shop.confirm.s(1))
    for part in (step, inner.using(connection=user.connection)):
        with pytest.raises(InvalidOption, match="whole workflow"):
            (part | shop.total.si([])).delay()
    with pytest.raises(InvalidOption, match="outlives any transaction"):
        shop.app.schedule("nightly", inner.using(connection=user.connection), every=60)
    async with user.rolled_back():
        await user.call(step, "delay")
        await start(user, shop.confirm.s(2))
    assert shop.jobs() == []


async def test_in_a_sandbox(shop, user):
    with Sandbox(shop.app) as sandbox:
        workflow = await start(user, chord([], shop.total.s()))
        await sandbox.adrain()
        assert await workflow.aget(60) == 0
