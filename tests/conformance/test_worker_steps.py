"""The steps that a worker takes for each job, on every set-up."""

import asyncio
import itertools
import time
from datetime import UTC, datetime, timedelta

import pytest

from bullwork import Backoff, JobFailed, JobRevoked, Reason, Reject, Retry, current
from bullwork.model.message import Message
from tests.support.jobs import events_until, reaches
from tests.support.waiting import auntil


async def test_a_job_is_received_started_and_recorded_in_that_order(app, start_worker):
    @app.task
    async def add(x: int, y: int) -> int:
        assert (await app.job(current().id).ainfo()).state == "started"
        return x + y

    async with app.events() as stream:
        worker = await start_worker(app, id="w1")
        job = await add.adelay(2, 3)
        assert await job.aget(30) == 5
        await worker.stop()
        seen = await events_until(stream, "worker_offline")
    types = ["worker_online", "task_received", "task_started", "task_succeeded", "worker_offline"]
    assert [(event.type, event.worker) for event in seen] == [(type, "w1") for type in types]
    assert {(event.id, event.task, event.queue) for event in seen[1:4]} == {(job.id, add.name, "default")}


async def test_an_unknown_task_comes_back_with_a_growing_delay_then_is_dead_lettered(app, start_worker):
    @app.task(name="emails.send")
    def send(): ...

    async with app.events() as stream:
        await start_worker(app, max_requeues=3, unknown_task_backoff=0.05)
        job = await app.asend("emails.sned")
        seen = await events_until(stream, "task_failed")
    assert [event.data["delay"] for event in seen if event.type == "task_scheduled"] == [0.05, 0.1, 0.2]
    with pytest.raises(JobFailed, match=r"UnknownTask.*Did you mean 'emails\.send'"):
        await job.aget(30)
    [dead] = await app.adead_letters()
    assert (dead.id, dead.reason, dead.queue, dead.dead_letter_queue) == (
        job.id, Reason.UNKNOWN_TASK, "default", "dead_letter",
    )  # fmt: skip


async def test_a_job_waits_for_the_deploy_that_knows_its_task(app, start_worker):
    old = await start_worker(app, unknown_task_backoff=0.1)
    job = await app.asend("new", {"x": 2})

    async def offered():
        return (await job.ainfo()).requeues

    await auntil(offered)
    await old.stop()
    app.task(name="renamed", aliases=["new"])(lambda x: x * 2)
    await start_worker(app)
    assert await job.aget(30) == 4


async def abandon(bench, queue="default"):
    """Claims the next job and dies with it."""
    taker = await bench.taker(queue, lease=0.05)
    await taker.take_over()
    await taker.consumer.close()


@pytest.mark.parametrize(("deaths", "state"), [(1, "success"), (2, "failure")])
async def test_too_many_redeliveries_dead_letter_a_job_unrun(app, bench, start_worker, deaths, state):
    runs = []
    job = await app.task(name="t")(lambda: runs.append(current().redeliveries)).adelay()
    for _ in range(deaths):
        await abandon(bench)
    failures = []
    app.on_worker(lambda worker: worker.on_failure(lambda message, result: failures.append(message)))
    worker = await start_worker(app, max_redeliveries=1, visibility_timeout=1)
    info = await reaches(job, state)
    await worker.stop()
    assert failures == []
    assert (info.redeliveries, info.retries) == (deaths, 0)
    assert (runs, info.reason) == (([1], None) if deaths == 1 else ([], Reason.TOO_MANY_REDELIVERIES))


async def test_a_revoke_holds_with_no_worker_up(app, start_worker):
    runs = []
    task = app.task(name="t")(lambda n: runs.append(n))
    revoked, kept = await task.adelay(1), await task.adelay(2)
    assert await revoked.arevoke()
    assert (await revoked.ainfo()).state == "revoked"
    await start_worker(app)
    await kept.aget(30)
    with pytest.raises(JobRevoked):
        await revoked.aget(30)
    assert (runs, await kept.arevoke(), await app.adead_letters()) == ([2], False, [])


async def test_a_revoke_stored_while_its_worker_was_dead_stops_the_redelivery(app, bench, start_worker):
    runs = []
    job = await app.task(name="t")(lambda: runs.append(1)).adelay()
    await abandon(bench)
    await job.arevoke()
    await start_worker(app, visibility_timeout=1)
    await reaches(job, "revoked")
    assert runs == []


