"""Jobs and workflows that a durable job calls."""

from collections import Counter
from datetime import date
from types import SimpleNamespace

import pytest

from bullwork import Backoff, Failure, InvalidOption, JobFailed, JobNotFound, JobRevoked, chord, current, group
from tests.support.jobs import reaches
from tests.support.waiting import auntil


def define(app):
    runs, broken = Counter(), set()

    @app.task(name="day")
    async def day(n: int) -> date:
        runs[n] += 1
        if n in broken:
            raise ValueError(f"no day {n}")
        return date(2030, 1, n)

    @app.task(name="latest")
    async def latest(days: list[date]) -> date:
        return max(days)

    return SimpleNamespace(runs=runs, broken=broken, day=day, latest=latest)


def days(*numbers):
    return [date(2030, 1, n) for n in numbers]


async def test_a_child_is_a_job_a_chain_a_group_or_a_chord(stored_app, start_worker):
    t = define(app := stored_app)
    t.broken.add(9)

    @app.task(durable=True)
    def parent() -> None:
        call = current().call
        assert call(t.day.si(1)) == date(2030, 1, 1)
        assert call(t.day.si(2) | group(t.day.si(3), t.day.si(4))) == days(3, 4)
        assert call(chord([t.day.si(5), t.day.si(6)], t.latest.s())) == date(2030, 1, 6)
        assert call(group([])) == []
        good, bad = call(group(t.day.si(7), t.day.si(9), allow_failures=True))
        assert (good, type(bad), bad.error.message) == (date(2030, 1, 7), Failure, "no day 9")

    await start_worker(app, concurrency=1)
    job = await parent.adelay()
    await job.aget(60)
    assert set(t.runs.values()) == {1}
    first, second, *_ = await job.ahistory()
    assert (first.name, first.value, second.value) == ("day", date(2030, 1, 1), days(3, 4))
    assert await app.job(first.child_id).aget(0) == first.value


@pytest.mark.parametrize("replayed", ["parent", "child", "both"])
@pytest.mark.parametrize("is_group", [True, False])
async def test_when_the_second_of_three_children_is_replayed_only_it_runs_again(app, start_worker, is_group, replayed):
    t = define(app)
    t.broken.add(2)

    @app.task(name="parent", durable=True)
    async def parent() -> list[date]:
        calls = [t.day.si(n) for n in (1, 2, 3)]
        return await current().acall(group(calls)) if is_group else [await current().acall(each) for each in calls]

    await start_worker(app)
    with pytest.raises(JobFailed, match="JobFailed: ValueError: no day 2"):
        await (job := await parent.adelay()).aget(30)
    t.broken.clear()
    await app.areplay_dead_letters(task={"parent": "parent", "child": "day", "both": None}[replayed])
    assert ((await reaches(job, "success")).value, t.runs) == (days(1, 2, 3), {1: 1, 2: 2, 3: 1})


@pytest.mark.parametrize("dead_letter_queue", ["dead_letter", None])
async def test_a_parents_retry_tries_the_child_afresh_unless_it_caught_the_failure(
    app, start_worker, dead_letter_queue
):
    t = define(app)
    t.broken.update({1, 2})

    @app.task(durable=True, retries=2, backoff=Backoff.none())
    async def parent() -> date:
        with pytest.raises(JobFailed, match="no day 1"):
            await current().acall(t.day.si(1))
        if current().retries == 2:
            t.broken.clear()
        return await current().acall(t.day.si(2))

    await start_worker(app, dead_letter_queue=dead_letter_queue)
    assert (await (await parent.adelay()).aget(30), t.runs) == (date(2030, 1, 2), {1: 1, 2: 3})


