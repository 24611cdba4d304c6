"""Why a job waits, which jobs have run longest, and what raises an alert, on every set-up."""

import asyncio
import threading

import pytest

from bullwork import Backoff, chain
from bullwork.model.message import Line
from bullwork.model.transitions import Hold
from tests.support.waiting import auntil


async def waits_for(job, *kinds):
    async def matches():
        reasons = await job.awhy_waiting()
        return [each.kind for each in reasons] == list(kinds) and (reasons or True)

    return await auntil(matches, message=f"the job to wait for {kinds}")


async def test_the_jobs_that_were_claimed_first_have_run_longest(app, bench):
    taker, claimed = await bench.taker(lease=3600), []
    for id in "cadb":
        await bench.add(id)
        claimed += await taker.claim(1)
        await asyncio.sleep(0.003)  # Stores keep times to the millisecond.
    await taker.renew(claimed[1])
    await taker.succeed(claimed[0])
    assert [job.id for job in await app.queue("q").alongest_running(limit=2)] == ["a", "d"]
    assert await app.queue("other").alongest_running() == []

    # The taker never checked in, just as a worker that was killed no longer does.
    await waits_for(app.job("a", "q"), "worker_lost")
    assert [str(alert) for alert in await app.aalerts()] == ["q has 3 jobs left in mid-run and no known worker"]

    await taker.settle(Hold(claimed[1], Line("t", "a"), 3600))
    jobs = app.backend.jobs
    assert [await jobs.is_held("q", id) for id in ("a", "c", "d", "none")] == [True, False, False, False]
    await jobs.run_now("q", ["a"])
    assert not await jobs.is_held("q", "a")


@pytest.mark.parametrize("setup", ["sqlite", "postgres", "redis", "rabbitmq"], indirect=True)
async def test_each_wait_is_told_from_the_others(app, start_worker):
    gate = threading.Event()

    @app.task(name="slow", max_concurrency=1)
    def slow():
        gate.wait(120)

    @app.task(name="fails", retries=1, backoff=Backoff.fixed(3600))
    async def fails():
        raise ValueError

    try:
        first = await slow.using(order_key="a").adelay()
        await waits_for(first, "no_worker")
        await start_worker(app, concurrency=4, unknown_task_backoff=60)
        await waits_for(first)

        # Both have an order key and a limit, and no due time.
        [reason] = await waits_for(await slow.using(order_key="b").adelay(), "limit")
        assert reason.text == "room under its task's max_concurrency"
        await waits_for(await slow.using(order_key="a").adelay(), "order_key")

        await waits_for(await app.asend("stranger"), "offered_again", "unknown_task")
        await waits_for(await fails.adelay(), "retry")
        flow = await chain(fails.si(), fails.si()).adelay()
        await waits_for(app.job((await flow.asteps())[1].id), "workflow")
        later = await fails.using(countdown=3600).adelay()
        await app.queue().apause()
        due, _ = await waits_for(later, "scheduled", "paused")
        assert due.until == (await later.ainfo()).eta

        assert not (await first.ainfo()).stop_requested
        await first.arevoke()
        await waits_for(first, "stopping")
        info = await first.ainfo()
        assert (info.state, info.stop_requested) == ("started", True)
    finally:
        gate.set()
    await waits_for(first)
    assert not (await first.ainfo()).stop_requested
