"""How long the file keeps finished jobs, and how much one transaction takes on."""

import contextlib
import sqlite3

import pytest

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.sqlite import bus, database
from bullwork.model.message import State
from tests.conformance.conftest import Bench
from tests.support.waiting import auntil


@pytest.fixture
def make_bench(make_app, tmp_path):
    return lambda ttl=600: Bench(make_app(url=f"sqlite:///{tmp_path / 'q.db'}", result_ttl=ttl).backend)


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "q.db", isolation_level=None, timeout=30)) as db:
        yield db


async def revoked(bench, id, **options):
    await bench.add(id, **options)
    await bench.jobs.revoke("q", id)


async def test_a_job_that_ended_under_version_1_lasts_for_the_longest_ttl_of_its_workers(make_bench, db):
    short = make_bench(1)
    for id, age in (("old", 700), ("recent", 500)):
        await revoked(short, id)
        db.execute("UPDATE bullwork_jobs SET rank = 0, position = position - ? WHERE id = ?", (age, id))
    await short.jobs.sweep("q", 800)
    assert await short.state("old") == "revoked"
    await make_bench(600).taker()
    await short.taker()
    await short.jobs.sweep("q", 1)
    assert (await short.record("old"), await short.state("recent")) == (None, "revoked")


async def test_jobs_with_different_promises_are_listed_newest_first(make_bench):
    benches = [make_bench(ttl) for ttl in (600, 60, 6000)]
    for n, id in enumerate("abcdefg"):
        await revoked(benches[n % 3], id)
    listed, cursor = [], None
    while cursor or not listed:
        page = await benches[0].jobs.page("q", State.REVOKED, cursor, 2)
        listed, cursor = listed + [record.message.id for record in page.items], page.cursor
    assert listed == list("gfedcba")


async def test_an_idle_sweep_and_a_subscription_do_not_need_the_write_lock(make_app, tmp_path, db, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.05)
    monkeypatch.setattr(bus, "_LONGEST_WAIT_TO_REGISTER", 0.01)
    backend = make_app(url=f"sqlite:///{tmp_path / 'q.db'}").backend
    bench = Bench(backend)
    await revoked(bench, "kept")
    db.execute("BEGIN IMMEDIATE")
    assert await bench.jobs.sweep("q", 0) is False
    async with backend.bus.subscribe("news") as inbox:
        db.execute("COMMIT")
        await auntil(lambda: backend.bus.has_listeners("news"))
        await backend.bus.publish("news", b"late")
        assert await inbox.get() == b"late"


@pytest.mark.parametrize("call", ["run_now", "revoke_many", "purge", "sweep"])
async def test_large_jobs_are_changed_a_few_at_a_time(make_bench, db, call):
    bench, ids = make_bench(), list("abcde")
    for id in ids:
        await bench.add(id, data=b"0" * (MAX_BATCH_BYTES // 2), delay=600)
    commits = bench.broker._database.commits
    if call == "sweep":
        await bench.jobs.revoke_many("q", ids)
        db.execute("UPDATE bullwork_jobs SET position = 0")
    before = commits.count
    if call == "run_now":
        assert await bench.jobs.run_now("q", ids) == 5
        assert db.execute("SELECT id FROM bullwork_jobs ORDER BY position").fetchall() == [(id,) for id in ids]
    elif call == "revoke_many":
        assert await bench.jobs.revoke_many("q", ["missing", *ids]) == [None] + [State.SCHEDULED] * 5
    elif call == "purge":
        assert await bench.broker.purge("q") == 5
    else:
        assert [await bench.jobs.sweep("q", 600) for _ in range(3)] == [True, True, False]
    assert commits.count - before == 3
