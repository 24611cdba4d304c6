"""What a user's transaction that stays open may cost the workers."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from bullwork import chain
from tests.support.postgres import run_sql
from tests.support.waiting import auntil, until

WAITING = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


async def test_one_that_lost_the_race_to_start_a_workflow_does_not_hold_it_up(app, postgres_url, start_worker):
    @app.task
    async def double(number: int) -> int:
        return 2 * number

    def start(connection):
        return chain(double.s(1), double.s(), double.s()).using(id="once", connection=connection).delay()

    with ThreadPoolExecutor(1) as thread, psycopg.connect(postgres_url) as loser:
        with psycopg.connect(postgres_url) as winner:
            workflow = start(winner)
            second = thread.submit(start, loser)
            until(lambda: run_sql(postgres_url, WAITING))
        assert second.result(60).id == workflow.id
        await start_worker(app)
        assert await workflow.aget(60) == 8


async def test_a_due_job_that_one_has_locked_does_not_make_idle_workers_spin(bench, postgres_url):
    await bench.add("x")
    taker = await bench.taker()
    with psycopg.connect(postgres_url) as user:
        # As a debounced call does to the job that it is merged into.
        user.execute("SELECT FROM bullwork.active FOR UPDATE")
        began = time.monotonic()
        for _ in range(15):
            await taker.consumer.wait(60)
            assert not (await taker.consumer.exchange([], 1)).deliveries
        assert time.monotonic() - began > 0.3
    await asyncio.wait_for(taker.consumer.wait(3600), 60)
    assert await taker.ids(1) == ["x"]


async def test_a_revoke_that_waits_for_one_lets_go_of_the_other_jobs(bench, postgres_url):
    await bench.add("a", "b")
    with psycopg.connect(postgres_url) as user:
        user.execute("SELECT FROM bullwork.active WHERE key LIKE '%:b' FOR UPDATE")
        revoking = asyncio.create_task(bench.jobs.revoke_many("q", ["a", "b"]))
        await auntil(lambda: run_sql(postgres_url, WAITING))
        # So that it is the revoke that must give way, however slow the machine is.
        user.execute("SET deadlock_timeout = '1h'")
        await asyncio.to_thread(user.execute, "SELECT FROM bullwork.active WHERE key LIKE '%:a' FOR UPDATE")
    assert await revoking == ["pending", "pending"]
