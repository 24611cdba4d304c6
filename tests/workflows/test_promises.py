"""Workflows and schedules keep their times when machines differ in their clocks or in `result_ttl`."""

import time
from datetime import datetime

import pytest

from bullwork import JobNotFound, JobRevoked, chain, current
from bullwork.workflow import ending
from bullwork.workflow.store import StoredWorkflow
from tests.support.waiting import auntil

true_time = time.time
on_stores = pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)


@pytest.fixture(params=[-30, 30])
def skewed(request, monkeypatch):
    """Redis keeps the true time, while this process is shifted."""
    monkeypatch.setattr(time, "time", lambda: true_time() + request.param)


@pytest.mark.parametrize("setup", ["redis", "rabbitmq", "split"], indirect=True)
async def test_the_durations_of_steps_go_by_the_stores_clock(skewed, app, start_worker):
    @app.task
    async def note(times: list[float]) -> list[float]:
        return [*times, true_time()]

    timed = note.using(countdown=0.2, expires=20)
    workflow = await chain(timed.s([true_time()]), timed.s()).adelay()
    stale = await chain(note.s([]), note.using(countdown=0.2, expires=0.01).s()).adelay()
    await start_worker(app)
    asked, first, second = await workflow.aget(15)
    assert min(first - asked, second - first) >= 0.2
    info = await workflow.ainfo()
    assert info.finished_at.timestamp() - info.started_at.timestamp() == pytest.approx(second - asked, abs=10)
    with pytest.raises(JobRevoked, match="expired"):
        await stale.aget(15)


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
@pytest.mark.parametrize("as_workflow", [False, True])
async def test_a_schedule_goes_by_the_stores_clock(skewed, app, start_worker, as_workflow):
    lateness = []

    @app.task
    async def note() -> None:
        lateness.append(true_time() - datetime.fromisoformat(current().headers["scheduled_for"]).timestamp())

    call = note.using(countdown=0.2, expires=20).si()
    app.schedule("often", chain(call) if as_workflow else call, every=0.1)
    await start_worker(app)
    await auntil(lambda: lateness, 15)
    assert 0.2 <= lateness[0] < 20


@on_stores
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("generous", ["producer", "worker"])
async def test_a_result_lasts_for_the_longer_promise(
    make_app, setup, define, start_worker, monkeypatch, generous, large
):
    monkeypatch.setattr(ending, "_LARGE", 1 if large else 1000)
    day, brief = make_app(**setup), make_app(**setup, result_ttl=0.1)
    on_day, on_brief = define(day), define(brief)
    await start_worker(day, queues=["day"])
    await start_worker(brief, queues=["brief"])
    add = on_day.add.using(queue="brief") if generous == "producer" else on_brief.add.using(queue="day")
    kept = await chain(add.s(1, 1), add.s(1)).adelay()
    assert await kept.aget(20) == 3
    # One that ends later, with no long promise, shows when the brief time is over.
    add = on_brief.add.using(queue="brief")
    unpromised = await chain(add.s(1, 1), add.s(1)).adelay()

    async def is_gone():
        try:
            await unpromised.ainfo()
        except JobNotFound:
            return True

    await auntil(is_gone)
    assert await kept.aget(0) == 3


@on_stores
async def test_a_second_ending_does_not_shorten_the_first(make_app, setup, define):
    day, brief = make_app(**setup), make_app(**setup, result_ttl=0.5)
    add = define(brief).add
    kept, unpromised = [await chain(add.s(1, 1)).adelay() for _ in range(2)]
    views = [StoredWorkflow(day, kept.id), StoredWorkflow(brief, kept.id), StoredWorkflow(brief, unpromised.id)]
    assert all([await view.load() for view in views])
    for view in views:
        await ending.close([view])

    async def is_gone():
        return not await views[-1].load()

    await auntil(is_gone)
    assert await views[0].load()


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
async def test_bulls_repeat_goes_by_the_stores_clock(skewed, app, start_worker):
    lateness = []

    @app.task
    async def note() -> None:
        lateness.append(true_time() - int(current().id.rpartition(":")[2]) / 1000)

    await note.using(bull={"repeat": {"every": 100, "limit": 3}}).adelay()
    await start_worker(app)
    await auntil(lambda: len(lateness) == 3, 15)
    assert all(0 <= each < 20 for each in lateness)
