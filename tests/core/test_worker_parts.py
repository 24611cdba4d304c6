"""What a worker promises to the services and observers that join it."""

import asyncio
import time

import pytest

from bullwork import JobRevoked
from bullwork.brokers.contracts import Subscriber
from bullwork.client import events
from bullwork.model.message import Line, Message, Options
from bullwork.model.transitions import Hold
from bullwork.support.batcher import Batcher
from bullwork.support.subprocesses import interpreter_flags
from bullwork.worker.contracts import FollowUpHandler, Limiter, Observer, Service
from tests.support.waiting import auntil


@pytest.fixture
def app(make_app):
    app = make_app("memory://")
    app.task(name="plain")(lambda: 1)
    return app


def broken(kind, method):
    def fail(*_):
        raise ValueError("broken")

    return lambda controls: type("Broken", (kind,), {method: fail})()


@pytest.mark.parametrize("method", ["run", "settled"])
async def test_an_observers_error_is_only_logged(app, caplog, method):
    jobs = await app.asend_many("plain", [{}] * 3)
    worker = app.worker(burst=True)
    worker.extensions.append(broken(Observer, method))
    await worker.run()
    assert [await job.aget(1) for job in jobs] == [1] * 3
    assert "Broken failed" in caplog.text


@pytest.mark.parametrize("method", ["run", "settled"])
async def test_a_services_error_stops_the_worker_and_loses_no_job(app, method):
    jobs = await app.asend_many("plain", [{}] * 3)
    worker = app.worker()
    worker.extensions.append(broken(Service, method))
    with pytest.raises(ValueError, match="broken"):
        await worker.run()
    await app.worker(burst=True).run()
    assert [await job.aget(1) for job in jobs] == [1] * 3


class SlowLimiter(Limiter):
    def __init__(self):
        self.asked, self.unused, self.calls = [], [], 0

    def join(self, controls):
        self.controls = controls
        return self

    def admit(self, runs):
        self.asked += runs
        self.calls += 1

    def ended(self, run):
        if not run.started_at:
            self.unused.append(run.id)

    def is_busy(self):
        return bool(self.calls)


async def test_even_a_stop_without_time_waits_for_a_permit_and_for_its_refund(app):
    limited = app.task(name="limited", rate_limit="1/hour")(lambda: 1)
    job, limiter, worker = await limited.adelay(), SlowLimiter(), app.worker()
    worker.extensions[:] = [limiter.join]
    running = asyncio.create_task(worker.run())
    await auntil(lambda: limiter.asked)
    worker.request_stop(0)
    await auntil(lambda: limiter.asked[0].interruption)
    limiter.controls.start(limiter.asked)
    await auntil(lambda: worker.counters.get("pending"))
    assert limiter.unused == [job.id]
    assert not (await asyncio.wait([running], timeout=0.2))[0]
    limiter.calls = 0
    await running
    info = await job.ainfo()
    assert (info.state, info.redeliveries) == ("pending", 0)


async def test_only_jobs_with_a_follow_up_are_shown_to_its_handler(app):
    calls = []

    class Handler(FollowUpHandler):
        def claimed(self, runs):
            calls.append(("claimed", [(run.id, run.started_at) for run in runs]))

        async def settling(self, runs):
            calls.append(("settling", [(await app.job(run.id).ainfo()).state for run in runs]))

        def stored(self, runs, owed, refused):
            calls.append(("stored", [run.id for run in runs], refused))

    await app.asend("plain")
    await app.backend.broker.enqueue([Message("step", "plain", "default", b"{}", 1, Options(follow_up="flow"))])
    worker = app.worker(burst=True, concurrency=2)
    worker.extensions[:] = [lambda controls: Handler()]
    await worker.run()
    assert calls == [("claimed", [("step", 0)]), ("settling", ["started"]), ("stored", ["step"], [])]


async def hold_one(app, task, delay):
    consumer = app.backend.broker.consumer(Subscriber(("default",), "other", 600))
    job = await app.asend(task)
    [message] = (await consumer.exchange([], 1)).deliveries
    await consumer.exchange([Hold(message, Line(task, ""), delay)], 0)
    await consumer.close()
    return job


async def test_a_burst_waits_for_held_jobs_that_it_never_saw_if_it_knows_their_task(app):
    foreign, own = await hold_one(app, "unknown here", 600), await hold_one(app, "plain", 0.5)
    await app.queue().apause()
    await app.worker(burst=True).run()
    await app.queue().aresume()
    worker = app.worker(burst=True, visibility_timeout=0.5)
    worker.extensions.clear()  # A limiter would let the job out early, since its task has no limit.
    await worker.run()
    assert [(await job.ainfo()).state for job in (foreign, own)] == ["scheduled", "success"]


async def test_a_batcher_is_busy_until_its_batch_is_handled_and_keeps_what_is_put_back_first():
    batches = []

    async def handle(batch):
        batches.append((batch, batcher.is_busy()))
        if len(batches) == 1:
            batcher.add(3)
            batcher.put_back(batch[1:])

    batcher = Batcher(handle)
    batcher.add(1, 2)
    await batcher.handle_next()
    await batcher.handle_next()
    assert (batches, batcher.is_busy()) == ([([1, 2], True), ([2, 3], True)], False)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("-OO -X dev -Werror -m bullwork worker -q x", "-O -O -X dev -W error"),
        ("-iBm bullwork -O", "-B"),
        ("-s manage.py -v", "-s"),
        ("--check-hash-based-pycs always -E -c pass", "--check-hash-based-pycs always -E"),
        ("- -O", ""),
    ],
)
def test_a_child_gets_the_interpreters_options_and_not_the_programs(command, flags):
    assert interpreter_flags(command.split()) == flags.split()


async def test_a_revoke_that_overtakes_its_claim_stops_that_job_but_not_a_later_one_with_the_same_id(
    app, start_worker, monkeypatch
):
    """Every worker of the queue hears a revoke, and the id is free again as soon as the revoked job is deleted."""
    monkeypatch.setattr("bullwork.worker.services.interrupts._REMEMBER_REVOKES", 600)
    worker = await start_worker(app)
    await auntil(lambda: worker.is_ready)  # From then on it hears commands.
    session, plain = worker._session, app.tasks["plain"]
    session.pump.pause_claims()
    await auntil(lambda: not session.pump.in_flight)
    earlier = await plain.using(id="earlier").adelay()
    for id in ("earlier", "later"):
        await events.command(app.backend, events.Command("revoke", "default", id))
    await auntil(lambda: len(session._interrupts.early_revokes) == 2)
    heard_by = time.time()
    await auntil(lambda: time.time() > heard_by + 0.01)
    later = await plain.using(id="later").adelay()
    session.pump.resume_claims()
    assert await later.aget(30) == 1
    with pytest.raises(JobRevoked):
        await earlier.aget(30)