async def test_a_revoke_cancels_a_coroutine_and_tells_a_thread(app, start_worker):
    began, noticed = [], []

    @app.task(retries=3)
    async def coroutine():
        began.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            noticed.append("cancelled")

    @app.task
    def thread():
        began.append(1)
        while not current().revoked:
            time.sleep(0.005)
        noticed.append("told")

    await start_worker(app, concurrency=2, visibility_timeout=600)
    jobs = [await coroutine.adelay(), await thread.adelay()]
    await auntil(lambda: len(began) == 2)
    for job in jobs:
        assert await job.arevoke()
        with pytest.raises(JobRevoked):
            await job.aget(30)
    assert (noticed, began) == (["cancelled", "told"], [1, 1])


async def test_an_expired_job_is_revoked_unrun(app, start_worker):
    task = app.task(name="t")(lambda: "ran")
    late = await task.using(expires=datetime.now(UTC) - timedelta(seconds=1)).adelay()
    outwaited = await task.using(countdown=0.1, expires=0.05).adelay()
    in_time = await task.using(expires=timedelta(hours=1)).adelay()
    await start_worker(app)
    assert await in_time.aget(30) == "ran"
    for job in (late, outwaited):
        with pytest.raises(JobRevoked, match="expired"):
            await job.aget(30)


async def test_retries_wait_for_their_backoff_and_keep_each_traceback(app, start_worker):
    times = []

    @app.task(retries=2, backoff=Backoff.exponential(0.1, jitter=False))
    async def flaky() -> int:
        times.append(time.time())
        if current().retries < 2:
            raise KeyError(f"attempt {current().retries}")
        return current().retries

    await start_worker(app, id="w1")
    job = await flaky.adelay()
    assert await job.aget(30) == 2
    first, second = (later - earlier for earlier, later in itertools.pairwise(times))
    assert first >= 0.099
    assert second >= 0.199
    info = await job.ainfo()
    assert (info.retries, info.error) == (2, None)
    assert [(each.type, each.message, each.worker) for each in info.attempts] == [
        ("KeyError", "'attempt 0'", "w1"), ("KeyError", "'attempt 1'", "w1"),
    ]  # fmt: skip
    assert all("in flaky" in each.traceback for each in info.attempts)


async def test_a_job_in_backoff_reads_retry_and_can_be_run_early(app, start_worker):
    @app.task(retries=1)
    def later():
        if not current().retries:
            raise Retry(countdown=600)

    await start_worker(app)
    job = await later.adelay()
    info = await reaches(job, "retry")
    assert (info.retries, info.error.type) == (1, "Retry")
    assert abs(info.eta.timestamp() - time.time() - 600) < 60
    assert await job.arun_now()
    assert await job.aget(30) is None


async def test_exhausted_retries_are_dead_lettered_and_a_replay_starts_afresh(app, start_worker):
    attempts = []

    @app.task(retries=1, backoff=Backoff.none())
    def fragile(x: int) -> int:
        attempts.append(current().retries)
        if len(attempts) < 4:
            raise ValueError('bad "é"')
        return x

    await start_worker(app)
    job = await fragile.adelay(7)
    with pytest.raises(JobFailed) as failure:
        await job.aget(30)
    assert (failure.value.type, failure.value.message) == ("ValueError", 'bad "é"')
    assert "in fragile" in failure.value.traceback
    [dead] = await auntil(app.adead_letters)
    assert (dead.id, dead.data, dead.retries, dead.reason) == (job.id, {"x": 7}, 1, Reason.RETRIES_EXHAUSTED)
    assert await app.areplay_dead_letters(task="another") == 0
    assert await app.areplay_dead_letters() == 1
    assert await job.aget(30) == 7
    assert (attempts, await app.adead_letters()) == ([0, 1, 0, 1], [])


async def test_reject_drops_a_job_or_requeues_it_without_a_retry_up_to_the_limit(app, start_worker):
    seen = []

    @app.task(retries=5)
    def picky(requeue: bool):
        seen.append((requeue, current().retries))
        raise Reject(requeue=requeue)

    await start_worker(app, max_requeues=2, dead_letter_queue="graveyard")
    with pytest.raises(JobRevoked, match="rejected"):
        await (await picky.adelay(False)).aget(30)
    with pytest.raises(JobFailed, match="TooManyRequeues"):
        await (await picky.adelay(True)).aget(30)
    assert seen == [(False, 0), (True, 0), (True, 0), (True, 0)]
    assert [each.dead_letter_queue for each in await auntil(app.adead_letters)] == ["graveyard"]


