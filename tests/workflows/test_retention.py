"""What a workflow stores lasts as long as it is needed, and no longer."""

import contextlib

import pytest
import redis

from bullwork import JobFailed, JobNotFound, JobRevoked, chain, chord, group
from bullwork.model.message import Message, Options, Record, State
from bullwork.workflow import ending, timers
from bullwork.workflow.progress import follow_up
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app, setup):
    return make_app(**setup, result_ttl=0.3)


async def stored_job(app, id):
    return (await app.backend.jobs.get("default", [id]))[0]


async def test_results_outlive_their_jobs_and_a_late_release_runs_nothing_again(app, t, start_worker):
    await start_worker(app, concurrency=2)
    # The running worker keeps its short time for jobs; the workflow's own result stays to be read.
    app.result_ttl = 3600
    workflow = await chord([t.add.s(1, 1) | t.add.s(1), t.flaky.s(10)], t.total.s()).adelay()
    first = Record(
        Message(f"{workflow.id}.0", "add", "default", b"{}", 0, Options(follow_up=workflow.id)), State.SUCCESS, b"2"
    )

    async def have_expired():
        return workflow.info().done == 2 and not await stored_job(app, f"{workflow.id}.1")

    await auntil(have_expired)
    await follow_up(app, [first])
    assert await stored_job(app, f"{workflow.id}.1") is None

    t.broken["is"] = False
    await app.areplay_dead_letters()
    assert await workflow.aget(30) == 13
    await follow_up(app, [first])
    assert t.runs == {"add": 2, "flaky": 2, "total": 1}


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
async def test_nothing_is_left_however_a_workflow_ends(app, t, setup, start_worker, monkeypatch):
    monkeypatch.setattr(ending, "_LARGE", 10)
    await start_worker(app, concurrency=4)
    await start_worker(app, queues=["no-dead-letters"], dead_letter_queue=None)
    failed = await chord([t.flaky.s(1), t.add.s(1, 1)], t.total.s()).adelay()
    revoked = await chord([t.held.s(1), t.add.s(1, 1)], t.total.s()).adelay()
    await revoked.arevoke()
    for flow in (
        chord([group(t.add.s(1, 1)), t.add.s(1, 1)], t.echo.s()),
        chord([t.add.s(1, 1)] * 20, t.total.s()),
        chord([t.refuse.s(), t.add.s(1, 1)], t.total.s()),
        chain(t.flaky.using(queue="no-dead-letters").s(1), t.echo.s()),
    ):
        with contextlib.suppress(JobFailed, JobRevoked, JobNotFound):
            await (await flow.adelay()).aget(30)

    with redis.Redis.from_url(setup["url"], decode_responses=True) as client:

        def left():
            return client.keys(f"*{app.namespace}*wf1-*") + client.keys(f"*{app.namespace}*wf1:*")

        await auntil(lambda: not [key for key in left() if "wf1-" in key and failed.id not in key], message=left)
        with pytest.raises(JobFailed):
            await failed.aget(0)
        # As Bull's own tools would, without a word to the workflow.
        assert await app.backend.broker.delete("default", [f"{failed.id}.0"]) == 1
        await auntil(lambda: not left(), message=left)
    with pytest.raises(JobNotFound):
        await failed.aget(0)


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_recovery_looks_at_no_queue_and_no_workflow_that_is_not_due(
    make_app, setup, define, start_worker, monkeypatch
):
    app = make_app(**setup)
    t, ledger, calls = define(app), app.backend.ledger, []
    await start_worker(app, queues=["default", *(f"q{n}" for n in range(100))])
    failed = [await chain(t.flaky.using(queue=f"q{n}").s(1), t.echo.s()).adelay() for n in range(20)]
    await auntil(lambda: all(each.info().failed for each in failed))

    async def only_their_review_is_set():
        return len([at for at in await ledger.items(timers.TIMES) if await ledger.size(f"{timers.TIMES}:{at}")]) == 1

    await auntil(only_their_review_is_set)
    follow_ups, scan = app.backend.jobs.follow_ups, ledger.scan
    monkeypatch.setattr(app.backend.jobs, "follow_ups", lambda *args: calls.append(args[0]) or follow_ups(*args))
    monkeypatch.setattr(ledger, "scan", lambda *args: calls.append(args[0]) or scan(*args))
    await auntil(lambda: calls.count(timers.TIMES) > 5)
    # The calls before the first look at the timers belong to a round of recovery that had already begun.
    # The worker's scheduler also scans the ledger, once a second.
    expected = (timers.TIMES, "saved-schedules1:")
    assert [call for call in calls[calls.index(timers.TIMES) :] if not call.startswith(expected)] == []
