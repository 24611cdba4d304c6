"""The sandbox's clock, and durable jobs in the sandbox."""

import asyncio
import itertools
from datetime import timedelta

import pytest
import time_machine

from bullwork import Backoff, DurableError, Failure, InvalidOption, Signal, SignalTimeout, current
from bullwork.testing import Sandbox

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
answer = Signal("answer", str)


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.fixture
def sandbox(app):
    with Sandbox(app) as sandbox:
        yield sandbox


def test_a_plain_drain_skips_sleeps_and_stops_at_a_receive(app, sandbox):
    @app.task
    def shout(text: str) -> str:
        return text.upper()

    @app.task(durable=True)
    def approve() -> str:
        current().sleep(30 * DAY)
        try:
            return current().call(shout.using(countdown=DAY).si(current().receive(answer, timeout=7 * DAY)))
        except SignalTimeout:
            return "lapsed"

    answered, ignored = approve.delay(), approve.delay()
    assert sandbox.drain() == sandbox.drain() == sandbox.drain(advance=6 * DAY) == []
    assert ignored.info().waiting_for.kind == "signal"
    answered.signal(answer, "yes")
    assert [info.value for info in sandbox.drain(advance=0)] == []
    assert [info.value for info in sandbox.drain()] == ["YES", "YES"]
    assert [info.value for info in sandbox.drain(advance=0)] == ["lapsed"]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_advance_runs_what_falls_due_in_order_and_no_more(app, sandbox, is_frozen):
    seen = []

    @app.task
    def note(label: str) -> None:
        seen.append(label)

    @app.task(retries=2, backoff=Backoff.fixed(2 * HOUR))
    def flaky() -> None:
        seen.append(f"attempt {current().retries}")
        raise ConnectionError

    @app.task(durable=True)
    def sleeper() -> None:
        for number in range(2):
            current().sleep(2.5 * HOUR)
            note.using(countdown=HOUR / 4, queue="other").delay(f"slept {number}")

    with time_machine.travel(2e9, tick=not is_frozen):
        flaky.delay(), sleeper.delay(), note.using(countdown=3 * HOUR).delay("three hours")
        sandbox.drain(advance=HOUR)
        assert seen == ["attempt 0"]
        sandbox.drain(advance=2 * HOUR)
        assert seen[1:] == ["attempt 1", "slept 0", "three hours"]
        sandbox.drain(advance=2.2 * HOUR, raise_errors=False)
        assert seen[4:] == ["attempt 2"]
        sandbox.drain()
        assert seen[5:] == ["slept 1"]
    with pytest.raises(InvalidOption, match="advance"):
        sandbox.drain(advance=-1)


async def test_a_backoff_beside_a_receive_is_skipped_without_its_timeout(app, sandbox):
    failures = [ConnectionError(), ConnectionError()]

    @app.step(retries=2, backoff=Backoff.fixed(HOUR))
    async def call() -> str:
        if failures:
            raise failures.pop()
        return "called"

    @app.task(durable=True)
    async def both() -> list[str]:
        return await asyncio.gather(call(), current().areceive(answer, timeout=60))

    job = both.delay()
    assert await sandbox.adrain() == []
    job.signal(answer, "in time")
    await sandbox.adrain()
    assert job.get(0) == ["called", "in time"]


def test_replaying_after_each_step_exposes_a_handler_that_is_not_safe_to_resume(app, sandbox):
    effects, numbers = [], itertools.count()

    @app.step
    def record(number: int) -> None:
        effects.append("step")

    @app.task(durable=True)
    def careless(is_changing: bool) -> None:
        effects.append("handler")
        for _ in range(3):
            record(next(numbers) if is_changing else 0)

    careless.delay(False)
    sandbox.drain(replay_steps=True, max_runs=1)
    assert (effects.count("step"), effects.count("handler")) == (3, 4)
    careless.delay(True)
    sandbox.drain()
    careless.delay(True)
    with pytest.raises(DurableError, match="other arguments"):
        sandbox.drain(replay_steps=True)


def test_handlers_are_seen_and_run_but_not_after_a_clear(app, sandbox):
    @app.task
    def cleanup(failure: Failure) -> str:
        return failure.error.type

    @app.task(on_error=cleanup)
    def work() -> None:
        raise KeyError

    work.delay()
    sandbox.clear()
    assert sandbox.drain() == []
    work.delay()
    assert sandbox.drain(raise_errors=False)[1].value == "KeyError"
    sandbox.assert_enqueued_once(cleanup)


def test_a_sleep_that_runs_out_by_itself_during_a_drain_still_resumes(app, sandbox):
    @app.task(durable=True)
    async def nap(seconds: float) -> None:
        await current().asleep(seconds)

    for step in range(1, 30):
        nap.delay(step / 5000)
        assert len(sandbox.drain()) == 1


def test_a_debounced_job_has_its_latest_call_and_is_due_by_the_sandboxs_clock(app):
    @app.task
    def reindex(revision: int) -> int:
        return revision

    on_edit = reindex.using(dedupe_key="home", debounce=500, debounce_max=1000)
    with Sandbox(app) as sandbox:
        job = on_edit.delay(1)
        assert sandbox.drain(advance=0) == []
        on_edit.delay(2)
        assert sandbox.assert_enqueued_once(reindex, revision=2).job.id == job.id
        sandbox.assert_not_enqueued(reindex, revision=1)
        assert sandbox.drain(advance=499) == []
        assert [info.value for info in sandbox.drain(advance=1)] == [2]

        ran = []
        for revision in range(4):
            on_edit.delay(revision)
            ran.append([info.value for info in sandbox.drain(advance=300)])
        assert ran == [[], [], [], [3]]
