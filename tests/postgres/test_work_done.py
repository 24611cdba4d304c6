"""What a call costs the server, in pages touched, which a busy machine does not change."""

import time
from contextlib import contextmanager
from statistics import median

import psycopg
import pytest

from bullwork.model.message import State
from bullwork.model.transitions import Finish
from bullwork.support.bridge import on_io_loop
from tests.support.postgres import run_sql
from tests.support.servers import PostgresServer
from tests.support.waiting import auntil

BATCH = 100
BACKLOG = 30_000


@pytest.fixture(scope="module")
def postgres_server():
    with PostgresServer(shared_preload_libraries="pg_stat_statements", autovacuum="off") as server:
        server.sql("CREATE EXTENSION pg_stat_statements")
        yield server


@pytest.fixture
def pages(postgres_server):
    """`await pages(call)` gives the pages that it touched, and its result."""
    query = """
        SELECT coalesce(sum(shared_blks_hit + shared_blks_read), 0)::bigint FROM pg_stat_statements(false)
        WHERE dbid <> %s"""
    with psycopg.connect(postgres_server.url, autocommit=True) as meter:
        own = meter.execute("SELECT oid FROM pg_database WHERE datname = current_database()").fetchone()

        async def measure(call):
            [before] = meter.execute(query, own).fetchone()
            result = await call
            return meter.execute(query, own).fetchone()[0] - before, result

        yield measure


