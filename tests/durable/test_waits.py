"""Sleeps and signals, and what a suspension looks like from inside and around the handler."""

import asyncio
import contextlib
import dataclasses
import logging
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from bullwork import (
    Backoff,
    DurableError,
    InvalidArguments,
    JobFailed,
    JobFinished,
    JobNotFound,
    NoCurrentJob,
    Signal,
    SignalTimeout,
    current,
)
from bullwork.brokers.contracts import Refusal
from bullwork.client import history
from bullwork.worker.policy import Policy, revoked
from tests.support.jobs import reaches
from tests.support.waiting import auntil


@dataclasses.dataclass
class Decision:
    ok: bool


decision = Signal("verdict", Decision)
number = Signal("next number", int)


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_job_sleeps_and_is_signalled_without_a_slot_a_permit_or_a_retry(
    stored_app, start_worker, waits, is_async
):
    app, options = stored_app, {"durable": True, "max_concurrency": 1}

    @app.task(**options)
    async def on_loop() -> Decision:
        await current().asleep(0.02)
        await current().asleep(timedelta(days=3))
        return await current().areceive(decision)

    @app.task(**options)
    def in_thread() -> Decision:
        current().sleep(0.02)
        current().sleep(datetime.now(UTC) + timedelta(days=3))
        return current().receive(decision)

    async def is_in_long_sleep(job):
        return (await waits(job, "sleep")).until > datetime.now(UTC) + timedelta(days=2)

    await start_worker(app, concurrency=1)
    jobs = await (on_loop if is_async else in_thread).adelay_many([(), ()])
    for job in jobs:
        await auntil(lambda job=job: is_in_long_sleep(job))
    for job, ok in zip(jobs, (True, False), strict=True):
        assert await job.arun_now()
        waiting_for, info = await waits(job, "signal"), await job.ainfo()
        assert (waiting_for.name, waiting_for.until, info.state, info.eta) == ("verdict", None, "scheduled", None)
        assert not await job.arun_now()
        await app.job(job.id).asignal(decision, Decision(ok), id="hook-1")
        assert await job.aget(30) == Decision(ok)
    assert [(each.kind, each.key, each.state, each.value) for each in await job.ahistory()] == [
        *[("sleep", None, "success", None)] * 2,
        ("receive", None, "success", Decision(False)),
        ("signal", "hook-1", "success", Decision(False)),
    ]
    assert (await job.ainfo()).waiting_for is None


async def test_a_signal_before_the_first_run_or_just_as_the_job_suspends_is_received_once(stored_app, start_worker):
    app, count, ready = stored_app, 8, {}

    @app.task(durable=True)
    async def collect(n: int) -> list[int]:
        got = []
        for _ in range(count):
            ready[n] = max(ready.get(n, 0), len(got))
            got.append(await current().areceive(number))
        return got

    async def send(n, job):
        for value in range(1, count):
            await auntil(lambda value=value: ready.get(n) == value, interval=0.0005 * (n % 5))
            await asyncio.gather(*(job.asignal(number, value, id=f"n{value}") for _ in range(2)))

    jobs = await collect.adelay_many((n,) for n in range(40))
    for job in jobs:
        await job.asignal(number, 0)
    await start_worker(app, concurrency=40)
    await asyncio.gather(*(send(n, job) for n, job in enumerate(jobs)))
    assert [await job.aget(30) for job in jobs] == [list(range(count))] * 40


async def test_a_caught_timeout_replays_at_once_and_the_second_wait_is_a_real_one(app, start_worker, waits, skip):
    timeouts = []

    @app.task(durable=True)
    async def handler() -> int:
        try:
            return -await current().areceive(number, timeout=3600)
        except SignalTimeout:
            timeouts.append(1)
            return await current().areceive(number, timeout=7200)

    await start_worker(app)
    job = await handler.adelay()
    await skip(job, "signal")
    await auntil(lambda: timeouts)
    assert (await waits(job, "signal")).until > datetime.now(UTC) + timedelta(seconds=7000)
    await job.asignal(number, 5)
    assert (await job.aget(30), len(timeouts)) == (5, 2)
    assert [each.state for each in await job.ahistory() if each.kind == "receive"] == ["failure", "success"]


