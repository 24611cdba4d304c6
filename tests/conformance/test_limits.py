"""Rate limits, concurrency limits and deduplication, through real workers, on every set-up."""

import asyncio
import collections
import time

from bullwork import chain, current
from bullwork.brokers.contracts.permits import Change, Request, Rule
from tests.support.jobs import reaches
from tests.support.waiting import auntil


async def test_one_rate_holds_for_the_fleet_and_spends_no_retry(app, start_worker):
    starts = []

    @app.task(rate_limit="4/0.5s")
    async def call(n: int):
        starts.append((time.time(), current().retries))

    for _ in range(4):
        await start_worker(app, concurrency=3)
    began = time.time()
    jobs = await call.adelay_many((n,) for n in range(13))
    await asyncio.gather(*(job.aget(30) for job in jobs))
    assert len(starts) == 13
    assert {retries for _, retries in starts} == {0}
    # A busy machine can only make a start later, so the k-th is checked against the earliest it may come.
    assert all(at >= began + 0.5 * (index // 4) for index, (at, _) in enumerate(sorted(starts)))


async def test_throttled_jobs_are_scheduled_and_hold_up_no_other_task_or_key(app, start_worker):
    ran = []

    @app.task(rate_limit="1/hour", limit_key="customer")
    async def call(customer: str, n: int):
        ran.append((customer, n))

    throttled = await call.adelay_many(("big", n) for n in range(300))
    other_key, other_task = await call.adelay("small", 0), await app.task(name="free")(lambda: 1).adelay()
    await start_worker(app)
    await asyncio.gather(other_key.aget(30), other_task.aget(30))
    info = await reaches(throttled[-1], "scheduled")
    assert (info.retries, info.requeues, info.redeliveries) == (0, 0, 0)
    assert info.eta.timestamp() > time.time() + 3000
    assert ran == [("big", 0), ("small", 0)]


async def test_a_throttled_backlog_keeps_its_order_and_is_not_claimed_over_and_over(app, start_worker):
    order = []

    @app.task(rate_limit="10/0.1s")
    async def call(n: int):
        order.append(n)

    jobs = await call.adelay_many((n,) for n in range(100))
    worker = await start_worker(app, concurrency=4)
    jobs += await call.adelay_many((n,) for n in range(100, 120))
    await asyncio.gather(*(job.aget(60) for job in jobs))
    assert order == list(range(120))
    assert worker.counters["scheduled"] <= 3 * len(jobs)


async def test_a_backlog_does_not_burst_after_workers_were_down(app, start_worker):
    starts = []

    @app.task(rate_limit="3/0.3s")
    async def call(n: int):
        starts.append((n, time.time()))

    jobs = await call.adelay_many((n,) for n in range(15))
    worker = await start_worker(app, concurrency=20)
    await reaches(jobs[-1], "scheduled")
    await worker.stop()
    done = len(starts)
    # As if the workers had been down until every ETA passed.
    await app.backend.jobs.run_now("default", [job.id for job in jobs])
    back = time.time()
    await start_worker(app, concurrency=20)
    await jobs[-1].aget(30)
    assert [n for n, _ in starts] == list(range(15))
    assert all(at >= back + 0.3 * (index // 3) for index, (_, at) in enumerate(starts[done:]))


async def test_max_concurrency_holds_for_the_fleet_for_each_key_and_across_queues(app, start_worker):
    running, most = collections.Counter(), collections.Counter()
    both_full = asyncio.Event()

    @app.task(max_concurrency=2, limit_key="customer")
    async def work(customer: str):
        running[customer] += 1
        most[customer] = max(most[customer], running[customer])
        if running == {"a": 2, "b": 2}:
            both_full.set()
        await both_full.wait()
        await asyncio.sleep(0.005)
        running[customer] -= 1

    for _ in range(3):
        await start_worker(app, queues=["one", "two"], concurrency=4)
    jobs = []
    for queue in ("one", "two"):
        jobs += await work.using(queue=queue).adelay_many([("a",)] * 8 + [("b",)] * 8)
    await asyncio.gather(*(job.aget(50) for job in jobs))
    assert most == {"a": 2, "b": 2}


async def test_revoked_and_purged_jobs_give_up_their_place_in_line(app, start_worker):
    go_on, ran = asyncio.Event(), []

    @app.task(max_concurrency=1)
    async def work(n: int):
        ran.append(n)
        await go_on.wait()

    await start_worker(app, concurrency=4)
    purged = await work.adelay_many((n,) for n in range(20))
    for job in purged[1:]:
        await reaches(job, "scheduled")
    await app.queue().apurge()
    revoked, last = await work.adelay(100), await work.adelay(101)
    await reaches(last, "scheduled")
    await revoked.arevoke()
    go_on.set()
    await last.aget(30)
    assert ran == [0, 101]


async def test_a_dedupe_key_returns_the_unfinished_job(app, start_worker):
    runs = []
    task = app.task(name="t")(lambda n: runs.append(n)).using(dedupe_key="report")
    first, second = await task.adelay(1), await task.adelay(2)
    assert first == second
    await start_worker(app)
    await second.aget(30)

    async def another():
        job = await task.adelay(3)
        return job != first and job

    await (await auntil(another)).aget(30)
    assert runs == [1, 3]


async def test_expired_jobs_in_a_line_hold_up_nobody(app, start_worker):
    release = asyncio.Event()

    @app.task(max_concurrency=1)
    async def call(n: int):
        await release.wait()

    await start_worker(app, concurrency=4)
    await reaches(await call.adelay(0), "started")
    stale = await call.using(expires=2).adelay_many((n,) for n in range(100))
    fresh = await call.adelay(0)
    await reaches(fresh, "scheduled")
    expiry = (await stale[-1].ainfo()).expires_at.timestamp()
    await auntil(lambda: time.time() > expiry)
    release.set()
    await fresh.aget(30)
    assert (await reaches(stale[-1], "revoked")).reason == "expired"


async def test_a_throttled_job_that_expires_ends_then_and_frees_its_dedupe_key(app, start_worker):
    call = app.task(name="call", rate_limit="1/hour")(lambda: None)
    await start_worker(app)
    await (await call.adelay()).aget(30)
    await reaches(await call.adelay(), "scheduled")
    stale = await call.using(expires=0.5, dedupe_key="k").adelay()
    assert (await reaches(stale, "revoked")).reason == "expired"
    fresh = await call.using(dedupe_key="k").adelay()
    assert fresh.id != stale.id
    await reaches(fresh, "scheduled")


async def test_a_workflow_ends_when_its_throttled_step_expires(app, start_worker):
    call = app.task(name="call", rate_limit="1/hour")(lambda: None)
    await start_worker(app)
    await (await call.adelay()).aget(30)
    workflow = await chain(call.using(expires=0.5).si(), call.si()).adelay()

    async def has_ended():
        return (await workflow.ainfo()).state == "revoked"

    await auntil(has_ended)


async def test_only_a_holders_own_permits_are_renewed_for_it(app):
    permits, one = app.backend.permits, Rule(concurrency=1)
    await permits.change([Change("t", key, one, (), [Request("job", f"{key}:1", "")]) for key in ("me", "not-me")], 1)
    await permits.renew_all("me", 3600)
    await permits.renew_all("me", 0.01)

    async def room(key):
        return (await permits.change([Change("t", key, one)], 1))[0].room

    await auntil(lambda: room("not-me"))
    assert await room("me") == 0
