"""A worker's slots, leases, heartbeats and stopping, on every set-up."""

import asyncio
import threading
import time

import pytest

from bullwork import JobNotFound, Retry, current
from tests.support.jobs import events_until, reaches
from tests.support.waiting import auntil


async def test_queues_have_strict_priority(app, start_worker):
    order = []
    task = app.task(name="t")(lambda label: order.append(label))
    low = await task.using(queue="low").adelay_many([("low",)] * 3)
    await task.using(queue="high").adelay_many([("high",)] * 3)
    await start_worker(app, queues=["high", "low"])
    await low[-1].aget(30)
    assert order == ["high"] * 3 + ["low"] * 3


@pytest.mark.parametrize("concurrency", [3, 20])
async def test_only_free_slots_claim_work(app, start_worker, concurrency):
    running, go_on = [], asyncio.Event()

    @app.task
    async def wait(n: int):
        running.append(n)
        await go_on.wait()

    jobs = await wait.adelay_many((n,) for n in range(concurrency + 5))
    await start_worker(app, concurrency=concurrency)
    await auntil(lambda: len(running) == concurrency)
    states = [(await job.ainfo()).state for job in jobs]
    assert (states.count("started"), states.count("pending"), len(running)) == (concurrency, 5, concurrency)
    go_on.set()
    await asyncio.gather(*(job.aget(30) for job in jobs))


async def test_several_workers_run_each_job_once(app, start_worker):
    runs = []

    @app.task
    async def note(n: int):
        runs.append(n)

    for concurrency in (1, 7, 40):
        await start_worker(app, concurrency=concurrency)
    jobs = await note.adelay_many((n,) for n in range(1200))
    await auntil(lambda: len(runs) >= len(jobs))
    await jobs[-1].aget(30)
    assert sorted(runs) == list(range(1200))


async def test_a_handler_that_blocks_the_loop_past_its_lease_runs_once(app, start_worker):
    runs = []

    @app.task
    async def blocker():
        runs.append(1)
        time.sleep(2)

    await start_worker(app, visibility_timeout=0.6, concurrency=2)
    job = await blocker.adelay()
    await job.aget(30)
    assert (runs, (await job.ainfo()).redeliveries) == ([1], 0)


async def test_a_paused_queue_starts_nothing_until_it_is_resumed(app, start_worker):
    task = app.task(name="t")(lambda: 1)
    await start_worker(app, queues=["shut", "open"])
    await app.queue("shut").apause()
    held = await task.using(queue="shut").adelay()
    await (await task.using(queue="open").adelay()).aget(30)
    assert (await held.ainfo()).state == "pending"
    await app.queue("shut").aresume()
    assert await held.aget(30) == 1


async def test_stop_claims_nothing_more_and_waits_for_running_jobs(app, start_worker):
    go_on = asyncio.Event()

    @app.task
    async def wait() -> str:
        await go_on.wait()
        return "done"

    worker = await start_worker(app)
    running, waiting = await wait.adelay(), await wait.adelay()
    await reaches(running, "started")
    await auntil(lambda: worker._session.executor.free_slots == 0)
    stopping = asyncio.create_task(worker.stop())
    await auntil(lambda: not worker.is_ready)
    assert worker.is_running
    go_on.set()
    await stopping
    assert not worker.is_running
    assert (await running.aget(0), (await waiting.ainfo()).state) == ("done", "pending")


async def test_at_its_timeout_stop_hands_a_coroutine_back_at_once_and_leaves_a_thread(app, start_worker):
    began, go_on = [], threading.Event()

    @app.task
    async def coroutine():
        began.append("coroutine")
        await asyncio.sleep(0 if go_on.is_set() else 600)

    @app.task
    def thread():
        began.append("thread")
        go_on.wait(60)

    worker = await start_worker(app, concurrency=2, visibility_timeout=1)
    stoppable, stuck = await coroutine.adelay(), await thread.adelay()
    await auntil(lambda: len(began) == 2)
    await worker.stop(timeout=0.05)
    info = await stoppable.ainfo()
    assert (info.state, info.retries, info.redeliveries) == ("pending", 0, 0)
    assert not (await stuck.ainfo()).state.is_final
    go_on.set()
    await start_worker(app, visibility_timeout=1)
    await asyncio.gather(stoppable.aget(30), stuck.aget(30))
    assert ((await stuck.ainfo()).redeliveries, len(began)) == (0, 4)


async def test_heartbeats_carry_counters_and_live_workers_are_listed(app, start_worker):
    worker = await start_worker(app, id="w1", heartbeat_interval=0.05, concurrency=3)
    await (await app.task(name="t")(lambda: 1).adelay()).aget(30)
    await auntil(lambda: worker.counters["success"])
    async with app.events() as stream:
        beats = await events_until(stream, "worker_heartbeat", 3)
    assert (beats[-1].worker, beats[-1].data["counters"]["success"]) == ("w1", 1)
    [listed] = await app.aworkers()
    assert (listed.id, listed.queues, listed.concurrency) == ("w1", ("default",), 3)
    await app.adrain_worker("w1")
    await auntil(lambda: not worker.is_running)
    assert await app.aworkers() == []


async def test_a_burst_waits_for_its_own_retries_but_not_for_jobs_due_later(app):
    @app.task(retries=1)
    def second_time_lucky():
        if not current().retries:
            raise Retry(countdown=0.2)

    now, tomorrow = await second_time_lucky.adelay(), await second_time_lucky.using(countdown=86_400).adelay()
    await asyncio.wait_for(app.worker(burst=True).run(), 30)
    assert [(await job.ainfo()).state for job in (now, tomorrow)] == ["success", "scheduled"]


async def test_results_go_after_result_ttl(make_app, setup, start_worker):
    app = make_app(**setup, result_ttl=0.3)
    await start_worker(app)
    job = await app.task(name="t")(lambda: 1).adelay()

    async def gone():
        try:
            await job.ainfo()
        except JobNotFound:
            return True

    await auntil(gone)
    with pytest.raises(JobNotFound):
        await job.aget()


async def test_a_long_wait_for_work_delays_neither_a_job_nor_a_stop(app, start_worker):
    one = app.task(name="one")(lambda: 1)
    worker = await start_worker(app, reserve_timeout=600)
    for _ in range(2):
        assert await (await one.adelay()).aget(30) == 1
    await asyncio.wait_for(worker.stop(), 30)
    assert not worker.is_running


async def test_a_draining_worker_says_so_before_its_next_heartbeat(app, start_worker):
    started, release = asyncio.Event(), asyncio.Event()

    @app.task
    async def held():
        started.set()
        await release.wait()

    async def is_draining():
        return [each.draining for each in await app.aworkers()] == [True]

    worker = await start_worker(app, heartbeat_interval=600)
    await held.adelay()
    await auntil(started.is_set)
    worker.request_stop()
    await auntil(is_draining)
    release.set()
    await worker.stop()
    assert await app.aworkers() == []
