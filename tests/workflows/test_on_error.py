"""An `on_error` handler is enqueued once, however its job or part ends."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from bullwork import (
    Backoff,
    Failure,
    InvalidArguments,
    InvalidOption,
    JobFailed,
    Reason,
    State,
    Unsupported,
    chain,
    group,
)
from bullwork.brokers.contracts import Subscriber
from bullwork.workflow import ending, on_error, service
from tests.support.waiting import auntil

in_memory = pytest.mark.parametrize("setup", ["memory"], indirect=True)


@pytest.fixture
def seen():
    return []


@pytest.fixture
def cleanup(app, seen):
    @app.task(name="cleanup")
    async def cleanup(failure: Failure, label: str = "") -> None:
        seen.append((label, failure))

    return cleanup


@pytest.fixture
def stranger(app, make_app, setup):
    """An app on the same storage, without the tasks."""
    stranger = make_app(**setup)
    if setup["url"] == "memory://":
        stranger.backend = app.backend
    return stranger


async def settle(app, seen, count, **options):
    """Runs workers until there are that many calls, and once more to show that there are no others."""

    async def has_all():
        await app.worker(burst=True, **options).run()
        return len(seen) >= count

    await auntil(has_all)
    await app.worker(burst=True, **options).run()
    assert len(seen) == count


async def test_every_ending_but_success_reaches_the_handler(app, stranger, t, cleanup, seen):
    @app.task(name="work", on_error=cleanup)
    async def work(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @app.task(name="gone", on_error=cleanup)
    def gone() -> None: ...

    await work.adelay(0)
    waiting = await work.using(countdown=600).adelay(1)
    assert await stranger.job(waiting.id).arevoke()
    expected = {
        waiting: Reason.REVOKED,
        await work.using(queue="other").adelay(2): Reason.PURGED,
        await work.using(time_limit=0.01).adelay(600): Reason.ERROR,
        await work.using(expires=datetime(2000, 1, 1, tzinfo=UTC)).adelay(3): Reason.EXPIRED,
        await gone.adelay(): Reason.UNKNOWN_TASK,
        await t.refuse.s().on_error(cleanup).adelay(): Reason.REJECTED,
        # From a sender that does not know of the option.
        await stranger.asend("work", {"seconds": "soon"}): Reason.INVALID_DATA,
        (late := await stranger.asend("work", {"seconds": 4}, countdown=600)): Reason.REVOKED,
    }
    assert await stranger.queue("other").apurge() == 1
    assert await app.job(late.id).arevoke()
    del app.tasks["gone"]
    await settle(app, seen, len(expected), max_requeues=0)

    failures = {failure.job_id: failure for _, failure in seen}
    assert {id: each.reason for id, each in failures.items()} == {job.id: why for job, why in expected.items()}
    first = failures[waiting.id]
    assert (first.task, first.data, first.state, first.error.type) == ("work", {"seconds": 1}, "revoked", "JobRevoked")
    assert first.state is State.REVOKED
    assert waiting.info().follow_up is None


@in_memory
async def test_a_job_that_kept_killing_its_worker_reaches_the_handler(app, t, cleanup, seen):
    await t.echo.s(1).on_error(cleanup).adelay()
    consumer = app.backend.broker.consumer(Subscriber(("default",), "dead", 60))
    await consumer.open()
    assert (await consumer.exchange([], 1)).deliveries
    await app.backend.broker.reset_leases(["default"], "dead", 0)
    await consumer.close()
    await settle(app, seen, 1, max_redeliveries=0)
    assert seen[0][1].reason is Reason.TOO_MANY_REDELIVERIES


async def test_a_replay_that_fails_again_is_another_ending_but_a_repeated_follow_up_is_not(app, t, cleanup, seen):
    job = await t.flaky.using(retries=1, backoff=Backoff.none()).s(1).on_error(cleanup.s("job")).adelay()
    await (t.echo.s(1) | t.flaky.s()).on_error(cleanup.s("chain")).adelay()
    await settle(app, seen, 2)
    [record] = await app.backend.jobs.get("default", [job.id])
    await on_error.enqueue(app, [(record, record.message.options.on_error)])
    assert await app.areplay_dead_letters() == 2
    await settle(app, seen, 4)
    t.broken["is"] = False
    assert await app.areplay_dead_letters() == 2
    await settle(app, seen, 4)
    assert sorted(label for label, _ in seen) == ["chain", "chain", "job", "job"]


@pytest.mark.parametrize("setup", ["sqlite", "split"], indirect=True)
async def test_another_worker_enqueues_what_a_dead_one_owed(app, stranger, t, cleanup, seen, monkeypatch):
    @app.task(name="work", on_error=cleanup)
    def work() -> None:
        raise ValueError("out of order")

    async def die(*_):
        raise ConnectionError

    await work.adelay()
    await stranger.asend("work")
    await group(t.flaky.s(1), t.flaky.s(2)).on_error(cleanup.s("group")).adelay()
    with monkeypatch.context() as patch:
        patch.setattr(on_error, "enqueue", die)
        patch.setattr(service.FollowUps, "is_busy", lambda self: False)
        await app.worker(burst=True).run()
    stranger.task(cleanup.function, name="cleanup")
    await settle(stranger, seen, 3)


@in_memory
async def test_deleting_a_dead_letter_does_not_lose_the_handler_that_it_is_owed(app, t, cleanup, seen, monkeypatch):
    await (t.flaky.s(1).on_error(cleanup) | t.echo.s()).adelay()
    with monkeypatch.context() as patch:
        patch.setattr(service, "follow_up", lambda *_: asyncio.sleep(0))
        await app.worker(burst=True).run()
    assert await app.adelete_dead_letters() == 1
    await settle(app, seen, 1)


@in_memory
async def test_a_failing_handler_has_its_own_but_never_in_a_circle(make_app, setup):
    app, calls = make_app(**setup, task_defaults={"on_error": "alert"}), []

    def declare(name, **options):
        def handler(failure=None):
            calls.append((name, failure and failure.task))
            raise ValueError(name)

        return app.task(handler, name=name, **options)

    first = declare("first", on_error="second")
    declare("second")
    declare("alert", on_error="first")
    await first.adelay()
    await settle(app, calls, 3)
    assert calls == [("first", None), ("second", "first"), ("alert", "second")]


async def test_a_parts_handler_runs_once_and_only_for_its_own_steps(app, t, cleanup, seen):
    members = group([t.flaky.s(), t.flaky.s(), t.echo.s().on_error(cleanup.s("succeeded"))])
    flow = chain(
        (t.echo.s(1) | t.echo.s()).on_error(cleanup.s("before")),
        members.on_error(cleanup.s("group")),
        t.echo.s().on_error(cleanup.s("skipped")),
    )
    workflow = await flow.on_error(cleanup.s("whole")).on_error(cleanup.s("whole too")).adelay()
    await settle(app, seen, 3, concurrency=3)
    assert sorted(label for label, _ in seen) == ["group", "whole", "whole too"]
    assert {(each.task, each.data["value"], each.error.message) for _, each in seen} == {("flaky", 1, "out of order")}
    with pytest.raises(JobFailed):
        await workflow.aget(30)


async def test_revoking_a_workflow_or_a_step_that_waits_reaches_the_handlers(app, stranger, t, cleanup, seen):
    later = t.echo.using(countdown=600)
    flow = later.s(1).on_error(cleanup.s("first")) | t.echo.s().on_error(cleanup.s("second"))
    whole, step = await flow.on_error(cleanup.s("whole")).adelay(), await flow.on_error(cleanup.s("step")).adelay()
    assert await stranger.workflow(whole.id).arevoke()
    assert await stranger.job(f"{step.id}.1").arevoke()
    await settle(app, seen, 4)
    assert sorted((label, failure.job_id) for label, failure in seen) == [
        ("first", f"{whole.id}.0"),
        ("second", f"{step.id}.1"),
        ("step", f"{step.id}.1"),
        ("whole", f"{whole.id}.0"),
    ]


@in_memory
async def test_a_revoke_between_two_steps_reaches_the_parts_under_way(app, t, cleanup, seen, monkeypatch):
    async def too_late(stored):
        return 0

    inner = (t.echo.s(1) | t.echo.s()).on_error(cleanup.s("begun"))
    workflow = await (inner | (t.echo.s() | t.echo.s()).on_error(cleanup.s("not begun"))).adelay()
    with monkeypatch.context() as patch:
        patch.setattr(ending, "revoke_all_jobs", too_late)
        await workflow.arevoke()
    monkeypatch.setattr(service.timers, "fire", lambda *_: asyncio.sleep(0, 1))
    await settle(app, seen, 1)
    assert (seen[0][0], seen[0][1].job_id, seen[0][1].state) == ("begun", f"{workflow.id}.1", "revoked")


@in_memory
async def test_a_scheduled_call_has_its_handlers(app, t, cleanup, seen, start_worker):
    app.schedule("job", t.flaky.s(1).on_error(cleanup.s("job")), every=1)
    app.schedule("chain", (t.flaky.s(1) | t.echo.s()).on_error(cleanup.s("chain")), every=1)
    await start_worker(app)
    await auntil(lambda: {label for label, _ in seen} == {"job", "chain"})


@in_memory
def test_a_handler_that_could_not_run_is_refused_at_once(app, make_app, t, cleanup):
    @dataclass
    class Anything:
        job_id: str = ""

    @app.task
    def mistyped(failure: Anything) -> None: ...

    with pytest.raises(InvalidArguments, match="`failure: Failure`"):
        app.task(lambda: None, on_error=mistyped)
    with pytest.raises(InvalidArguments, match="no positional parameter"):
        t.echo.s(1).on_error(t.refuse)
    with pytest.raises(InvalidOption, match="start it from that task"):
        t.echo.s(1).on_error(cleanup.s() | t.echo.s())
    with pytest.raises(InvalidOption, match="takes a task"):
        app.task(on_error=print)
    with pytest.raises(InvalidOption, match="same App"):
        make_app("memory://").task(lambda: None, on_error=cleanup)
    with pytest.raises(InvalidOption, match="handler cannot use id="):
        t.echo.s(1).on_error(cleanup.using(id="one"))
    app.task(lambda: None, name="misspelt", on_error="claenup")
    with pytest.raises(InvalidOption, match="Did you mean 'cleanup'"):
        app.tasks["misspelt"].delay()


def test_it_needs_a_store(make_app):
    app = make_app("amqp://127.0.0.1:1")
    cleanup = app.task(lambda failure: None, name="cleanup")
    with pytest.raises(Unsupported, match=r"on_error of work.*results="):
        app.task(lambda: None, name="work", on_error=cleanup).delay()
