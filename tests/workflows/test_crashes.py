"""A death at any point leaves either nothing, or a workflow that others finish."""

import asyncio
import contextlib
import contextvars
import itertools
import signal
from collections import Counter
from unittest import mock

import msgspec
import pytest

from bullwork import BrokerUnavailable, JobRevoked, State, chain, chord, group
from bullwork.brokers.contracts import Write
from bullwork.workflow import ending, service, store, timers
from bullwork.workflow.progress import follow_up
from tests.support.processes import WorkerProcess
from tests.support.waiting import auntil, until


class Death(BaseException):
    pass


@contextlib.contextmanager
def dying(app, after):
    """The caller dies once it has made this many writes. Yields a list that is filled if it did."""
    backend, writes, died = app.backend, itertools.count(), []
    is_mortal = contextvars.ContextVar("is_mortal", default=False)
    is_mortal.set(True)

    def mortal(write):
        async def call(*args):
            if is_mortal.get() and next(writes) >= after:
                raise Death
            return await write(*args)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (
            (backend.ledger, "write"),
            (backend.broker, "enqueue"),
            (backend.broker, "enqueue_with"),
            (backend.jobs, "clear_follow_ups"),
            (backend.jobs, "revoke"),
        ):
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        try:
            yield died
        except Death:
            died.append(True)


@pytest.fixture
def stalled(monkeypatch):
    """Workers owe every follow-up, and never get to it."""
    monkeypatch.setattr(service, "effects_of", lambda *args: None)
    monkeypatch.setattr(service, "follow_up", mock.AsyncMock())


@pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)
async def test_a_producer_that_dies_starts_all_or_nothing(app, t, start_worker, monkeypatch):
    monkeypatch.setattr(store, "SLICE", 3)
    for after in itertools.count():
        with dying(app, after) as died:
            await chord([t.add.s(n, 0) for n in range(7)], t.total.s()).adelay()
        if not died:
            break
    stored = await app.aworkflows()
    assert 3 < len(stored) < after
    await start_worker(app, concurrency=4)
    assert {await app.workflow(info.id).aget(30) for info in stored} == {21}
    assert t.runs == {"add": 7 * len(stored), "total": len(stored)}


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_a_start_that_the_broker_refuses_is_completed_with_its_headers(app, t, start_worker):
    async def unavailable(messages):
        raise BrokerUnavailable("down")

    def add_trace(messages):
        messages[0].options = msgspec.structs.replace(messages[0].options, headers={"traceparent": "abc"})
        return contextlib.nullcontext()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(BrokerUnavailable) as raised:
        patch.setattr(app, "enqueue_wrappers", [add_trace])
        patch.setattr(app.backend.broker, "enqueue", unavailable)
        # As a broker with a separate store does.
        patch.setattr(app.backend.broker, "enqueue_with", mock.AsyncMock(return_value=False))
        await group([t.add.s(1, 1)]).adelay()
    await start_worker(app)
    [workflow] = raised.value.enqueued
    assert await workflow.aget(30) == [2]
    [job] = await app.backend.jobs.get("default", [f"{workflow.id}.0"])
    assert job.message.options.headers == {"traceparent": "abc"}


async def test_a_worker_may_die_between_any_two_writes(app, t, start_worker, monkeypatch, stalled):
    """The test stands in for the workers' follow-ups, dying one write later each time it tries a step."""
    monkeypatch.setattr(timers, "OVERDUE", 3600)
    await start_worker(app, concurrency=4)
    flow = chain(t.add.s(1, 1), group(group(t.add.s(1), t.add.s(2)) | t.total.s(), t.add.s(3)), t.total.s())
    workflow, deaths = await flow.adelay(), 0
    for _ in range(flow.size):
        records = await auntil(lambda: app.backend.jobs.follow_ups("default", 0, 1))
        for after in itertools.count():
            with dying(app, after) as died:
                await follow_up(app, records)
            if not died:
                break
            deaths += 1
    assert await workflow.aget(30) == 12
    assert t.runs == {"add": 4, "total": 2}
    assert deaths >= 2 * flow.size
    assert await app.backend.jobs.follow_ups("default", 0, 10) == []


async def test_a_member_that_arrives_twice_counts_once(app, t, start_worker):
    await start_worker(app, concurrency=2)
    workflow = await chord([t.add.s(1, 1), t.held.s(5)], t.total.s()).adelay()
    await auntil(lambda: workflow.info().done == 1)
    for _ in range(3):
        await follow_up(app, await app.backend.jobs.get("default", [f"{workflow.id}.0"]))
    assert workflow.steps()[2].waiting
    t.gate.set()
    assert await workflow.aget(30) == 7


async def test_a_worker_of_another_queue_does_the_follow_ups_of_one_that_died(
    app, t, start_worker, monkeypatch, stalled
):
    await start_worker(app, queues=["other"])
    # As for a dead worker, its timers are neither renewed nor cancelled.
    monkeypatch.setattr(service.FollowUps, "_renew_watchdog", lambda self: asyncio.Event().wait())
    monkeypatch.setattr(service.FollowUps, "_check_own_queues", mock.AsyncMock())
    await start_worker(app)
    assert await (await chain(t.add.s(1, 1), t.add.s(1)).adelay()).aget(30) == 3


@pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)
@pytest.mark.parametrize("how", ["purge", "revoke"])
async def test_a_workflow_learns_of_a_step_whose_canceller_died(app, t, start_worker, monkeypatch, how):
    workflow = await chain(t.add.using(queue="unserved").s(1, 1), t.add.s(1)).adelay()
    for name in ("purged", "revoked"):
        monkeypatch.setattr(app.job_owner, name, mock.AsyncMock(side_effect=Death))
    with pytest.raises(Death):
        await (app.queue("unserved").apurge() if how == "purge" else app.job(f"{workflow.id}.0").arevoke())
    await start_worker(app)
    with pytest.raises(JobRevoked):
        await workflow.aget(30)


@pytest.mark.parametrize("setup", ["sqlite", "redis"], indirect=True)
async def test_an_unreadable_workflow_holds_up_no_other_and_loses_nothing(app, t, start_worker, monkeypatch, stalled):
    monkeypatch.setattr(store, "SLICE", 4)
    monkeypatch.setattr(timers, "_RETRY_AFTER_BUG", 0.1)
    ledger = app.backend.ledger
    damaged = await chord([t.add.s(n, 0) for n in range(10)], t.total.s()).adelay()
    sound = await chain(t.add.s(1, 1), t.add.s(1)).adelay()
    [header] = await ledger.get(damaged.id, store.HEADER)
    await ledger.write([Write(damaged.id, {store.HEADER: b"damaged"})])
    await app.worker(burst=True).run()
    monkeypatch.setattr(service, "follow_up", follow_up)
    await app.worker(burst=True).run()
    assert await sound.aget(0) == 3
    await start_worker(app)
    await ledger.write([Write(damaged.id, {store.HEADER: header})])
    assert await damaged.aget(30) == 45
    assert t.runs == {"add": 12, "total": 1}


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
async def test_workers_finish_a_revoke_that_was_cut_short(app, t, start_worker):
    workflow = await group([t.add.using(queue="unserved").s(1, 1)] * 3).adelay()
    with dying(app, after=1) as died:
        await workflow.arevoke()
    assert died
    await start_worker(app)
    await auntil(lambda: {step.state for step in workflow.steps()} == {State.REVOKED})


@pytest.mark.parametrize("setup", ["memory"], indirect=True)
async def test_a_revoke_that_overtakes_a_release_still_stops_the_step(app, t, start_worker, monkeypatch):
    workflow = chain(t.add.s(1, 1), t.add.using(countdown=60).s(1)).delay()
    enqueue = app.backend.broker.enqueue

    async def overtaken(messages):
        await workflow.arevoke()
        return await enqueue(messages)

    monkeypatch.setattr(service, "effects_of", lambda *args: None)
    monkeypatch.setattr(ending, "review", mock.AsyncMock())
    monkeypatch.setattr(app.backend.broker, "enqueue", overtaken)
    await start_worker(app)
    with pytest.raises(JobRevoked):
        await workflow.aget(30)
    await auntil(lambda: app.queue().counts()[State.REVOKED] == 1)


TASKS = """
import asyncio
from bullwork import App, current

app = App(**{setup!r}, visibility_timeout=1)

def note():
    with open({log!r}, "a") as log:
        log.write(f"{{current().task}} {{current().id}}\\n")

@app.task(name="add")
async def add(x: int, y: int) -> int:
    note()
    await asyncio.sleep(0.01)
    return x + y

@app.task(name="total")
async def total(numbers: list[int]) -> int:
    note()
    return sum(numbers)

@app.task(name="report")
async def report(totals: list[int]) -> list[int]:
    note()
    return totals
"""


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
def test_workers_are_killed_throughout_a_workflow(setup, tmp_path):
    log = tmp_path / "runs"
    log.touch()
    source = TASKS.format(setup=setup, log=str(log))
    (tmp_path / "killed.py").write_text(source)
    exec(source, module := {"__name__": "killed"})
    app, add, total, report = (module[name] for name in ("app", "add", "total", "report"))
    rows = [chord([add.s(row, n) | add.s(1) for n in range(30)], total.s()) for row in range(10)]
    workflow = chord(rows, report.s()).delay()

    def runs():
        return log.read_text().splitlines()

    with contextlib.ExitStack() as stack:
        stack.callback(app.close)

        def start():
            flags = ("-c", "4", "--max-redeliveries", "100")
            return stack.enter_context(WorkerProcess("killed:app", *flags, cwd=tmp_path))

        for kill_at in (50, 200, 350, 500, 590):
            worker = start()
            until(lambda: len(runs()) >= kill_at, 60, interval=0.002, message=lambda: worker.output)  # noqa: B023
            worker.signal_group(signal.SIGKILL)
        start()
        assert workflow.get(90) == [sum(row + n + 1 for n in range(30)) for row in range(10)]
        counts = Counter(runs())
        assert len(counts) == workflow.info().done == 611
        # A job runs again only if it was redelivered, and never because it was released twice.
        assert counts[f"report {workflow.id}.610"] == 1
        for line, count in counts.items():
            assert count == 1 or count <= 1 + app.job(line.split()[1], "default").info().redeliveries
