"""The user's connection may hold the file's one write lock, and may or may not open transactions by itself."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import aiosqlite
import pytest

from bullwork import IncompatibleStore, InvalidOption, JobNotFound
from bullwork.brokers.sqlite import schema
from tests.transactions import users

AUTOCOMMIT_MODES = [{"isolation_level": None}, *([{"autocommit": True}] if sys.version_info >= (3, 12) else [])]


def is_locked(path):
    """As another process sees it, since any code in this one can drop the lock just by closing the file."""
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    return b"locked" in subprocess.run([sys.executable, "-S", "-c", script, path], capture_output=True).stderr


async def test_nothing_waits_for_the_users_own_lock_or_drops_it(shop, user):
    # The file has no tables, then is not yet in WAL mode, and at last is set up.
    for order in range(3):
        async with user.transaction():
            await user.add_order(order)
            job = await user.delay(shop.confirm, order, numbered=True, countdown=60)
            for look in (job.info, job.get, shop.app.job(job.id).get):
                with pytest.raises(JobNotFound, match="transaction"):
                    look()
            assert shop.app.queue().counts()["scheduled"] == order
            shop.app.close()
            assert is_locked(users.path_of(shop.url))
        if order == 1:
            assert job.info().state == "scheduled"
            assert shop.sql("PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("kind", ["sqlite3", "aiosqlite"])
@pytest.mark.parametrize("mode", AUTOCOMMIT_MODES, ids=str)
async def test_in_autocommit_a_call_is_stored_at_once_and_whole(shop, connect, mode):
    user = await connect(**mode)
    await user.delay(shop.confirm, 1)
    assert (user.connection.in_transaction, shop.jobs()) == (False, [1])

    shop.sql("CREATE TRIGGER refuse BEFORE INSERT ON bullwork_jobs BEGIN SELECT RAISE(ABORT, 'not today'); END")
    with pytest.raises(sqlite3.IntegrityError, match="not today"):
        await user.delay(shop.confirm, 2, dedupe_key="two")
    assert (user.connection.in_transaction, shop.sql("SELECT * FROM bullwork_dedupe")) == (False, [])


async def test_a_call_that_fails_undoes_only_itself(shop, user):
    shop.confirm.delay(1)
    shop.sql("CREATE TRIGGER refuse BEFORE INSERT ON bullwork_jobs BEGIN SELECT RAISE(ABORT, 'not today'); END")
    async with user.transaction():
        await user.add_order(2)
        with pytest.raises(sqlite3.IntegrityError, match="not today"):
            await user.delay(shop.confirm, 2, dedupe_key="two")
    assert (shop.orders(), shop.sql("SELECT * FROM bullwork_dedupe")) == ([2], [])


@pytest.mark.parametrize("kind", ["sqlite3", "sqlalchemy-session-aiosqlite"])
async def test_another_file_is_refused_untouched(shop, connect, tmp_path):
    user = await connect(f"sqlite:///{tmp_path / 'other.db'}")
    with pytest.raises(InvalidOption, match=r"other\.db, but this app's jobs are in .*shop\.db"):
        await user.delay(shop.confirm, 1)
    assert (tmp_path / "other.db").stat().st_size == 0


def test_memory_is_never_the_same_database(shop, make_app):
    with closing(sqlite3.connect(":memory:")) as connection:
        for app in (shop.app, make_app("memory://")):
            with pytest.raises(InvalidOption, match="no worker would see"):
                app.send("confirm", connection=connection)


async def test_the_same_file_by_another_name(shop, connect, tmp_path):
    (tmp_path / "link.db").symlink_to(tmp_path / "shop.db")
    user = await connect(f"sqlite:///{tmp_path / 'link.db'}")
    async with user.transaction():
        await user.delay(shop.confirm, 1)
    assert shop.jobs() == [1]


async def test_older_tables_are_upgraded_and_newer_ones_refused(shop, user):
    user.connection.executescript((Path(schema.__file__).parent / "migrations/001_tables.sql").read_text())
    user.connection.executescript("UPDATE bullwork_schema SET version = 1")
    async with user.transaction():
        await user.add_order(1)
        await user.delay(shop.confirm, 1)
    assert shop.sql("SELECT version FROM bullwork_schema") == [(schema.MIGRATIONS.latest,)]
    assert shop.jobs() == [1]

    shop.sql("UPDATE bullwork_schema SET version = 99")
    async with user.transaction():
        with pytest.raises(IncompatibleStore):
            await user.delay(shop.confirm, 2)
    assert shop.sql("SELECT count(*) FROM bullwork_jobs") == [(1,)]


@pytest.mark.parametrize("kind", ["sqlite3-begin"])
async def test_a_deferred_transaction_waits_for_another_writer(shop, user):
    """If it read first, SQLite would refuse it at once."""
    shop.confirm.delay(1)
    with closing(sqlite3.connect(users.path_of(shop.url), check_same_thread=False)) as other:
        other.execute("INSERT INTO orders VALUES (1)")
        (commit := threading.Timer(0.1, other.commit)).start()
        async with user.transaction():
            await user.delay(shop.confirm, 2)
        commit.join()
    assert shop.jobs() == [1, 2]


@pytest.mark.parametrize("kind", ["aiosqlite"])
async def test_concurrent_calls_share_one_connection(shop, user):
    async with user.transaction():
        jobs = await asyncio.gather(*(user.delay(shop.confirm, order, numbered=True) for order in range(10)))
    assert (sorted(int(job.id) - 1 for job in jobs), shop.jobs()) == ([*range(10)], [*range(10)])


async def test_a_cancelled_call_runs_nothing_after_the_rollback(shop):
    shop.confirm.delay(1)
    loop = asyncio.get_running_loop()
    async with aiosqlite.connect(users.path_of(shop.url), isolation_level=None) as connection:
        await connection.execute("BEGIN")
        await connection.set_trace_callback(lambda sql: "UPDATE" in sql and loop.call_soon_threadsafe(call.cancel))
        call = asyncio.create_task(shop.confirm.using(connection=connection).adelay(2))
        with pytest.raises(asyncio.CancelledError):
            await call
        await connection.execute("ROLLBACK")
        # This call comes after anything that is left of the cancelled one.
        await shop.confirm.using(connection=connection).adelay(3)
    assert shop.jobs() == [1, 3]
