"""Debounced calls inside the user's transaction."""

import asyncio

import pytest

from tests.support.waiting import auntil


class RolledBack(Exception):
    pass


@pytest.mark.parametrize("kind", ["aiosqlite", "psycopg-async"])
async def test_a_merge_commits_and_rolls_back_with_the_transaction(shop, user):
    on_edit = shop.confirm.using(dedupe_key="k", debounce=3600)
    job = await on_edit.adelay(1)
    async with user.transaction():
        assert await on_edit.using(connection=user.connection).adelay(2) == job
    before = await job.ainfo()
    with pytest.raises(RolledBack):
        async with user.transaction():
            await on_edit.using(connection=user.connection).adelay(3)
            raise RolledBack
    assert (await job.ainfo(), before.data["order"]) == (before, 2)


@pytest.mark.parametrize("kind", ["psycopg-async"])
async def test_a_merged_job_waits_for_the_commit_and_holds_up_no_other(shop, user, start_worker):
    on_edit = shop.confirm.using(dedupe_key="k", debounce=0.001, debounce_max=3600)
    job = await on_edit.adelay(1)
    async with user.transaction():
        await on_edit.using(connection=user.connection).adelay(2)
        await start_worker(shop.app)
        assert await (await shop.confirm.using(countdown=0.05).adelay(9)).aget(60) == 9
        assert (await job.ainfo()).state == "scheduled"
    assert await job.aget(60) == 2


@pytest.mark.parametrize("kind", ["psycopg-async"])
async def test_a_transaction_cannot_hold_back_a_job_that_has_waited_its_longest(shop, user, start_worker):
    on_edit = shop.confirm.using(dedupe_key="k", debounce=0.001, debounce_max=0.001)
    first = await on_edit.adelay(1)
    await asyncio.sleep(0.01)
    async with user.transaction():
        second = await on_edit.using(connection=user.connection).adelay(2)
        await start_worker(shop.app)
        assert await first.aget(60) == 1
    assert await second.aget(60) == 2


@pytest.mark.parametrize("kind", ["psycopg-async"])
async def test_a_running_job_ends_while_a_transaction_has_taken_its_key(shop, user, start_worker):
    started, may_end = asyncio.Event(), asyncio.Event()

    @shop.app.task
    async def slow() -> None:
        started.set()
        await may_end.wait()

    await start_worker(shop.app)
    on_edit = slow.using(dedupe_key="k", debounce=0.001)
    job = await on_edit.adelay()
    await auntil(started.is_set)
    with pytest.raises(RolledBack):
        async with user.transaction():
            assert await on_edit.using(connection=user.connection).adelay() != job
            may_end.set()
            await job.aget(60)
            raise RolledBack
    assert await slow.using(dedupe_key="k").adelay() != job