async def test_without_a_dead_letter_queue_a_failure_is_only_recorded(app, start_worker):
    await start_worker(app, dead_letter_queue=None)
    job = await app.task(name="t")(lambda: 1 / 0).adelay()
    assert (await reaches(job, "failure")).error.type == "ZeroDivisionError"
    assert await app.adead_letters() == []


async def test_bad_data_is_dead_lettered_with_its_bytes_and_harms_no_other(app, start_worker):
    @app.task(name="t", retries=3)
    def double(x: int) -> int:
        return 2 * x

    bad = [b"\xff\xfe", b"{", b"", b"[1]", b'{"x":"one"}', b'{"y":1}', b"[" * 100_000]
    messages = [Message(f"bad{n}", "t", "default", data, time.time()) for n, data in enumerate(bad)]
    await app.backend.broker.enqueue(messages)
    good = await double.adelay(2)
    await start_worker(app, concurrency=20, unknown_task_backoff=0)
    assert await good.aget(30) == 4

    async def all_dead():
        page = await app.backend.broker.dead_letters("default", None, 100)
        return len(page.items) == len(bad) and page.items

    dead = {each.message.id: (each.message.data, each.reason, each.message.retries) for each in await auntil(all_dead)}
    assert dead == {each.id: (each.data, Reason.INVALID_DATA, 0) for each in messages}
    assert (await app.job("bad0").ainfo()).data == b"\xff\xfe"


async def test_progress_and_logs_are_seen_during_the_job_and_kept_after(app, start_worker):
    go_on = asyncio.Event()

    @app.task
    async def chatty():
        current().progress({"done": 1})
        current().log("first")
        await go_on.wait()
        current().progress({"done": 2})
        current().log("lone \ud800 surrogate")

    await start_worker(app)
    job = await chatty.adelay()
    assert await auntil(job.alogs) == ["first"]
    assert (await job.ainfo()).progress == {"done": 1}
    go_on.set()
    await job.aget(30)
    assert ((await job.ainfo()).progress, await job.alogs()) == ({"done": 2}, ["first", "lone \\ud800 surrogate"])


async def test_hooks_fire_after_the_outcome_is_recorded(app, start_worker):
    @app.task(name="t", retries=1, backoff=Backoff.fixed(0.3))
    def task(action: str):
        if action == "reject":
            raise Reject(requeue=True)
        return {"ok": 1}[action]

    fired = []

    async def record(message, result):
        stored = (await app.job(message.id).ainfo()).state
        error = result.error and result.error.type
        fired.append((message.data["action"], message.retries, result.state, result.value, error))
        assert (message.task, message.queue) == ("t", "default")
        assert stored == result.state or result.state == "retry"
        checked.append(message.id)

    checked = []
    unknown = await app.asend("unknown", {"action": "unknown"})
    worker = await start_worker(app, max_requeues=0, concurrency=4)
    worker.on_success(lambda message, result: 1 / 0)
    worker.on_success(record)
    worker.on_failure = worker.on_retry = record
    jobs = await task.adelay_many([("ok",), ("missing",), ("reject",)])
    await auntil(lambda: len(checked) == 4)
    await reaches(unknown, "failure")
    await worker.stop()
    assert sorted(fired) == [
        ("missing", 1, "failure", None, "KeyError"),
        ("missing", 1, "retry", None, "KeyError"),
        ("ok", 0, "success", 1, None),
        ("reject", 0, "failure", None, "TooManyRequeues"),
    ]
    assert await jobs[0].aget(0) == 1


async def test_a_job_waits_for_the_deploy_that_knows_its_parameter(app, start_worker):
    def greet(name: str):
        return name

    app.task(name="greet")(greet)
    old = await start_worker(app, unknown_task_backoff=0.1)
    await app.backend.broker.enqueue([Message("new", "greet", "default", b'{"name":"Ann","loud":true}', time.time())])

    async def offered():
        return (await app.job("new").ainfo()).requeues

    await auntil(offered)
    await old.stop()

    def greet(name: str, loud: bool = False):
        return name.upper() if loud else name

    app.task(name="greet")(greet)
    await start_worker(app)
    assert await app.job("new").aget(30) == "ANN"