@pytest.mark.parametrize(("order", "expected"), [("signal timeout", [1, None]), ("timeout signal", [None, 1])])
async def test_a_signal_and_its_timeout_never_both_win(app, start_worker, waits, order, expected):
    @app.task(durable=True)
    async def handler() -> list[int | None]:
        got = [None, None]
        for index, timeout in enumerate((3600, 0)):
            with contextlib.suppress(SignalTimeout):
                got[index] = await current().areceive(number, timeout)
        return got

    await start_worker(app)
    await waits(job := await handler.adelay(), "signal")
    await app.queue().apause()
    [record] = await app.backend.jobs.get(job.queue, [job.id])
    for event in order.split():
        await (job.asignal(number, 1) if event == "signal" else history.end_wait(app, record))
    await app.queue().aresume()
    assert await job.aget(30) == expected


async def test_a_timeout_that_escapes_is_waited_for_afresh_by_the_retry(app, start_worker, skip):
    @app.task(durable=True, retries=1, backoff=Backoff.none())
    async def handler() -> int:
        return await current().areceive(number, timeout=3600 if current().retries else 0.01)

    async def is_waiting_again():
        info = await job.ainfo()
        return info.retries and info.waiting_for

    await start_worker(app)
    job = await handler.adelay()
    await auntil(is_waiting_again)
    await job.asignal(number, 3)
    assert await job.aget(30) == 3


