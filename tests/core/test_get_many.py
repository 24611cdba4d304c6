"""Reading many results at once."""

import asyncio
from datetime import date

import pytest

from bullwork import InvalidOption, JobFailed, JobNotFound, JobRevoked, JobTimeout, Unsupported, chain
from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES
from bullwork.client import results
from bullwork.errors import AmbiguousJob
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup)


@pytest.fixture
def day(app):
    @app.task(name="day", retries=0)
    async def day(number: int) -> date:
        return date.fromordinal(number)

    return day


def days(*numbers):
    return list(map(date.fromordinal, numbers))


def only(*setups):
    return pytest.mark.parametrize("setup", setups, indirect=True)


async def test_every_kind_of_job_gives_what_get_would(app, day, start_worker):
    await start_worker(app, queues=["default", "other"])
    waiting, revoked = await day.using(countdown=600).adelay_many([(1,), (1,)])
    await revoked.arevoke()
    one, failed = await day.adelay_many([(1,), (0,)])
    other = await day.using(queue="other").adelay(2)
    gone = app.job("gone", "default")
    jobs = [one, failed, other, revoked, one, gone, app.job(other.id), app.job("gone"), app.job(failed.id)]
    found = await app.aget_many(jobs, 60, return_exceptions=True)
    kinds = [date, JobFailed, date, JobRevoked, date, JobNotFound, date, JobNotFound, JobFailed]
    assert (list(map(type, found)), found[0:8:2]) == (kinds, days(1, 2, 1, 2))
    assert (found[1].type, found[1].job_id) == ("ValueError", failed.id)

    late, value = app.get_many(iter([waiting, one]), 0, return_exceptions=True)
    assert (type(late), value) == (JobTimeout, *days(1))
    with pytest.raises(JobTimeout, match=waiting.id):
        app.get_many([one, waiting], 0.01)
    with pytest.raises(JobFailed):
        await app.aget_many([waiting, failed])


async def test_it_waits_for_more_jobs_than_it_watches(app, day, start_worker, monkeypatch):
    monkeypatch.setattr(results, "MOST_WATCHED", 3)
    jobs = await day.adelay_many((number,) for number in range(1, 21))
    getting = asyncio.gather(app.aget_many(jobs, 60), asyncio.to_thread(app.get_many, jobs[::-1], 60))
    await start_worker(app, concurrency=2)
    assert await getting == [days(*range(1, 21)), days(*range(20, 0, -1))]


async def test_jobs_that_succeeded_or_are_unfinished_are_not_read_whole(app, day, start_worker, monkeypatch):
    await start_worker(app)
    jobs = [await day.adelay(1), await day.using(countdown=600).adelay(1)]
    await jobs[0].aget(60)
    found = await app.backend.jobs.results("default", [job.id for job in jobs] + ["gone"])
    assert {id: (each.task, each.value) for id, each in found.items()} == {
        jobs[0].id: ("day", b'"0001-01-01"'),
        jobs[1].id: ("day", None),
    }


@only("sqlite", "redis")
async def test_many_and_large_values_come_in_slices(app, day, start_worker):
    @app.task(name="text")
    async def text(length: int) -> str:
        return "x" * length

    await start_worker(app, concurrency=200)
    lengths = [MAX_BATCH_BYTES // 2] * 3 + list(range(MAX_BATCH))
    jobs = await text.adelay_many(zip(lengths))
    assert list(map(len, await app.aget_many(jobs, 60))) == list(map(len, await app.aget_many(jobs))) == lengths


@only("memory")
async def test_a_job_that_fails_during_the_wait_ends_it(app, day, start_worker):
    jobs = [await day.using(countdown=600).adelay(1), await day.adelay(0)]
    getting = asyncio.create_task(app.aget_many(jobs))
    await auntil(lambda: len(app.backend.jobs._watchers.get()._watched) == 2)
    await start_worker(app)
    with pytest.raises(JobFailed):
        await getting
    assert not app.backend.jobs._watchers.get()._watched


@only("memory")
@pytest.mark.parametrize("stalled", ["results", "queues", "placeholder"])
async def test_a_store_that_stalls_costs_no_more_than_the_timeout(app, day, monkeypatch, stalled):
    async def stall(*_, **__):
        await asyncio.Event().wait()

    owner = {"results": app.backend.jobs, "queues": app.backend.broker, "placeholder": app.job_owner}[stalled]
    monkeypatch.setattr(owner, stalled, stall)
    monkeypatch.setattr(results, "READ_ALLOWANCE", 0.05)
    jobs = [app.job("gone", None if stalled == "queues" else "default")]
    [error] = await asyncio.wait_for(app.aget_many(jobs, 0, return_exceptions=True), 60)
    assert (type(error), str(error)) == (JobTimeout, "Job 'gone' was still unread after 0 s.")
    with pytest.raises(JobTimeout, match="unread"):
        await app.aget_many(jobs, 0)


@only("memory")
async def test_a_workflows_step_is_waited_for_before_it_is_a_job(app, day, start_worker):
    workflow = await chain(day.si(1), day.si(2)).adelay()
    steps = [app.job(step.id) for step in await workflow.asteps()]
    getting = asyncio.create_task(app.aget_many(steps, 60))
    await asyncio.sleep(0.01)
    await start_worker(app)
    assert await getting == days(1, 2)


@only("redis")
async def test_jobs_that_bull_deletes_as_they_finish(app, day, start_worker):
    jobs = await day.using(bull={"removeOnComplete": True}).adelay_many([(1,), (2,)])
    getting = asyncio.create_task(app.aget_many(jobs, 60))
    await start_worker(app)
    assert await getting == await app.aget_many(jobs, 60) == days(1, 2)


@only("memory")
async def test_mistakes(app, day, make_app, start_worker):
    assert app.get_many([]) == []
    with pytest.raises(InvalidOption, match=r"jobs\[0\] is a str.*app.job"):
        app.get_many(["abc"])
    with pytest.raises(InvalidOption, match="not a Job"):
        app.get_many(day.delay(1))
    with pytest.raises(InvalidOption, match="belongs to"):
        app.get_many([make_app(url="memory://other").send("day")])
    with pytest.raises(Unsupported):
        make_app(url="memory://", results=False).get_many([])
    for queue in "ab":
        day.using(id="twice", queue=queue).delay(1)
    with pytest.raises(AmbiguousJob):
        await app.aget_many([app.job("twice")])
    silent = app.task(name="silent", store_result=False)(lambda: 1)
    await start_worker(app)
    with pytest.raises(Unsupported, match="store_result"):
        await app.aget_many([await silent.adelay()], 60)
