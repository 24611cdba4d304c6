import asyncio
from datetime import UTC, datetime, timedelta

import freezegun
import pytest
import time_machine

from bullwork import Backoff, chain, current
from bullwork.testing import Sandbox

PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2040, 1, 1, tzinfo=UTC)

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(params=[freezegun.freeze_time, lambda at: time_machine.travel(at, tick=False)], ids=["gun", "machine"])
def freeze(request):
    return request.param


@pytest.fixture
def app(make_app):
    return make_app("memory://")


@pytest.fixture
def sandbox(app):
    with Sandbox(app) as sandbox:
        yield sandbox


def enqueue_all_sorts(app):
    @app.task(retries=2, backoff=Backoff.fixed(600), max_concurrency=1)
    def flaky() -> int:
        current().progress(1)
        if not current().is_last_attempt:
            raise ValueError
        return datetime.now(UTC).year

    @app.task(time_limit=60)
    async def nap(seconds: float) -> float:
        current().log("napping")
        await asyncio.sleep(seconds)
        return seconds

    return [
        *flaky.using(countdown=3600).delay_many([(), ()]),
        chain(nap.s(0.01), nap.s()).delay(),
        nap.using(time_limit=0.02).delay(60),
    ]


def check(jobs, at):
    *values, overdue = jobs
    assert [job.get(0) for job in values] == [at.year, at.year, 0.01]
    assert (overdue.info().error.type, overdue.logs()) == ("TimeLimitExceeded", ["napping"])
    assert overdue.info().enqueued_at == at


@pytest.mark.parametrize("at", [PAST, FUTURE], ids=["past", "future"])
def test_drain(app, sandbox, freeze, at):
    with freeze(at):
        jobs = enqueue_all_sorts(app)
        sandbox.drain(raise_errors=False, concurrency=2)
        check(jobs, at)


async def test_adrain(app, sandbox, freeze):
    with freeze(PAST):
        jobs = enqueue_all_sorts(app)
        await sandbox.adrain(raise_errors=False)
        check(jobs, PAST)


def test_moving_the_clock_expires_a_job_and_takes_no_lease_away(app, sandbox, freeze):
    with freeze(PAST) as clock:

        @app.task
        async def take_a_day() -> int:
            clock.move_to(datetime.now(UTC) + timedelta(days=1))
            await asyncio.sleep(0.05)
            return current().redeliveries

        take_a_day.using(expires=60).delay()
        clock.move_to(PAST + timedelta(seconds=61))
        take_a_day.delay()
        assert [(info.state, info.value) for info in sandbox.drain()] == [("revoked", None), ("success", 0)]


def test_a_running_job_can_be_revoked(app, sandbox, freeze):
    @app.task
    async def withdraw():
        await asyncio.sleep(0.05)
        await app.job(current().id).arevoke()
        await asyncio.sleep(600)

    with freeze(PAST):
        withdraw.delay()
        assert [info.state for info in sandbox.drain()] == ["revoked"]
