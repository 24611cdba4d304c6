"""What is particular to the SQLite file."""

import asyncio
import contextlib
import logging
import sqlite3
import subprocess
import sys

import pytest

from bullwork import BrokerRefused, IncompatibleStore
from bullwork.brokers.sqlite import database
from bullwork.support.bridge import run_blocking
from tests.support.waiting import auntil


@pytest.fixture
def path(tmp_path):
    return tmp_path / "with space é.db"


@pytest.fixture
def app(make_app, path):
    return make_app(url=f"sqlite:///{path}")


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql).fetchall()


def test_the_file_is_in_wal_mode_synced_and_versioned(app, path):
    app.send("t")
    assert query(path, "PRAGMA journal_mode") == [("wal",)]
    assert query(path, "SELECT version FROM bullwork_schema") == [(5,)]
    writer = app.backend.broker._database
    assert run_blocking(writer.write(lambda db: db.execute("PRAGMA synchronous").fetchall())) == [(2,)]


async def test_a_newer_schema_is_refused_and_left_alone(app, path):
    await app.asend("t")
    await app.aclose()
    query(path, "UPDATE bullwork_schema SET version = 999")
    before = path.read_bytes()
    with pytest.raises(IncompatibleStore, match=r"schema version 999.*Upgrade bullwork"):
        await app.asend("t")
    with pytest.raises(IncompatibleStore):
        await app.worker().run()
    assert path.read_bytes() == before


def test_a_wrong_path_is_named_and_nothing_is_overwritten(make_app, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database " * 100)
    for path in (notes, tmp_path / "missing" / "q.db", tmp_path):
        with pytest.raises(BrokerRefused, match=f"Cannot use {path} as a SQLite database"):
            make_app(url=f"sqlite:///{path}").send("t")
    assert notes.read_text() == "not a database " * 100


def test_a_relative_path_is_fixed_when_the_app_is_made(make_app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = make_app(url="sqlite:///q.db")
    monkeypatch.chdir("/")
    app.send("t")
    assert query(tmp_path / "q.db", "SELECT task FROM bullwork_jobs") == [("t",)]


BUSY = """
import asyncio, sys
from bullwork import App
app = App(sys.argv[1], namespace=sys.argv[2])
note = app.task(name="note")(lambda n: print(n, end=" \\n", flush=True))
sys.stdin.read()
for n in range(50):
    note.delay(f"{sys.argv[3]}-{n}")
asyncio.run(app.worker(burst=True).run())
"""


def test_many_processes_create_and_share_one_file_without_a_lock_error(path, namespace):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", BUSY, f"sqlite:///{path}", namespace]
    processes = [subprocess.Popen([*command, str(n)], **pipes) for n in range(6)]
    for process in processes:
        process.stdin.close()
    printed = [word for process in processes for word in process.stdout.read().split()]
    assert [process.wait() for process in processes] == [0] * 6
    assert sorted(printed) == sorted(f"{process}-{n}" for process in range(6) for n in range(50))


async def test_an_outcome_that_cannot_be_stored_is_logged_and_saved_on_a_later_try(
    app, path, start_worker, caplog, monkeypatch
):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.05)
    runs, hog = [], sqlite3.connect(path, isolation_level=None, timeout=30)

    @app.task
    async def locks_the_file() -> int:
        runs.append(hog.execute("BEGIN IMMEDIATE"))
        return len(runs)

    job = await locks_the_file.adelay()
    with contextlib.closing(hog), caplog.at_level(logging.ERROR):
        worker = await start_worker(app)
        await auntil(lambda: "Could not settle and claim jobs" in caplog.text)
        assert ((await job.ainfo()).state, worker.is_ready) == ("started", False)
    assert await asyncio.wait_for(job.aget(), 30) == 1


def test_named_memory_stores_are_shared_and_bare_ones_are_private(make_app):
    for url, expected in (("memory://", 0), ("memory://shared", 1)):
        one, two = make_app(url=url), make_app(url=url)
        one.send("t")
        assert two.queue().counts()["pending"] == expected


def test_a_worker_in_a_thread_outlives_the_main_thread(tmp_path):
    program = """
import asyncio, threading, bullwork
app = bullwork.App()
one = app.task(name="one")(lambda: 1)

async def work():
    threading.main_thread().join()
    job = await one.adelay()
    await app.worker(burst=True).run()
    print(await job.aget(10))

app.queue().counts()
threading.Thread(target=lambda: asyncio.run(work())).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, timeout=60) == b"1\n"


@pytest.mark.parametrize("pattern", ["*.db*", "*.db"])
async def test_a_deleted_file_is_made_anew_and_not_written_to(app, make_app, path, start_worker, pattern):
    one = app.task(name="one")(lambda: 1)
    await start_worker(app, visibility_timeout=1)
    assert await (await one.adelay()).aget(10) == 1
    for file in path.parent.glob(pattern):
        file.unlink()
    job = await one.adelay()
    assert await make_app(url=f"sqlite:///{path}").job(job.id).aget(30) == 1


async def test_the_kept_count_of_results_follows_every_way_in_and_out(make_app, path):
    app = make_app(url=f"sqlite:///{path}", result_ttl=600)
    one = app.task(name="one")(lambda: 1)
    await one.adelay_many([()] * 3)
    await one.using(dedupe_key="key").adelay()
    await make_app(url=f"sqlite:///{path}", results=False).asend("one")
    await app.worker(burst=True, concurrency=10).run()
    assert (await app.queue().acounts())["success"] == 4
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM bullwork_jobs WHERE key = 1")
    assert (await app.queue().acounts())["success"] == 3
    query(path, "UPDATE bullwork_jobs SET position = position - 601")
    await app.backend.jobs.sweep("default", 600)
    assert (await app.queue().acounts())["success"] == 0


async def test_an_idle_worker_stops_without_waiting_out_an_unanswered_claim(app, path, start_worker):
    worker = await start_worker(app, reserve_timeout=0.01)
    await auntil(lambda: worker.is_ready)
    with contextlib.closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        await auntil(lambda: worker._session.pump.in_flight)
        await asyncio.wait_for(worker.stop(), database.LOCK_TIMEOUT / 2)


async def test_many_channels_are_notified_in_one_commit_and_only_if_someone_listens(app, path):
    bus = app.backend.bus
    async with bus.subscribe("1") as first, bus.subscribe("999") as last:
        await bus.notify([str(n) for n in range(1000)])
        assert (await first.get(), await last.get()) == (b"1", b"1")
    assert query(path, "SELECT count(*), count(DISTINCT sent_at) FROM bullwork_broadcasts") == [(2, 1)]
