"""Nothing is lost when a process drops SQLite's POSIX locks, which it does by closing any descriptor of the file."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys

import psutil
import pytest

from bullwork import BrokerUnavailable
from bullwork.brokers.sqlite import database, locks
from bullwork.support.bridge import run_blocking
from tests.support.processes import Process

needs_ofd_locks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's OFD locks promise this")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "bullwork.db"


@pytest.fixture
def app(make_app, path):
    app = make_app(url=f"sqlite:///{path}", namespace="n")
    app.send("first")
    return app


def drop_posix_locks(path):
    for file in path.parent.iterdir():
        file.read_bytes()


def plain_sqlite(path, *statements):
    """Runs them in another process, which knows nothing of bullwork. Returns the last one's rows, or the error."""
    program = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
try:
    print([db.execute(each).fetchall() for each in sys.argv[2:]][-1])
except sqlite3.Error as error:
    print(error)
db.close()
"""
    return subprocess.check_output([sys.executable, "-ISc", program, path, *statements], text=True, timeout=60).strip()


def stored(path):
    assert plain_sqlite(path, "PRAGMA integrity_check") == "[('ok',)]"
    return int(plain_sqlite(path, "SELECT count(*) FROM bullwork_jobs").strip("[(,)]"))


def program(path, code):
    start = f"import os, signal, time, bullwork\npath = {str(path)!r}\n"
    start += "app = bullwork.App('sqlite:///' + path, namespace='n')\n"
    return Process(sys.executable, "-uc", start + code)


def run(path, code):
    with program(path, code) as process:
        assert (process.wait(60), process.output) == (0, "")


def store(app):
    return app.backend.broker._database


@pytest.mark.parametrize("ofd", [True, False], ids=["as on this system", "as without OFD locks"])
async def test_a_handler_backs_up_the_folder_and_every_job_is_kept(make_app, path, tmp_path, monkeypatch, ofd):
    monkeypatch.setattr(locks, "HAS_OFD_LOCKS", ofd and locks.HAS_OFD_LOCKS)
    app, second = (make_app(url=f"sqlite:///{path}", namespace="n") for _ in range(2))
    second.queue().counts()

    @app.task
    def back_up():
        shutil.copytree(path.parent, tmp_path / "backup")
        for _ in range(3):
            run(path, "app.send('theirs', queue='later')")
        for each in (app, second, app):
            each.send("ours", queue="later")

    job = await back_up.adelay()
    await app.worker(burst=True, queues=["default"]).run()
    await job.aget(0)
    assert stored(path) == 7
    app.close(), second.close()
    assert (os.listdir(path.parent), stored(path)) == (["bullwork.db"], 7)


@needs_ofd_locks
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_the_wal_and_its_index_stay_whichever_file_was_opened(app, path, suffix):
    open(f"{path}{suffix}", "rb").close()
    # A process that took itself for the first would empty the index, and with it these bytes past its end.
    size = os.path.getsize(f"{path}-shm") + 32768
    os.truncate(f"{path}-shm", size)
    assert stored(path) == 1
    assert os.path.getsize(f"{path}-shm") == size
    app.send("second")
    assert stored(path) == 2


@needs_ofd_locks
def test_nobody_else_writes_in_the_middle_of_a_write(app, path):
    def work(db):
        db.execute("UPDATE bullwork_queues SET last_number = 1")
        drop_posix_locks(path)
        return plain_sqlite(path, "UPDATE bullwork_queues SET paused = 1")

    assert run_blocking(store(app).write(work)) == "database is locked"
    assert plain_sqlite(path, "UPDATE bullwork_queues SET paused = 1 RETURNING last_number") == "[(1,)]"


@needs_ofd_locks
def test_a_commit_that_slips_in_as_a_write_begins_is_not_overwritten(app, path, monkeypatch):
    share = locks._share_posix_lock

    def share_late(*arguments):
        monkeypatch.setattr(locks, "_share_posix_lock", share)
        drop_posix_locks(path)
        assert plain_sqlite(path, "UPDATE bullwork_queues SET last_number = 41") == "[]"
        return share(*arguments)

    monkeypatch.setattr(locks, "_share_posix_lock", share_late)
    assert run_blocking(app.backend.broker.take_numbers("default", 1)) == 42


@needs_ofd_locks
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_read_keeps_its_snapshot_through_checkpoints(app, path, checkpointed):
    if checkpointed:
        plain_sqlite(path, "PRAGMA wal_checkpoint")

    def work(db):
        db.execute("SELECT * FROM bullwork_queues").fetchall()
        drop_posix_locks(path)
        plain_sqlite(path, *["UPDATE bullwork_jobs SET task = task || '!'", "PRAGMA wal_checkpoint(TRUNCATE)"] * 2)
        return db.execute("SELECT task FROM bullwork_jobs").fetchall()

    assert run_blocking(store(app).read(work)) == [("first",)]
    assert plain_sqlite(path, "PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]"


@needs_ofd_locks
def test_no_writer_can_start_the_wal_again_until_a_commit_has_checkpointed(app, path, monkeypatch):
    end_write, seen = locks.FileLocks.end_write, []

    def look_first(self):
        seen.append((path.stat().st_size > 5_000_000, plain_sqlite(path, "BEGIN IMMEDIATE")))
        end_write(self)

    monkeypatch.setattr(locks.FileLocks, "end_write", look_first)
    run_blocking(store(app).write(lambda db: db.execute("UPDATE bullwork_jobs SET data = zeroblob(5000000)").rowcount))
    assert seen == [(True, "database is locked")]


@pytest.mark.parametrize("dropped", [False, True])
def test_closing_an_app_leaves_the_users_own_connection_its_locks(app, path, dropped):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as own:
        own.execute("CREATE TABLE notes (text)")
        if dropped:
            drop_posix_locks(path)
        app.close()
        assert stored(path) == 1
        own.execute("INSERT INTO notes VALUES ('kept')")
        assert plain_sqlite(path, "SELECT * FROM notes") == "[('kept',)]"
    assert os.listdir(path.parent) == ["bullwork.db"]


def test_waiting_for_the_users_transaction_on_a_file_without_a_wal_leaves_it_locked(make_app, path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.05)
    app = make_app(url=f"sqlite:///{path}")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as own:
        own.execute("BEGIN IMMEDIATE")
        own.execute("CREATE TABLE notes (text)")
        with pytest.raises(BrokerUnavailable, match="locked"):
            app.send("t")
        assert plain_sqlite(path, "BEGIN IMMEDIATE") == "database is locked"
        own.execute("COMMIT")
    app.send("t")
    assert stored(path) == 1


def test_descriptors_are_used_again_and_closed_with_the_last_app(app, make_app, path):
    def count():
        return sum(file.path.startswith(str(path)) for file in psutil.Process().open_files())

    other, counts = make_app(url=f"sqlite:///{path}"), []
    for _ in range(5):
        other.send("t")
        other.close()
        counts.append(count())
    assert len(set(counts)) == 1
    app.close()
    assert count() == 0


async def test_nothing_polls_the_file_once_the_last_wait_has_ended(app):
    before = asyncio.all_tasks()
    with app.backend.jobs.watch("default", "a"):
        [poller] = asyncio.all_tasks() - before
        await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert poller.done()


def test_a_link_to_the_file_shares_its_locks(app, make_app, path, tmp_path):
    (tmp_path / "link.db").symlink_to(path)
    make_app(url=f"sqlite:///{tmp_path / 'link.db'}").send("second")
    assert stored(path) == 2


STOP_IN_A_WRITE = """
app.send('before the fork')
if os.fork() == 0:
    time.sleep(600)

