"""The store goes back to an older snapshot, while the broker does not."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import pytest
from redis import Redis

from bullwork import Backoff, BrokerUnavailable, JobFailed, chain, current
from bullwork.brokers.contracts import Wake
from bullwork.brokers.rabbitmq.broker import RabbitBroker
from bullwork.brokers.rabbitmq.connection import Channel
from bullwork.brokers.split import audit, entries, line_release, outbox
from bullwork.model.message import Line
from bullwork.model.transitions import Hold
from tests.conformance.conftest import Bench
from tests.support.jobs import reaches
from tests.support.waiting import auntil


@pytest.fixture(autouse=True)
def prompt(monkeypatch):
    for module, name in ((audit, "INTERVAL"), (audit, "OVERDUE"), (audit, "SECOND_LOOK"), (outbox, "RESEND_AFTER")):
        monkeypatch.setattr(module, name, 0.1)
    monkeypatch.setattr(line_release, "POLL_INTERVAL", 0.1)
    monkeypatch.setattr("bullwork.workflow.service._RECHECK_INTERVAL", 0.2)


@pytest.fixture
def store_url(redis_server):
    """Another database than the one that a Redis broker uses."""
    return f"redis://127.0.0.1:{redis_server.port}/1"


@pytest.fixture
def snapshot(store_url, namespace):
    """Takes a snapshot, and returns the function that restores it."""

    def take():
        dumps = [(key, max(redis.pttl(key), 0), redis.dump(key)) for key in redis.keys(f"{namespace}:*")]

        def restore():
            with redis.pipeline() as step:
                step.eval("for _, key in ipairs(redis.call('KEYS', ARGV[1])) do redis.call('DEL', key) end", 0, mine)
                for key, ttl, dump in dumps:
                    if dump:
                        step.restore(key, ttl, dump)
                step.execute()

        return restore

    mine = f"{namespace}:*"
    with Redis.from_url(store_url) as redis:
        yield take


@pytest.fixture
def app(make_app, rabbit_server, store_url):
    return make_app(rabbit_server.url, results=store_url, visibility_timeout=1.2)


async def is_repaired(taker):
    return not await taker.recover()


@pytest.mark.parametrize("restarted", [False, True])
async def test_jobs_that_ended_after_the_snapshot_run_again_and_free_their_keys(app, snapshot, start_worker, restarted):
    go_on, ran = asyncio.Event(), Counter()

    @app.task(retries=1, backoff=Backoff.fixed(1))
    async def work(state: str):
        ran[state] += 1
        assert state != "retry" or current().retries
        await go_on.wait()

    worker, jobs = await start_worker(app), []
    for state in ("retry", "started", "pending", "scheduled"):
        jobs.append(await work.using(dedupe_key=state, countdown=1 if state == "scheduled" else None).adelay(state))
        await reaches(jobs[-1], state)
    restore = snapshot()
    go_on.set()
    await asyncio.gather(*(job.aget(30) for job in jobs))
    if restarted:
        await worker.stop()
    restore()
    if restarted:
        await start_worker(app)
    await asyncio.gather(*(job.aget(30) for job in jobs))
    assert ran == {"retry": 3, "started": 2, "pending": 2, "scheduled": 2}
    for state in list(ran):
        assert (await work.using(dedupe_key=state).adelay("new")).id not in {job.id for job in jobs}


async def test_a_burst_worker_runs_a_job_whose_message_is_gone(app, snapshot):
    ran = []
    app.task(name="t")(lambda: ran.append(1))
    await app.asend("t")
    restore = snapshot()
    await app.worker(burst=True).run()
    await asyncio.sleep(2 * audit.INTERVAL)  # The job is overdue, and the next audit is due.
    restore()
    await app.worker(burst=True).run()
    assert ran == [1, 1]


async def test_an_audit_sends_nothing_for_jobs_that_are_paused_or_not_due(app, make_app, rabbit_server, bench):
    await bench.add("later", delay=600)
    await bench.add("paused", queue="other")
    await bench.broker.set_paused("other", True)
    taker = await bench.taker("q", "other")
    for _ in range(3):
        await asyncio.sleep(2 * audit.INTERVAL)
        assert await taker.recover() == 0
    transport = Bench(make_app(rabbit_server.url).backend)
    assert [await transport.counts(queue) for queue in ("q", "other")] == [{"scheduled": 1}, {"pending": 1}]


async def test_an_audit_leaves_the_transport_alone_while_no_job_is_overdue(bench, monkeypatch):
    asked = []
    monkeypatch.setattr(RabbitBroker, "has_ready", lambda _, queue: asked.append(queue))
    await bench.add("later", delay=600)
    taker = await bench.taker()
    assert (await taker.recover(), asked) == (0, [])


async def test_jobs_that_are_due_later_are_read_once_and_one_that_is_delayed_after_that_is_found(
    bench, snapshot, monkeypatch
):
    scans, search = set(), audit.Audit._search
    monkeypatch.setattr(audit, "_PAUSE_FACTOR", 0)
    monkeypatch.setattr(audit.Audit, "_search", lambda self, scan: scans.add(scan) or search(self, scan))
    await bench.add("later", delay=600)
    taker = await bench.taker()
    for _ in range(3):
        await taker.recover()
        await asyncio.sleep(1.5 * audit.INTERVAL)
    assert len(scans) == 1
    await bench.add("lost", delay=0.05)
    restore = snapshot()
    await taker.succeed(*await taker.claim(1))
    restore()
    assert (await taker.take_over()).id == "lost"


async def test_a_stall_during_an_audit_does_not_put_off_the_next(bench, snapshot, monkeypatch):
    stalls = [0.7]
    monkeypatch.setattr(
        audit, "entries_in", lambda page: (stalls and time.sleep(stalls.pop())) or entries.entries_in(page)
    )
    await bench.add("later", delay=600)
    taker = await bench.taker()
    await taker.recover()
    assert not stalls
    await bench.add("lost")
    restore = snapshot()
    await taker.succeed(*await taker.claim(1))
    restore()
    assert (await taker.take_over()).id == "lost"


@pytest.mark.parametrize("silent", ["@delay", "@queues"])
async def test_an_audit_waits_for_no_queue_but_those_of_ready_jobs(bench, snapshot, monkeypatch, silent):
    declare = Channel.declare

    async def declare_unless_silent(self, name, **options):
        return await (asyncio.Event().wait() if silent in name else declare(self, name, **options))

    await bench.add("lost", delay=0.2)
    restore, taker = snapshot(), await bench.taker()
    await taker.succeed(*await taker.claim(1))
    await bench.add("later", delay=600)
    monkeypatch.setattr(Channel, "declare", declare_unless_silent)
    restore()
    assert (await taker.take_over()).id == "lost"


async def test_a_scan_that_misses_a_delayed_job_does_not_put_off_the_next(bench, snapshot, monkeypatch):
    """A scan may miss keys if Redis restarts in the middle of it."""
    await bench.add("lost", delay=0.05)
    await bench.add("later", delay=600)
    restore, taker = snapshot(), await bench.taker()
    await taker.succeed(*await taker.claim(1))
    restore()
    assert await taker.finds_nothing()
    with monkeypatch.context() as patch:
        patch.setattr(
            audit, "entries_in", lambda page: entries.entries_in(each for each in page if each[0] != "s:lost")
        )
        await taker.recover()
    assert (await taker.take_over()).id == "lost"


async def test_a_backlog_in_a_later_queue_does_not_put_off_the_audit_of_an_earlier_one(bench, snapshot):
    await bench.add("lost", queue="high")
    await bench.add("first", "second", queue="low")
    restore, taker = snapshot(), await bench.taker("high", "low")
    await taker.succeed(*await taker.claim(1))
    restore()
    assert await taker.ids(1) == ["first"]
    await auntil(taker.recover)
    await auntil(lambda: is_repaired(taker))
    assert await taker.ids(1) == ["lost"]


async def test_a_queue_that_takes_no_messages_does_not_put_off_the_repair_of_another(bench, snapshot, monkeypatch):
    send = RabbitBroker.send

    async def send_unless_broken(self, messages, *, front):
        if messages[0].queue == "broken":
            raise BrokerUnavailable("It has no leader.")
        await send(self, messages, front=front)

    async def bring_back():
        with suppress(BrokerUnavailable):
            await taker.recover()
        return (await taker.consumer.exchange([], 1)).deliveries

    await bench.add("lost")
    restore, taker = snapshot(), await bench.taker("broken", "q")
    await taker.succeed(*await taker.claim(1))
    restore()
    monkeypatch.setattr(outbox, "RESEND_AFTER", 0)
    monkeypatch.setattr(RabbitBroker, "send", send_unless_broken)
    with pytest.raises(BrokerUnavailable):
        await bench.add("unsent", queue="broken")
    assert await taker.finds_nothing()
    assert [each.id for each in await auntil(bring_back)] == ["lost"]


async def test_a_queue_that_is_never_empty_gets_its_jobs_back_too(bench, snapshot):
    await bench.add("lost")
    restore, taker = snapshot(), await bench.taker()
    await taker.succeed(*await taker.claim(1))
    await bench.add("newer", "newest")
    restore()
    assert await taker.ids(1) == ["newer"]
    await auntil(lambda: is_repaired(taker))
    assert await taker.ids(2) == ["newest", "lost"]


async def test_a_job_that_runs_while_the_store_goes_back_keeps_its_outcome(bench, snapshot):
    await bench.add("job")
    restore, taker = snapshot(), await bench.taker()
    [running] = await taker.claim(1)
    restore()
    assert not (await taker.renew(running)).lost
    assert await taker.succeed(running) == []
    assert await bench.counts() == {"success": 1}


async def test_a_started_job_is_not_forgotten_while_the_rest_of_its_batch_runs_on(bench, snapshot):
    await bench.add("quick", "slow")
    taker = await bench.taker()
    quick, slow = await taker.claim(2)
    restore = snapshot()
    await taker.succeed(quick)
    await asyncio.sleep(0.1)  # The outage.
    restore()
    await taker.renew(slow)
    await taker.succeed(slow)
    again = await taker.take_over()
    assert (again.id, again.redeliveries) == ("quick", 0)


async def test_a_newer_job_with_the_id_of_a_restored_one_runs(bench, snapshot):
    await bench.add("id", data=b"1")
    restore, taker = snapshot(), await bench.taker()
    await taker.fail(*await taker.claim(1))
    await bench.broker.delete("q", ["id"])
    await bench.add("id", data=b"2")
    restore()
    assert [each.data for each in await taker.claim(1)] == [b"2"]


async def test_a_delayed_job_from_after_the_snapshot_is_not_taken_for_an_expired_one(bench, snapshot):
    bench.broker.result_ttl = 0.001
    await bench.add("first", delay=600)
    restore, taker = snapshot(), await bench.taker()
    await bench.add("delayed", delay=1)
    restore()
    await bench.add("ran")
    await bench.add("revoked", delay=600)
    await taker.succeed(*await taker.claim(1))
    await bench.jobs.revoke("q", "revoked")

    async def have_expired():
        await bench.jobs.sweep("q", 0.001)
        return not any(await bench.jobs.get("q", ["ran", "revoked"]))

    await auntil(have_expired)
    assert await taker.ids(1) == ["delayed"]


async def test_jobs_that_were_held_in_the_snapshot_run_once_more(bench, snapshot):
    line, taker = Line("t", ""), await bench.taker(lease=0.3)
    await bench.add("ended", "let out", "held")
    await taker.settle(*[Hold(each, line, 2) for each in await taker.claim(3)])
    restore = snapshot()
    await bench.broker.wake([Wake("q", line, 1, 600)])
    await taker.succeed(*await taker.claim(1))
    await bench.jobs.run_now("q", ["let out"])
    restore()
    assert sorted(await taker.ids(3)) == ["ended", "held", "let out"]
    assert await taker.finds_nothing()
    assert await bench.counts() == {"started": 3}


@pytest.mark.parametrize("broker", ["rabbitmq", "redis"])
async def test_a_line_at_a_limit_moves_on(
    make_app, rabbit_server, redis_server, store_url, snapshot, start_worker, broker
):
    url = rabbit_server.url if broker == "rabbitmq" else redis_server.url
    app, go_on = make_app(url, results=store_url, visibility_timeout=1.2), asyncio.Event()

    @app.task(max_concurrency=1)
    async def limited() -> int:
        await go_on.wait()
        return 1

    await start_worker(app, concurrency=5)
    jobs = await limited.adelay_many([()] * 3)
    await reaches(jobs[-1], "scheduled")
    restore = snapshot()
    go_on.set()
    await asyncio.gather(*(job.aget(30) for job in jobs))
    restore()
    assert await (await limited.adelay()).aget(30) == 1


@pytest.mark.parametrize(("broker", "value"), [("rabbitmq", 1), ("redis", None), ("redis", 1)])
async def test_a_workflow_ends(make_app, rabbit_server, redis_server, store_url, snapshot, start_worker, broker, value):
    url = rabbit_server.url if broker == "rabbitmq" else redis_server.url
    app = make_app(url, results=store_url, visibility_timeout=1.2)
    step = app.task(name="step")(lambda: value)
    workflow = await chain(step.si(), step.si(), step.si()).adelay()
    restore, worker = snapshot(), await start_worker(app)
    assert await workflow.aget(30) == value
    await worker.stop()
    restore()
    await start_worker(app)
    if broker == "redis" and value:
        # Redis does not run a job again that it has as a success.
        with pytest.raises(JobFailed, match="no longer has its value"):
            await workflow.aget(30)
    else:
        assert await workflow.aget(30) == value

    async def nothing_is_owed():
        return not await app.backend.jobs.follow_ups("default", 0, 10)

    await auntil(nothing_is_owed)


@pytest.mark.parametrize("store", ["goes back", "is emptied"])
async def test_held_jobs_that_the_store_has_lost_still_run(bench, snapshot, monkeypatch, store):
    monkeypatch.setattr(entries, "SPARE_DELAY", 0.25)
    line, taker = Line("t", ""), await bench.taker()
    if store == "goes back":
        await bench.add("earlier", delay=600)
    restore = snapshot()
    await bench.add("held")
    await taker.settle(Hold(*await taker.claim(1), line, 600))
    await bench.add("joined", line=line)

    async def has_outlived_a_spare_message():
        assert await taker.finds_nothing()
        stored = await bench.jobs._ledger.get("jobs-1:q", "s:held", "s:joined")
        return all(entries.read_entry(each).generation > 2 for each in stored)

    await auntil(has_outlived_a_spare_message)
    restore()
    assert sorted(await taker.ids(2)) == ["held", "joined"]


async def test_deleting_a_dead_letter_drops_no_job_that_the_store_has_lost(bench, snapshot):
    await bench.add("earlier", delay=600)
    restore, taker = snapshot(), await bench.taker()
    await bench.add("lost")
    restore()
    await bench.add("dead", delay=0.05)
    await bench.jobs.run_now("q", ["dead"])
    await taker.fail(*await taker.claim(1))
    await asyncio.sleep(0.05)  # Its first message is due as well.
    await bench.broker.delete("q", ["dead"])
    assert await taker.ids(1) == ["lost"]


async def test_ordered_jobs_that_ran_after_the_snapshot_run_again_in_order(app, snapshot):
    bench, ran = Bench(app.backend), []
    await bench.add("a", "b", "c", order_key="k")
    restore, taker = snapshot(), await bench.taker()
    await taker.succeed(*await taker.claim(1))
    running = await taker.claim(1)
    restore()
    assert await taker.succeed(*running) == ["b"]
    for _ in range(3):
        ran.append(await taker.take_over())
        await taker.succeed(ran[-1])
    assert [each.id for each in ran] == ["a", "b", "c"]
    await taker.consumer.close()
