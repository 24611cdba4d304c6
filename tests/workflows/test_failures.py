"""Every way a step can end reaches what waits for it."""

import asyncio
from datetime import UTC, datetime

import pytest

from bullwork import JobFailed, JobNotFound, JobRevoked, Reason, State, chain, chord, group
from tests.support.waiting import auntil

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


async def test_a_failure_is_prompt_and_a_replay_resumes_from_it(app, t, start_worker):
    worker = await start_worker(app, concurrency=4)
    workflow = await chord([t.flaky.s(1) | t.add.s(1), t.add.s(5, 5), t.held.s(100)], t.total.s()).adelay()
    with pytest.raises(JobFailed, match="ValueError: out of order") as raised:
        await workflow.aget(30)

    steps = await workflow.asteps()
    assert raised.value.job_id == steps[0].id
    for skipped in (steps[1], steps[4], app.job(steps[4].id).info()):
        assert (skipped.state, skipped.reason) == (State.REVOKED, Reason.SKIPPED)
        assert f"flaky (job {steps[0].id}) failed with ValueError: out of order" in skipped.error.message
    with pytest.raises(JobRevoked, match="skipped"):
        await app.job(steps[4].id).aget(30)
    t.gate.set()
    await auntil(lambda: workflow.info().done == 2)
    info = await workflow.ainfo()
    assert (info.state, info.failed, info.skipped, info.failed_job) == (State.FAILURE, 1, 2, steps[0].id)

    await worker.stop()
    t.broken["is"] = False
    assert await app.areplay_dead_letters() == 1
    with pytest.raises(TimeoutError):
        await workflow.aget(0)
    assert (workflow.info().state, workflow.steps()[4].waiting) == (State.STARTED, True)
    await start_worker(app)
    assert await workflow.aget(30) == 112
    assert t.runs == {"flaky": 2, "add": 2, "held": 1, "total": 1}


@in_memory
async def test_each_of_several_failures_must_be_replayed(app, t, start_worker):
    await start_worker(app)
    workflow = chord([t.flaky.s(1), t.flaky.s(2)], t.total.s()).delay()
    await auntil(lambda: workflow.info().failed == 2)
    assert workflow.info().skipped == 1
    app.replay_dead_letters()
    await auntil(lambda: workflow.info().failed == 2)
    t.broken["is"] = False
    app.replay_dead_letters(f"{workflow.id}.0")
    await auntil(lambda: workflow.info().done == 1)
    with pytest.raises(JobFailed) as raised:
        await workflow.aget(30)
    assert raised.value.job_id == f"{workflow.id}.1"
    app.replay_dead_letters()
    assert await workflow.aget(30) == 3


async def test_rejection_expiry_bad_data_and_an_unknown_task(app, t, start_worker):
    @app.task(name="gone")
    def gone() -> None: ...

    ends = [
        (t.refuse.si(), JobRevoked, Reason.REJECTED),
        (t.add.using(expires=datetime(2000, 1, 1, tzinfo=UTC)).si(1, 1), JobRevoked, Reason.EXPIRED),
        (t.add.s(1), JobFailed, Reason.INVALID_DATA),
        (gone.si(), JobFailed, Reason.UNKNOWN_TASK),
    ]
    started = [await chain(t.echo.s("text"), step, t.total.si([])).adelay() for step, _, _ in ends]
    del app.tasks["gone"]
    await start_worker(app, max_requeues=0)
    for workflow, (_, error, reason) in zip(started, ends, strict=True):
        with pytest.raises(error):
            await workflow.aget(30)
        assert [step.reason for step in await workflow.asteps()] == [None, reason, Reason.SKIPPED]
    assert not t.runs["total"]


async def test_a_revoked_step_ends_the_workflow_with_no_worker_up(app, t):
    workflow = await chain(t.add.s(1, 1), t.add.s(1)).adelay()
    assert await app.job(f"{workflow.id}.0").arevoke()
    with pytest.raises(JobRevoked, match=r"add \(job .*revoked"):
        await workflow.aget(0)
    assert workflow.steps()[1].reason is Reason.SKIPPED


