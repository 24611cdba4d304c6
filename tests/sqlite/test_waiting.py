"""How waiters learn of commits, and calls that must not wait at all."""

import asyncio
import contextlib
import os
import sqlite3
import sys

import pytest

from bullwork.brokers.sqlite import changes
from tests.support.processes import Process
from tests.support.waiting import auntil

HOUR = 3600
needs_inotify = pytest.mark.skipif(sys.platform != "linux", reason="other systems poll")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "q.db"


@pytest.fixture
def app(make_app, path):
    app = make_app(url=f"sqlite:///{path}")
    app.send("first")
    return app


@pytest.fixture
def other(app, make_app, path):
    """It shares only the file with `app`, as another process would."""
    return make_app(url=f"sqlite:///{path}")


@contextlib.asynccontextmanager
async def must_notice_a_commit(app):
    database = app.backend.broker._database
    version = database.version()
    with database.watching() as next_version:
        waiting = asyncio.create_task(next_version(version, HOUR))
        await asyncio.sleep(0)
        yield
        assert await asyncio.wait_for(waiting, 30) != version


@needs_inotify
async def test_a_commit_wakes_another_process_without_a_poll(app, other, monkeypatch):
    monkeypatch.setattr(changes, "_POLL_INTERVAL", HOUR)
    monkeypatch.setattr(changes, "_LONGEST_POLL_INTERVAL", HOUR)
    for _ in range(3):
        async with must_notice_a_commit(app):
            other.send("second")
    with contextlib.closing(sqlite3.connect(app.backend.broker._database.path, isolation_level=None)) as db:
        async with must_notice_a_commit(app):
            other.send("third", connection=db)


@needs_inotify
async def test_a_waiter_keeps_looking_often_until_a_users_transaction_commits(app, other, path, monkeypatch):
    monkeypatch.setattr(changes, "_LONGEST_POLL_INTERVAL", HOUR)
    commits, timeouts = app.backend.broker._database.commits, []
    wait = commits.wait
    monkeypatch.setattr(commits, "wait", lambda *args: timeouts.append(args[1]) or wait(*args))
    with contextlib.closing(sqlite3.connect(path)) as db:
        async with must_notice_a_commit(app):
            other.send("second", connection=db)
            await auntil(lambda: len(timeouts) > 5)
            db.commit()
    assert set(timeouts[1:]) == {changes._POLL_INTERVAL}


@pytest.mark.parametrize("limit", ["no inotify", "too many wakes"])
async def test_otherwise_a_waiter_polls(app, other, monkeypatch, limit):
    monkeypatch.setattr(changes, "_LONGEST_POLL_INTERVAL", HOUR)
    monkeypatch.setattr(changes, *(("_inotify", lambda: None) if limit == "no inotify" else ("_MOST_WAKES", 0)))
    async with must_notice_a_commit(app):
        other.send("second")


@needs_inotify
@pytest.mark.parametrize("call", ["inotify_init1", "inotify_add_watch"])
async def test_a_waiter_polls_when_inotify_has_run_out(app, other, monkeypatch, call):
    monkeypatch.setattr(changes, "_LONGEST_POLL_INTERVAL", HOUR)
    monkeypatch.setattr(changes, "_spare_descriptors", [])
    monkeypatch.setattr(changes._inotify(), call, lambda *args: -1)
    async with must_notice_a_commit(app):
        other.send("second")
    assert -1 not in changes._spare_descriptors
    changes._close_inherited()


async def test_a_commit_that_touches_nothing_is_noticed_too(app, path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        async with must_notice_a_commit(app):
            db.execute("UPDATE bullwork_queues SET paused = 1")


@needs_inotify
def test_waits_share_their_descriptors(app, monkeypatch):
    monkeypatch.setattr(changes, "_spare_descriptors", [])
    used = set()
    for _ in range(3):
        with changes._watching(app.backend.broker._database.path) as descriptor:
            used.add(descriptor)
    assert changes._spare_descriptors == list(used)
    os.close(*used)


@needs_inotify
def test_a_burst_of_waits_gives_its_descriptors_back(app, monkeypatch):
    monkeypatch.setattr(changes, "_spare_descriptors", [])
    with contextlib.ExitStack() as waits:
        used = [waits.enter_context(changes._watching(app.backend.broker._database.path)) for _ in range(6)]
    kept = [each for each in used if "inotify" in os.path.realpath(f"/proc/self/fd/{each}")]
    assert sorted(changes._spare_descriptors) == sorted(kept)
    assert len(kept) == 2
    changes._close_inherited()


SIGNAL_IN_A_TRANSACTION = """
import signal, sys, bullwork
from bullwork.support.bridge import run_blocking

app = bullwork.App(sys.argv[1])
job, database = app.send("t"), app.backend.broker._database

def handler(*_):
    for call in (job.get, lambda: job.get(3600), lambda: app.get_many([job]), app.job(job.id).get):
        try:
            call()
        except bullwork.BrokerUnavailable as error:
            print("refused" if "set a flag" in str(error) else error)
    app.close()

signal.signal(signal.SIGUSR1, handler)
for transact in (database.read, database.write):
    run_blocking(transact(lambda db: signal.raise_signal(signal.SIGUSR1)))
print(job.info().state)
"""


@pytest.mark.parametrize("in_memory", [False, True], ids=["file", "memory"])
def test_a_signal_handler_that_would_wait_for_the_transaction_it_interrupted_is_refused(path, in_memory):
    url = "memory://" if in_memory else f"sqlite:///{path}"
    with Process(sys.executable, "-c", SIGNAL_IN_A_TRANSACTION, url) as process:
        assert (process.wait(60), process.output.split()) == (0, ["refused"] * 8 + ["pending"])
