"""What a step stores, and what a later run of its job gets."""

import asyncio
import contextlib
import dataclasses
import threading
from collections import Counter
from datetime import date

import pytest

from bullwork import (
    Backoff,
    BrokerUnavailable,
    DurableError,
    InvalidArguments,
    InvalidOption,
    JobFailed,
    Reject,
    Retry,
    Signal,
    StepFailed,
    current,
)
from bullwork.durable import recorder
from tests.support.jobs import reaches
from tests.support.waiting import auntil

NOW = Backoff.none()


@dataclasses.dataclass
class Receipt:
    paid_on: date
    items: tuple[int, ...]


class Odd(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_retry_and_a_replay_run_only_the_steps_that_have_not_succeeded(stored_app, start_worker, is_async):
    app, calls, broken = stored_app, [], {"ship"}

    def work(what: str) -> Receipt:
        calls.append((what, current().step_id))
        if what in broken:
            raise ConnectionError("no answer")
        return Receipt(date(2030, 1, 2), (1, 2))

    @app.step(name="astep")
    async def astep(what: str) -> Receipt:
        return work(what)

    step = app.step(name="step")(work)

    @app.task(retries=1, backoff=NOW)
    async def on_loop() -> list[Receipt]:
        return [await astep("charge"), await astep("ship")]

    @app.task(retries=1, backoff=NOW)
    def in_thread() -> list[Receipt]:
        return [step("charge"), step("ship")]

    await start_worker(app)
    job = await (on_loop if is_async else in_thread).adelay()
    with pytest.raises(JobFailed, match=r"StepFailed: a?step failed with ConnectionError: no answer"):
        await job.aget(30)
    assert [(each.state, each.attempts) for each in await job.ahistory()] == [("success", 1), ("failure", 2)]
    broken.clear()
    await app.areplay_dead_letters(job.id)
    assert await job.aget(30) == [Receipt(date(2030, 1, 2), (1, 2))] * 2
    assert [what for what, _ in calls] == ["charge", "ship", "ship", "ship"]
    assert len(set(calls)) == len({id for _, id in calls}) == 2
    assert [each.value for each in await job.ahistory()] == await job.aget(0)


async def test_values_and_errors_are_the_same_live_and_on_replay(app, start_worker):
    seen, runs = [], Counter()

    @app.step
    def today() -> date:
        return date(2030, 1, 2)

    @app.step
    def unannotated():
        return {"pair": (1, 2.0)}

    @app.step(retries=2, backoff=NOW)
    def odd() -> None:
        runs["odd"] += 1
        raise Odd(code=7)

    @app.task(retries=1, backoff=NOW)
    def handler() -> None:
        with pytest.raises(StepFailed) as failed:
            odd()
        error = failed.value
        seen.append((today(), repr(unannotated()), error.args, error.__cause__, error.__context__))
        if not current().retries:
            raise Retry

    await start_worker(app)
    await (await handler.adelay()).aget(30)
    assert seen[0] == seen[1]
    day, pair, (_, kind, message, traceback, attempts), *_ = seen[0]
    assert (day, pair, kind, message, attempts) == (date(2030, 1, 2), "{'pair': [1, 2.0]}", "Odd", "code 7", 3)
    assert ("raise Odd(code=7)" in traceback, "steps.py" in traceback.replace("test_steps.py", "")) == (True, False)
    assert runs["odd"] == 3


async def test_only_listed_errors_are_retried_and_a_reject_passes_through(app, start_worker):
    errors = [ConnectionError(), Retry(0), ValueError("no"), Reject()]

    @app.step(retries=9, retry_on=ConnectionError, backoff=NOW)
    async def flaky() -> None:
        raise errors.pop(0)

    @app.task
    async def handler() -> None:
        with pytest.raises(StepFailed, match="ValueError: no"):
            await flaky()
        await flaky()

    await start_worker(app)
    assert ((await reaches(await handler.adelay(), "revoked")).reason, errors) == ("rejected", [])


async def test_a_long_backoff_holds_no_slot_and_spends_none_of_the_jobs_retries(app, start_worker, waits):
    attempts = Counter()

    @app.step(name="flaky", retries=1, backoff=Backoff.fixed(3600))
    async def flaky(n: int) -> int:
        attempts[n] += 1
        if attempts[n] == 1:
            raise ConnectionError
        return n

    @app.task(durable=True)
    async def handler() -> list[int]:
        return await asyncio.gather(*(flaky.using(key=n)(n) for n in range(2)))

    await start_worker(app, concurrency=1)
    job = await handler.adelay()
    for _ in range(2):
        assert (await waits(job, "backoff")).name == "flaky"
        assert await job.arun_now()
    assert (await job.aget(30), attempts) == ([0, 1], {0: 2, 1: 2})


async def test_concurrent_steps_need_keys_and_then_keep_their_own_results(app, start_worker):
    runs = Counter()

    @app.step
    async def double(n: int) -> int:
        runs[n] += 1
        await asyncio.sleep(0.001 * (5 - n))
        return 2 * n

    @app.task(retries=3)
    async def careless() -> None:
        await asyncio.gather(double(-1), double(-2), return_exceptions=True)

    @app.task(retries=1, backoff=NOW)
    async def keyed() -> list[int]:
        numbers = [0, 1, 2, 3][:: -1 if current().retries else 1]
        doubled = await asyncio.gather(*(double.using(key=n)(n) for n in numbers))
        if not current().retries:
            raise Retry
        return doubled

    await start_worker(app)
    info = await reaches(await careless.adelay(), "failure")
    assert (info.error.type, "using(key=" in info.error.message, info.retries) == ("DurableError", True, 0)
    assert await (await keyed.adelay()).aget(30) == [6, 4, 2, 0]
    assert [runs[n] for n in range(4)] == [1] * 4


async def test_all_the_failures_of_a_gather_are_tried_afresh_and_its_other_steps_are_kept(app, start_worker):
    runs = Counter()

    @app.step
    async def fetch(n: int) -> int:
        runs[n] += 1
        await asyncio.sleep(0.01 * n)
        if n < 2 and runs[n] == 1:
            raise ConnectionError
        return n

    @app.task(retries=1, backoff=NOW)
    async def handler() -> list[int]:
        return await asyncio.gather(*(fetch.using(key=n)(n) for n in range(3)))

    await start_worker(app)
    assert (await (await handler.adelay()).aget(30), runs) == ([0, 1, 2], {0: 2, 1: 2, 2: 1})


async def test_a_failure_that_was_made_up_for_stays_when_the_making_up_is_retried(app, start_worker):
    ran = []

    @app.step
    def act(what: str) -> None:
        ran.append(what)
        if what != "refund" and ran.count(what) == 1:
            raise ConnectionError

    @app.task(retries=1, backoff=NOW)
    def saga() -> None:
        try:
            act("ship")
        except StepFailed:
            act("refund")
            act("apologise")

    await start_worker(app)
    await (await saga.adelay()).aget(30)
    assert ran == ["ship", "refund", "apologise", "apologise"]


async def test_a_deploy_that_adds_removes_or_reorders_steps_never_gives_another_steps_value(app, start_worker, skip):
    ran, script = [], ["a:1", "b:1", "c:1"]

    def define(name):
        @app.step(name=name)
        async def step(argument: str, client: object = None) -> str:
            ran.append(name)
            return name + argument

        return step

    steps = {name: define(name) for name in "abcd"}

    @app.task(durable=True, retries=5)
    async def handler() -> list[str]:
        values = [await steps[each[0]](argument=each[2:], client=threading.Lock()) for each in script]
        await current().asleep(3600)
        return values

    await start_worker(app)
    jobs = [await handler.adelay(), await handler.adelay()]
    await auntil(lambda: len(ran) == 6)
    script[:] = ["c:1", "d:1", "a:1"]
    await skip(jobs[0], "sleep")
    assert (await jobs[0].aget(30), ran[6:]) == (["c1", "d1", "a1"], ["d"])
    script[:] = ["a:2"]
    await skip(jobs[1], "sleep")
    with pytest.raises(JobFailed, match=r"step a \(call 1\) has other arguments"):
        await jobs[1].aget(30)
    assert (len(ran), (await jobs[1].ainfo()).retries) == (7, 0)


async def test_a_history_is_bounded(app, start_worker, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_ENTRIES", 20)
    ran = []

    @app.step
    async def tick() -> None:
        ran.append(1)

    @app.task(retries=3)
    async def endless() -> None:
        for _ in range(30):
            with contextlib.suppress(DurableError):
                await tick()

    await start_worker(app)
    with pytest.raises(JobFailed, match="limit of 20 entries"):
        await (await endless.adelay()).aget(30)
    assert len(ran) == 20


async def test_a_result_that_cannot_be_stored_fails_the_job_without_running_the_step_again(app, start_worker):
    @app.step(name="connect", retries=3)
    def connect():
        return threading.Lock()

    @app.task(retries=3)
    def handler() -> None:
        connect()

    await start_worker(app)
    info = await reaches(await handler.adelay(), "failure")
    assert (info.error.type, "result of connect" in info.error.message, info.retries) == ("InvalidResult", True, 0)


async def test_a_step_waits_out_an_outage_and_a_lost_reply(app, start_worker, monkeypatch):
    monkeypatch.setattr(recorder, "ERROR_PAUSE", 0.01)
    append, faults, ran = app.backend.jobs.append, ["before", "after"], []

    async def unreliable(queue, appends):
        fault = faults and faults.pop(0)
        answers = fault == "before" or await append(queue, appends)
        if fault:
            raise BrokerUnavailable(fault)
        return answers

    monkeypatch.setattr(app.backend.jobs, "append", unreliable)

    @app.step
    async def pay() -> int:
        ran.append(1)
        return len(ran)

    @app.task
    async def handler() -> list[int]:
        return [await pay(), await pay()]

    await start_worker(app)
    job = await handler.adelay()
    assert (await job.aget(30), len(await job.ahistory())) == ([1, 2], 2)


@pytest.mark.parametrize("depth", [1, 2])
async def test_the_steps_of_concurrent_jobs_are_stored_together(app, start_worker, monkeypatch, depth):
    monkeypatch.setattr(app.backend.jobs, "depth", depth)
    append, sizes = app.backend.jobs.append, []
    monkeypatch.setattr(app.backend.jobs, "append", lambda queue, some: sizes.append(len(some)) or append(queue, some))

    @app.step
    async def same(n: int) -> int:
        return n

    @app.task
    async def handler(n: int) -> int:
        return sum([await same(n) for _ in range(5)])

    jobs = await handler.adelay_many((n,) for n in range(50))
    await start_worker(app, concurrency=50)
    assert [await job.aget(30) for job in jobs] == [5 * n for n in range(50)]
    assert (sum(sizes), max(sizes), len(sizes)) == (250, 50 // depth, 5 * depth)


async def test_outside_a_job_or_inside_a_step_it_is_a_plain_function(app, start_worker):
    @app.step(retries=3)
    def inner(n: int) -> tuple[float, str]:
        return 1 / n, current().step_id

    @app.step
    def outer() -> bool:
        return inner(1)[1] == current().step_id != current().id

    @app.task
    def handler() -> bool:
        with pytest.raises(InvalidArguments, match="too many"):
            outer(1)
        return outer()

    assert inner(1)[1] != inner(1)[1]
    with pytest.raises(ZeroDivisionError):
        inner.using(key="k")(0)
    await start_worker(app)
    job = await handler.adelay()
    assert (await job.aget(30), len(await job.ahistory())) == (True, 1)


def test_mistakes_in_declaring_a_step_are_named(app):
    app.step("taken")(lambda: 1)
    for options, text in [({"retires": 1}, "Did you mean 'retries'"), ({"name": "taken"}, "is taken by")]:
        with pytest.raises(InvalidOption, match=text):
            app.step(**options)(lambda: 2)
    with pytest.raises(InvalidOption, match=r"@app\.step takes a function"):
        app.step(3)


async def test_what_a_failing_attempt_did_on_its_way_out_does_not_stand_for_the_retrys_calls(app, start_worker, waits):
    marks, errors = [], [ConnectionError("second"), ConnectionError("first")]

    @app.step
    async def charge() -> None:
        if errors:
            raise errors.pop()

    @app.step
    async def mark(text: str) -> None:
        marks.append(text)

    @app.task(queue="unserved")
    async def mail(text: str) -> None: ...

    @app.task(durable=True, retries=2, backoff=NOW)
    async def handler() -> None:
        try:
            await charge()
        except StepFailed as error:
            await mark(error.message)
            await mark("the same each time")
            await mail.adelay(error.message)
            await current().asleep(0)
            raise
        await mark("paid")
        await mail.adelay("paid")
        await current().asleep(3600)

    await start_worker(app, queues=["default"])
    await waits(job := await handler.adelay(), "sleep")
    assert await job.arun_now()
    await job.aget(30)
    assert marks == ["first", "the same each time", "second", "paid"]
    assert [each.data["text"] for each in await app.queue("unserved").ajobs("pending")] == ["first", "second", "paid"]


async def test_concurrent_steps_share_their_reading_of_the_history(app, start_worker, monkeypatch):
    histories, asked = app.backend.jobs.histories, []
    monkeypatch.setattr(app.backend.jobs, "histories", lambda queue, some: asked.extend(some) or histories(queue, some))

    @app.step
    async def same(n: int) -> int:
        return n

    @app.task
    async def handler() -> int:
        return sum(await asyncio.gather(*(same.using(key=n)(n) for n in range(20))))

    await start_worker(app)
    assert (await (await handler.adelay()).aget(30), len(asked)) == (190, 1)


async def test_a_signal_is_not_taken_for_a_step_whose_reply_was_lost(app, start_worker, monkeypatch):
    append, go, lost = app.backend.jobs.append, Signal("after a lost reply", int), []

    async def lose_first_reply(queue, appends):
        answers = await append(queue, appends)
        if not lost:
            lost.append(1)
            await journals[0].load()  # As a step beside it would.
            await job.asignal(go, 5)
            raise BrokerUnavailable("lost")
        return answers

    @app.step
    async def pay() -> None:
        journals.append(current().journal)

    @app.task(durable=True)
    async def handler() -> int:
        await pay()
        return await current().areceive(go)

    journals, job = [], await handler.adelay()
    monkeypatch.setattr(app.backend.jobs, "append", lose_first_reply)
    await start_worker(app)
    assert await job.aget(30) == 5


async def test_the_steps_of_many_threads_keep_their_own_results(app, start_worker):
    @app.step
    def double(n: int) -> int:
        return 2 * n

    @app.task
    def handler(n: int) -> int:
        return double(double(double(n)))

    jobs = await handler.adelay_many((n,) for n in range(60))
    await start_worker(app, concurrency=20)
    assert [await job.aget(60) for job in jobs] == [8 * n for n in range(60)]