async def test_a_step_can_be_revoked_before_its_turn(app, t, start_worker):
    workflow = await chain(t.add.s(1, 1), t.echo.s(), t.echo.s()).adelay()
    assert await app.job(f"{workflow.id}.1").arevoke()
    await start_worker(app)
    await auntil(lambda: workflow.info().done == 1 and not app.workflows())
    assert [step.reason for step in workflow.steps()] == [None, Reason.REVOKED, Reason.SKIPPED]
    assert t.runs == {"add": 1}


async def test_a_purge_reaches_the_workflow_from_a_queue_that_has_no_worker(app, t, start_worker):
    await start_worker(app)
    workflow = await chain(t.add.using(queue="unserved").s(1, 1), t.add.s(1)).adelay()
    assert await app.queue("unserved").apurge() == 1
    with pytest.raises(JobRevoked, match="purged"):
        await workflow.aget(30)


async def test_revoke_covers_running_waiting_and_future_steps(app, t, start_worker):
    await start_worker(app)
    workflow = await chord([t.held.s(1), t.echo.using(queue="unserved").s(2)], t.total.s()).adelay()
    waiter = asyncio.create_task(workflow.aget(30))
    await auntil(lambda: t.runs["held"])
    assert (await workflow.arevoke(), await workflow.arevoke()) == (True, False)
    with pytest.raises(JobRevoked):
        await waiter
    await auntil(lambda: not app.workflows())
    assert [step.reason for step in workflow.steps()] == [Reason.REVOKED, Reason.REVOKED, Reason.SKIPPED]
    assert (workflow.info().state, t.runs) == (State.REVOKED, {"held": 1})


async def test_a_large_group_is_revoked_in_batches(app, t, monkeypatch):
    workflow = await group(t.echo.using(queue="ab"[n % 2]).s(n) for n in range(120)).adelay()
    jobs, batches = app.backend.jobs, []
    revoke_many = jobs.revoke_many
    monkeypatch.setattr(jobs, "revoke_many", lambda queue, ids: batches.append(ids) or revoke_many(queue, ids))
    assert await workflow.arevoke()
    assert {step.reason for step in workflow.steps(limit=120)} == {Reason.REVOKED}
    assert 0 < len(batches) < 12


@in_memory
async def test_results_too_large_for_a_callback_fail_it_but_can_be_read(app, t, start_worker):
    @app.task
    def large() -> str:
        return "x" * 9_000_000

    @app.task
    def length(items: list[str]) -> int:
        return len(items)

    await start_worker(app, concurrency=2)
    both = group(large.s(), large.s())
    with pytest.raises(JobFailed, match=r"echo cannot be given.*16 MiB"):
        await chord(both, t.echo.s()).delay().aget(30)
    one = group(large.s()) | length.s()
    assert await group(group([]) | length.s(), one, one).delay().aget(30) == [0, 1, 1]
    assert await chord(both, t.echo.si(1)).delay().aget(30) == 1
    assert list(map(len, await both.delay().aget(30))) == [9_000_000] * 2


async def test_deleting_its_dead_letter_deletes_a_workflow(app, t, start_worker):
    await start_worker(app)
    workflow = await chain(t.add.s(1, 1), t.flaky.s(), t.echo.s()).adelay()
    with pytest.raises(JobFailed):
        await workflow.aget(30)
    assert await app.adelete_dead_letters() == 1
    with pytest.raises(JobNotFound):
        await workflow.ainfo()
    assert await app.aworkflows() == []


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_follow_ups_are_caught_up_when_large_jobs_make_their_pages_short(app, t, monkeypatch):
    follow_ups = app.backend.jobs.follow_ups
    monkeypatch.setattr(app.backend.jobs, "follow_ups", lambda queue, older_than, _: follow_ups(queue, older_than, 1))
    workflows = [await chain(t.add.s(1, 1), t.add.s(1)).adelay() for _ in range(3)]
    await app.queue().apurge()
    assert [(await workflow.ainfo()).state for workflow in workflows] == ["revoked"] * 3