async def test_signals_that_cannot_be_taken_are_refused(app, start_worker, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENTRIES", 2)

    @app.task(durable=True)
    async def handler() -> Decision:
        return await current().areceive(decision)

    job = await handler.adelay()
    for signal in (decision, "verdict"):
        with pytest.raises(InvalidArguments, match="does not fit signal 'verdict'"):
            await job.asignal(signal, {"okay": True})
    await job.asignal(" verdict ", {"ok": True}, id=17)
    await job.asignal(Signal("nudge"))
    with pytest.raises(DurableError, match="2 entries"):
        await job.asignal(number, 1)
    await start_worker(app)
    assert await job.aget(30) == Decision(True)
    await job.asignal(decision, Decision(True), id="17")
    with pytest.raises(JobFinished):
        await job.asignal(decision, Decision(True))
    for unknown in (app.job("nobody"), app.job("nobody", "default")):
        with pytest.raises(JobNotFound):
            await unknown.asignal(number, 1)


@pytest.mark.parametrize("shape", ["finally", "except", "group", "swallowed"])
async def test_a_suspension_cannot_be_swallowed(app, start_worker, skip, waits, shape):
    ran = []

    @app.step
    async def note(what: str) -> None:
        await asyncio.sleep(0.02 if what == "beside" else 0)
        ran.append(what)

    async def steps_beside():
        await note.using(key=1)("beside")
        await note.using(key=2)("beside")

    @app.task(durable=True)
    async def handler() -> str:
        if shape == "group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(current().asleep(3600))
                tasks.create_task(steps_beside())
            await note("after")
        elif shape == "finally":
            try:
                await current().asleep(3600)
            finally:
                await note("after")
        else:
            try:
                await current().asleep(3600)
            except BaseException:
                if shape == "except":
                    await note("too early")
                return "swallowed"
            await note("after")
        return "done"

    await start_worker(app)
    await waits(job := await handler.adelay(), "sleep")
    before = ["beside"] * 2 if shape == "group" else []
    assert ran == before
    await skip(job, "sleep")
    assert (await job.aget(30), ran) == ("done", [*before, "after"])


@pytest.mark.parametrize("is_async", [True, False])
async def test_nothing_around_a_suspension_sees_a_failure(app, start_worker, skip, caplog, is_async):
    exits, hooked = [], Counter()

    @app.middleware
    @contextlib.contextmanager
    def watch(job):
        try:
            yield
        except BaseException as error:
            exits.append(error)
            raise
        exits.append(None)

    @app.task(durable=True)
    async def on_loop() -> int:
        await current().asleep(3600)
        return 1

    @app.task(durable=True)
    def in_thread() -> int:
        current().sleep(3600)
        return 1

    worker = await start_worker(app)
    for hook in (worker.on_success, worker.on_failure, worker.on_retry):
        hook(lambda message, result: hooked.update([result.state]))
    await skip(job := await (on_loop if is_async else in_thread).adelay(), "sleep")
    assert await job.aget(30) == 1
    await auntil(lambda: hooked)
    assert (exits, hooked, (await job.ainfo()).attempts) == ([None, None], {"success": 1}, ())
    assert [record for record in caplog.records if record.levelno >= logging.WARNING and job.id in record.message] == []


async def test_waits_in_the_wrong_place_fail_the_job_with_the_fix(app, start_worker):
    @app.step(retries=3)
    async def napping() -> None:
        await current().asleep(1)

    @app.task(durable=True, retries=3)
    async def two_at_once() -> None:
        await asyncio.gather(current().asleep(3600), current().areceive(number), return_exceptions=True)

    @app.task(durable=True, retries=3)
    async def in_a_step() -> None:
        await napping()

    @app.task(retries=3)
    async def not_durable() -> None:
        await current().asleep(1)

    await start_worker(app)
    for task, text in [
        (two_at_once, "one wait at a"),
        (in_a_step, "not in a step"),
        (not_durable, "durable=True"),
    ]:
        with pytest.raises(JobFailed, match=f"DurableError: .*{text}"):
            await (job := await task.adelay()).aget(30)
        assert (await job.ainfo()).retries == 0
    with pytest.raises(NoCurrentJob, match="called directly"):
        app.task(name="direct", durable=True)(lambda: current().sleep(1))()


async def test_a_job_that_has_waited_no_longer_expires(stored_app, start_worker, waits, monkeypatch):
    app = stored_app

    @app.task(durable=True)
    async def handler() -> int:
        return await current().areceive(number)

    await start_worker(app)
    await waits(job := await handler.using(expires=600).adelay(), "signal")
    await app.queue().apause()
    await job.asignal(number, 1)
    monkeypatch.setattr(Policy, "expired", lambda _, message: message.options.expires_at and revoked(message))
    await app.queue().aresume()
    assert await job.aget(30) == 1


async def test_a_durable_handler_enqueues_once_however_often_it_resumes(app, start_worker, skip):
    ids = []

    @app.task(queue="unserved")
    async def mail(to: set[str]) -> None: ...

    @app.task(durable=True)
    async def handler() -> None:
        jobs = [await mail.adelay({"a", "b"}), mail.delay({"a", "b"}), *await mail.adelay_many([({"c"},), ({"d"},)])]
        jobs += [await app.asend("elsewhere", queue="unserved"), await (mail.si({"e"}) | mail.si({"f"})).adelay()]
        ids.append([job.id for job in jobs])
        await current().asleep(3600)

    await start_worker(app, queues=["default"])
    job = await handler.adelay()
    await auntil(lambda: ids)
    assert (len(set(ids[0])), await app.queue("unserved").apurge()) == (6, 6)
    await skip(job, "sleep")
    await reaches(job, "success")
    assert (ids[1], await app.queue("unserved").apurge()) == (ids[0], 0)


async def test_a_burst_leaves_a_sleeping_job(app):
    @app.task(durable=True)
    async def handler() -> None:
        await current().asleep(3600)

    job = await handler.adelay()
    await asyncio.wait_for(app.worker(burst=True).run(), 30)
    assert (await job.ainfo()).waiting_for.kind == "sleep"


async def test_a_job_gets_a_signal_that_a_deploy_renamed_while_it_waited(stored_app, start_worker, waits):
    app, deployed = stored_app, [decision]

    @app.task(durable=True)
    async def handler():
        return await current().areceive(deployed[-1])

    await start_worker(app)
    await waits(job := await handler.adelay(), "signal")
    deployed.append(number)
    await job.asignal(number, 4)
    assert await job.aget(30) == 4


async def test_enqueues_of_concurrent_tasks_happen_once_in_any_order(app, start_worker, skip, waits, monkeypatch):
    order, append = [1, 2, 3], app.backend.jobs.append

    async def lose_first_entry(queue, appends):
        monkeypatch.setattr(app.backend.jobs, "append", append)
        order.reverse()
        return [Refusal.NOT_OWNER] * len(appends)

    @app.task(queue="unserved")
    async def mail(n: int) -> None: ...

    @app.task(durable=True)
    async def handler() -> None:
        await asyncio.gather(*map(mail.adelay, order))
        await current().asleep(3600)

    monkeypatch.setattr(app.backend.jobs, "append", lose_first_entry)
    await start_worker(app, queues=["default"])
    await waits(job := await handler.adelay(), "sleep")
    order[:] = [4, 2, 1, 3]
    await skip(job, "sleep")
    await job.aget(30)
    assert sorted(each.data["n"] for each in await app.queue("unserved").ajobs("pending")) == [1, 2, 3, 4]


async def test_an_enqueue_whose_arguments_change_fails_the_job(app, start_worker, skip):
    numbers = iter(range(9))

    @app.task(queue="unserved")
    async def mail(n: int) -> None: ...

    @app.task(durable=True)
    def handler() -> None:
        mail.delay(next(numbers))
        current().sleep(3600)

    await start_worker(app, queues=["default"])
    await skip(job := await handler.adelay(), "sleep")
    with pytest.raises(JobFailed, match=r"enqueue .*mail \(call 1\) has other arguments"):
        await job.aget(30)
    assert await app.queue("unserved").apurge() == 1
