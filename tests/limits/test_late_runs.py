"""A delivery that waits for its permit, or runs on, after its job has expired or gone to another worker."""

import asyncio
import threading
import time
from unittest import mock

import pytest

from bullwork import BrokerUnavailable
from tests.support.jobs import reaches
from tests.support.waiting import auntil

pytestmark = pytest.mark.parametrize("setup", ["memory", "redis"], indirect=True)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("bullwork.worker.background.ERROR_PAUSE", 0.01)


def around_changes(app, call):
    """`call` gets the changes, and a function that makes them."""
    change = app.backend.permits.change
    return mock.patch.object(
        app.backend.permits, "change", lambda changes, lease: call(changes, lambda: change(changes, lease))
    )


def requests_of(worker, changes):
    return [each for change in changes for each in change.requests if each.token.startswith(worker.holder)]


async def test_a_job_that_expires_while_it_waits_for_a_permit_spends_nothing(app, start_worker):
    ran = []
    call = app.task(name="call", rate_limit="1/hour")(lambda n: ran.append(n))
    await start_worker(app)

    async def answer_late(changes, make):
        await auntil(lambda: time.time() > expiry + 0.1)
        return await make()

    with around_changes(app, answer_late):
        expiry = time.time() + 0.5
        await reaches(await call.using(expires=0.5).adelay(0), "revoked")
    await (await call.adelay(1)).aget(10)
    assert ran == [1]


async def test_a_worker_that_was_cut_off_does_not_start_a_job_that_another_has_taken(app, start_worker):
    runs, go_on, failures = [], asyncio.Event(), []

    @app.task(max_concurrency=1)
    async def work():
        runs.append(1)
        await go_on.wait()

    async def cut_off(changes, make):
        if requests_of(first, changes) and not (runs and time.monotonic() > failures[0] + 0.4):
            failures.append(time.monotonic())
            raise BrokerUnavailable("No route.")
        return await make()

    # It does not learn that its lease has gone.
    with around_changes(app, cut_off), mock.patch("bullwork.worker.services.leases.Leases.run", asyncio.Event().wait):
        first = await start_worker(app, concurrency=1, visibility_timeout=0.3)
        job = await work.adelay()
        await auntil(lambda: failures)
        pump = first._session.pump
        pump.pause_claims()
        await app.backend.broker.reset_leases(["default"], first.holder, 0)
        await start_worker(app, visibility_timeout=3600)
        await auntil(lambda: runs and (len(runs) > 1 or not pump.held))
        go_on.set()
        await job.aget(10)
    assert runs == [1]


async def test_a_thread_that_has_lost_its_job_does_not_give_back_the_next_deliverys_permit(app, start_worker):
    gates, renewals = [], []

    @app.task(max_concurrency=1)
    def work():
        gates.append(gate := threading.Event())
        gate.wait(30)

    async def note(changes, make):
        answers = await make()
        renewals.extend(requests_of(first, changes))
        return answers

    with around_changes(app, note):
        first = await start_worker(app, concurrency=1, visibility_timeout=0.6)
        await work.adelay()
        await auntil(lambda: gates)
        await app.backend.broker.reset_leases(["default"], first.holder, 0)
        await start_worker(app, concurrency=2, visibility_timeout=3600)
        await auntil(lambda: len(gates) == 2)
        renewals.clear()
        await auntil(lambda: len(renewals) >= 3)
        gates[0].set()
        await first.stop()
    try:
        newcomer = await work.adelay()

        async def is_decided():
            return len(gates) == 3 or (await newcomer.ainfo()).state == "scheduled"

        await auntil(is_decided)
        assert len(gates) == 2
    finally:
        await newcomer.arevoke()
        for gate in gates:
            gate.set()
