"""Jobs that a worker keeps in hand behind quick jobs of their key."""

import asyncio
import math

import pytest

from bullwork.limits import standby
from tests.support.jobs import reaches
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)
HOUR = 3600


@pytest.fixture
async def work(app, start_worker, monkeypatch):
    """Its worker takes it for quick, and has no time limit on standing by. A job waits while `go_on` is clear."""
    monkeypatch.setattr(standby, "_QUICK", math.inf)
    monkeypatch.setattr(standby, "_LONGEST", HOUR)

    @app.task(max_concurrency=1, limit_key="key")
    async def work(key: str, n: int):
        work.log.append((key, n))
        await asyncio.sleep(0)
        await work.go_on.wait()
        work.log.append((key, "end"))

    work.log, work.go_on = [], asyncio.Event()
    work.go_on.set()
    work.worker = await start_worker(app, concurrency=12, visibility_timeout=HOUR)
    await (await work.adelay("first", 0)).aget(30)
    work.go_on.clear()
    return work


async def ran_in_turn(work, jobs, key, numbers):
    work.go_on.set()
    await asyncio.gather(*(job.aget(30) for job in jobs))
    return [n for each, n in work.log if each == key] == [entry for n in numbers for entry in (n, "end")]


async def three_in_hand(work):
    jobs = await work.adelay_many(("a", n) for n in range(3))
    await auntil(lambda: ("a", 0) in work.log and len(work.worker._session.pump.held) == 3)
    return jobs


async def test_they_run_one_by_one_and_are_never_held(work):
    jobs = await three_in_hand(work)
    await jobs.pop(1).arevoke()
    await auntil(lambda: any(run.interruption for run in work.worker._session.pump.held))
    assert await ran_in_turn(work, jobs, "a", [0, 2])
    assert "scheduled" not in work.worker.counters


async def test_a_long_backlog_goes_to_its_line_and_other_keys_pass_it(work):
    jobs = await work.adelay_many([("a", n) for n in range(30)] + [("b", 0)])
    await auntil(lambda: ("b", 0) in work.log)
    assert await ran_in_turn(work, jobs, "a", range(30))


async def test_they_give_up_their_slots_if_the_job_ahead_is_slow_after_all(work, monkeypatch):
    monkeypatch.setattr(standby, "_LONGEST", 0.01)
    jobs = await work.adelay_many(("a", n) for n in range(3))
    await reaches(jobs[2], "scheduled")
    assert await ran_in_turn(work, jobs, "a", range(3))


async def test_a_more_urgent_job_passes_them(work):
    jobs = await three_in_hand(work)
    await reaches(urgent := await work.using(priority=1).adelay("a", 100), "scheduled")
    await reaches(jobs[2], "scheduled")
    assert await ran_in_turn(work, [*jobs, urgent], "a", [0, 100, 1, 2])


async def test_a_job_that_another_worker_has_put_in_line_goes_before_them(app, start_worker, work):
    jobs = await three_in_hand(work)
    work.worker._session.pump.pause_claims()
    await auntil(lambda: not work.worker._session.pump.in_flight)
    await start_worker(app, visibility_timeout=HOUR)
    await reaches(in_line := await work.adelay("a", 100), "scheduled")
    work.go_on.set()
    await asyncio.gather(*(job.aget(30) for job in (*jobs, in_line)))
    assert [n for key, n in work.log if key == "a"][:4] == [0, "end", 100, "end"]


async def test_a_stop_hands_them_back_in_order(app, start_worker, work):
    jobs = await three_in_hand(work)
    stopping = asyncio.create_task(work.worker.stop())
    await auntil(lambda: work.worker._session.stop.is_requested)
    work.go_on.set()
    await stopping
    assert [(await job.ainfo()).state for job in jobs] == ["success", "pending", "pending"]
    await start_worker(app, concurrency=4, visibility_timeout=HOUR)
    assert await ran_in_turn(work, jobs, "a", range(3))