def work(db):
    db.execute('DELETE FROM bullwork_jobs')
    print('writing')
    os.kill(os.getpid(), signal.SIGSTOP)

bullwork.support.bridge.run_blocking(app.backend.broker._database.write(work))
"""


def test_a_frozen_writer_stops_only_writes_and_its_child_keeps_no_lock_after_its_death(app, path, monkeypatch):
    with program(path, STOP_IN_A_WRITE) as frozen:
        frozen.wait_for_output("writing")
        app.close()
        assert app.queue().counts()["pending"] == 2
        with monkeypatch.context() as patch, pytest.raises(BrokerUnavailable, match="may be frozen"):
            patch.setattr(database, "LOCK_TIMEOUT", 0.05)
            app.send("refused")
        [child] = frozen.children()
        frozen.signal(signal.SIGKILL)
        frozen.wait()
        app.send("third")
        app.close()
        assert (child.is_running(), os.listdir(path.parent), stored(path)) == (True, ["bullwork.db"], 3)


def test_the_lone_file_holds_every_job_once_the_program_has_ended(path):
    run(path, "app.send('t')\nstream = app.events().__enter__()\nopen(path).close()\napp.send('t')")
    assert (os.listdir(path.parent), stored(path)) == (["bullwork.db"], 2)


COPY_AND_SEND = """
import threading

def copy():
    while True:
        for suffix in ('', '-shm'):
            try:
                open(path + suffix).close()
            except OSError:
                pass
        time.sleep(0.0002)

threading.Thread(target=copy, daemon=True).start()
for n in range(150):
    assert app.send('t', 'x' * 30_000).info().state == 'pending'
    if n % 50 == 0:
        app.close()
"""


@needs_ofd_locks
def test_processes_that_keep_dropping_their_locks_store_every_job(path):
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(program(path, COPY_AND_SEND)) for _ in range(3)]
        assert [(process.wait(120), process.output) for process in processes] == [(0, "")] * 3
    assert stored(path) == 450


KILLED_WITHOUT_A_WAL = """
import sqlite3
own = sqlite3.connect(path)
own.executescript("CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept'); PRAGMA cache_size=1")
own.execute("UPDATE notes SET text = zeroblob(1000000)")
os._exit(0)
"""


def test_a_rollback_journal_that_a_killed_process_left_is_rolled_back(make_app, path, monkeypatch):
    """Bullwork leaves one too, if it is killed as it puts a new file in WAL mode."""
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 1)
    run(path, KILLED_WITHOUT_A_WAL)
    assert os.path.getsize(f"{path}-journal")
    make_app(url=f"sqlite:///{path}").send("t")
    assert (stored(path), plain_sqlite(path, "SELECT * FROM notes")) == (1, "[('kept',)]")


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize("call", ["send", "close"])
def test_an_interrupt_after_any_call_into_the_system_leaves_no_lock_behind(app, make_app, path, monkeypatch, call):
    """Ctrl-C and a thread's time limit both arrive as such a call returns."""
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.5)
    other = make_app(url=f"sqlite:///{path}", namespace="n")

    def interrupt(frame, event, function):
        nonlocal left
        if event == "c_return" and function.__name__ in ("fcntl", "flock", "lockf", "pread", "execute", "close"):
            left -= 1
            if left == 0:
                raise Interrupt

    for calls in itertools.count(1):
        app.send("t")
        left = calls
        with contextlib.suppress(Interrupt):
            sys.setprofile(interrupt)
            try:
                app.send("t") if call == "send" else store(app).close()
            finally:
                sys.setprofile(None)
        other.send("t")
        other.close()
        if left > 0:
            break
    assert calls > 5