@contextmanager
def old_snapshot(url):
    """While it is held, no row that dies can be cleared away."""
    with psycopg.connect(url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        yield


@pytest.fixture
def floors_in_use(monkeypatch):
    """As once reading from the head is slow, which would take more jobs the faster the machine is."""
    monkeypatch.setattr("bullwork.brokers.postgres.floors.SLOW", 0)
    monkeypatch.setattr("bullwork.brokers.postgres.floors.PROBE_SHARE", 1e-9)


async def load(bench, count, prefix="job", **options):
    for first in range(0, count, 5000):
        await bench.add(*(f"{prefix}{number}" for number in range(first, min(first + 5000, count))), **options)


async def drain(taker, pages, count):
    """Settles and claims as a worker does. Returns the pages that each exchange touched."""
    costs, held = [], []
    while count or held:
        outcomes, want = [Finish(message, State.SUCCESS, b"1") for message in held], min(BATCH, count)
        cost, exchange = await pages(taker.consumer.exchange(outcomes, want))
        held = exchange.deliveries
        assert len(held) == want or (exchange.more and len(held) < want)
        assert not exchange.refused
        count -= len(held)
        costs.append(cost)
    return costs


async def other_calls(bench, taker, pages, name):
    """The pages touched by each call that is about one job or none."""
    broker, jobs = bench.broker, bench.jobs
    costs = {}

    async def measure(what, call):
        costs[what], result = await pages(on_io_loop(call))
        return result

    await measure("enqueue", bench.add(f"{name}-first", lifo=True, priority=1, dedupe_key=name))
    await measure("delay", bench.add(f"{name}-later", delay=3600))
    costs["claim"], [message] = await pages(taker.claim(1))
    await measure("renew", taker.consumer.renew([message]))
    await measure("renew for a holder", broker.reset_leases(["q"], taker.holder, 600))
    await measure("recover", taker.consumer.recover(0))
    costs["fail"], _ = await pages(taker.fail(message))
    await measure("get", jobs.get("q", [message.id]))
    await measure("logs", jobs.logs("q", message.id))
    await measure("dead letters", broker.dead_letters("q", None, 1))
    await measure("delete", broker.delete("q", [message.id]))
    await measure("follow-ups", jobs.follow_ups("q", 0, 10))
    await measure("sweep", jobs.sweep("q", 3600))
    for state in State:
        await measure(f"first that is {state}", jobs.page("q", state, None, 1))
    await measure("run now", jobs.run_now("q", [f"{name}-later"]))
    await measure("revoke", jobs.revoke("q", f"{name}-later"))
    return costs


async def test_tables_that_were_analysed_while_empty_are_never_scanned(bench, pages, postgres_url):
    taker = await bench.taker(lease=600, concurrency=BATCH)
    run_sql(postgres_url, "VACUUM ANALYZE")
    # A session settles on its plans after five calls.
    for round in range(7):
        await other_calls(bench, taker, pages, f"warm{round}")
    await load(bench, 5 * BATCH, "few")
    usual = median(await drain(taker, pages, 5 * BATCH))

    await load(bench, BACKLOG // 3, "delayed", delay=3600)
    await load(bench, BACKLOG)
    assert median(await drain(taker, pages, BACKLOG // 3)) < 2 * usual
    await on_io_loop(bench.jobs.sweep("q", 3600))
    run_sql(postgres_url, "VACUUM")
    # Each table now has several hundred pages.
    assert {what: cost for what, cost in (await other_calls(bench, taker, pages, "full")).items() if cost > 150} == {}


async def test_idle_queues_cost_a_claim_nothing(bench, pages, monkeypatch):
    for module in ("queue_list", "floors"):
        monkeypatch.setattr(f"bullwork.brokers.postgres.{module}.SLOW", 3600)
    costs = []
    for count in (1, 1000):
        taker = await bench.taker(*(f"q{number}" for number in range(count)))
        for _ in range(2):
            await bench.add(f"job{count}-{len(costs)}", queue=f"q{count - 1}")
            cost, [message] = await pages(taker.claim(1))
            await taker.consumer.exchange([Finish(message, State.SUCCESS)], 0)
            costs.append(cost)
    # A session's first claim also reads the catalog.
    assert costs[3] < costs[1] + 20


@pytest.mark.usefixtures("floors_in_use")
async def test_a_claim_does_not_wade_through_the_jobs_that_an_old_snapshot_keeps(bench, pages, postgres_url):
    await load(bench, BACKLOG)
    taker = await bench.taker(lease=600, concurrency=BATCH)
    with old_snapshot(postgres_url):
        costs = await drain(taker, pages, BACKLOG)
    assert median(costs[-40:]) < 1.2 * median(costs[:40])


@pytest.mark.usefixtures("floors_in_use")
@pytest.mark.parametrize("cause", ["committed late", "locked", "more urgent", "sent to the front"])
async def test_no_job_is_passed_over_for_more_than_a_second(bench, app, postgres_url, cause):
    """Claims go on from the last position, and each of these jobs lies behind it."""
    taker = await bench.taker(lease=600)
    with old_snapshot(postgres_url), psycopg.connect(postgres_url) as other:
        if cause == "committed late":
            other.execute("SELECT bullwork.enqueue('t', queue => 'q', namespace => %s, id => 'x')", [app.namespace])
        elif cause == "locked":
            await bench.add("x")
            other.execute("SELECT FROM bullwork.active FOR UPDATE")
        await load(bench, 500)
        for _ in range(4):
            assert "x" not in await taker.ids(10)
            time.sleep(0.1)  # A floor follows the claims at a distance.
        other.commit()
        if cause in ("more urgent", "sent to the front"):
            await bench.add("x", **{"priority": 1} if cause == "more urgent" else {"lifo": True})
        # Timed from the end of the first claim to the start of the last, so that a stalled machine cannot fail it.
        deadline = None
        while (began := time.monotonic()) and await taker.ids(1) != ["x"]:
            deadline = deadline or time.monotonic() + 0.9
            assert began < deadline
            time.sleep(0.01)


@pytest.mark.usefixtures("floors_in_use")
async def test_an_idle_worker_and_recovery_do_not_keep_reading_what_an_old_snapshot_keeps(
    bench, pages, postgres_url, monkeypatch
):
    for module in ("consumer", "waiting"):
        monkeypatch.setattr(f"bullwork.brokers.postgres.{module}.MANY_ENTRIES", 1000)
    monkeypatch.setattr("bullwork.brokers.postgres.waiting.PROBE_SHARE", 1e-9)

    async def idle_round_is_cheap():
        async def idle_round():
            await idle.consumer.wait(0.05)
            assert not (await idle.consumer.exchange([], 1)).deliveries
            await idle.recover()

        return (await pages(idle_round()))[0] < 50

    await load(bench, 5000)
    with old_snapshot(postgres_url):
        await drain(await bench.taker(lease=600), pages, 5000)
        idle = await bench.taker(lease=600)
        assert not await idle_round_is_cheap()
        await auntil(idle_round_is_cheap)
        await bench.add("new")
        assert await idle.ids(1) == ["new"]