async def test_the_parent_has_a_result_that_has_expired(make_app, start_worker, waits):
    t = define(app := make_app("memory://", result_ttl=0.01))
    got = []

    @app.task(durable=True, queue="parents")
    async def parent() -> None:
        got.append(await current().acall(t.day.si(1)))

    async def has_expired():
        await app.backend.jobs.sweep("default", 0.01)
        return await app.backend.jobs.get("default", [child]) == [None]

    await start_worker(app, queues=["parents"])
    child = (await waits(await parent.adelay(), "child")).name
    await app.queue("parents").apause()
    await start_worker(app, queues=["default"])
    await auntil(has_expired)
    await app.queue("parents").aresume()
    assert (await auntil(lambda: got), t.runs) == (days(1), {1: 1})


async def test_revoking_a_parent_revokes_its_children_and_theirs(stored_app, start_worker, waits):
    t = define(app := stored_app)
    unserved = t.day.using(queue="unserved")

    @app.task(durable=True)
    async def middle() -> date:
        return await current().acall(unserved.si(1))

    @app.task(durable=True)
    async def top() -> None:
        await current().acall(group(middle.si(), unserved.si(2)))

    await start_worker(app, queues=["default"])
    flow = (await waits(job := await top.adelay(), "child")).name

    async def unfinished():
        counts = await app.queue("unserved").acounts()
        return counts["pending"]

    await auntil(lambda: _is(unfinished(), 2))
    await waits(app.job(f"{flow}.0"), "child")
    assert await job.arevoke()
    assert (await unfinished(), (await app.workflow(flow).ainfo()).state) == (0, "revoked")


async def _is(awaitable, value):
    return await awaitable == value


@pytest.mark.parametrize("how", ["job", "workflow", "purge"])
async def test_a_child_that_is_revoked_raises_in_the_parent(app, start_worker, waits, how):
    call = define(app).day.using(queue="unserved").si(1)

    @app.task(durable=True)
    async def parent() -> None:
        with pytest.raises(JobRevoked):
            await current().acall(call | call if how == "workflow" else call)

    await start_worker(app, queues=["default"])
    child = (await waits(job := await parent.adelay(), "child")).name
    await (app.queue("unserved").apurge() if how == "purge" else getattr(app, how)(child).arevoke())
    await job.aget(30)


async def test_what_cannot_be_a_child_is_named(app, start_worker):
    t = define(app)

    @app.task(durable=True)
    async def parent() -> None:
        for child, text in [(t.day, r"task\.si"), (t.day.using(id="mine").si(1), "cannot use id=")]:
            with pytest.raises(InvalidOption, match=text):
                await current().acall(child)

    await start_worker(app)
    await (await parent.adelay()).aget(30)
    with pytest.raises(JobNotFound):
        await app.job("mine").ahistory()


async def test_purging_a_parent_revokes_its_child(stored_app, start_worker, waits):
    call = define(app := stored_app).day.using(queue="unserved").si(1)

    @app.task(name="parent", durable=True)
    async def parent() -> None:
        await current().acall(call)

    await start_worker(app, queues=["default"])
    child = (await waits(job := await app.asend("parent"), "child")).name
    assert await app.queue().apurge() == 1
    await reaches(app.job(child), "revoked")
    assert (await job.ainfo()).reason == "purged"

    async def owes_nothing():
        return not await app.backend.jobs.follow_ups("default", 0, 10)

    await auntil(owes_nothing)


@pytest.mark.parametrize("between", ["nothing", "a job", "a workflow"])
async def test_a_child_cannot_have_the_order_key_of_a_job_that_waits_for_it(app, start_worker, between):
    t = define(app)
    alike = t.day.using(order_key="account").si(2)

    @app.task(durable=True)
    async def middle() -> date:
        return await current().acall(alike | t.day.si(3))

    @app.task(name="top", durable=True)
    async def top() -> None:
        await current().acall(t.day.using(order_key="other").si(1))
        await current().acall({"nothing": alike, "a job": middle.si(), "a workflow": group(middle.si())}[between])

    await start_worker(app)
    with pytest.raises(JobFailed, match="DurableError: The child day has the order key 'account' of top"):
        await (await top.using(order_key="account").adelay()).aget(30)
    assert t.runs == {1: 1}
