"""What cannot work is refused with its fix, and stores nothing."""

import sqlite3
import subprocess
import sys

import pytest
import sqlalchemy
from sqlalchemy import orm

from bullwork import InvalidArguments, InvalidOption, Unsupported
from bullwork.testing import Sandbox
from tests.transactions import users

CLOSABLE = [kind for kind in users.KINDS if not kind.startswith(("sqlalchemy-session", "sqlalchemy-scoped"))]


@pytest.mark.parametrize("kind", CLOSABLE)
async def test_a_closed_connection(shop, kind):
    async with users.entered(users.KINDS[kind](shop.url)) as user:
        pass
    with pytest.raises(InvalidOption, match="connection is closed"):
        await user.delay(shop.confirm, 1)


def test_things_that_are_near_a_connection(shop, user):
    engine = sqlalchemy.create_engine(shop.url)
    with engine.connect() as connection:
        for given, fix in [
            (user.connection.cursor(), "that the cursor belongs to"),
            (engine, "hands out connections"),
            (engine.pool, "hands out connections"),
            (orm.sessionmaker(engine), "hands out connections"),
            (connection.begin(), "that the transaction runs on"),
            (engine.begin(), "enter it first"),
            (orm.Session(), "no engine of its own"),
            ("postgresql://shop:secret@db/shop", "Pass an open connection"),
            (False, "Pass an open connection"),
        ]:
            with pytest.raises(InvalidOption, match=fix) as refusal:
                shop.confirm.using(connection=given).delay(1)
            assert "secret" not in str(refusal.value)
    engine.dispose()
    assert shop.jobs() == []


def test_an_invalid_call_runs_no_sql(shop, user):
    user.connection.set_trace_callback((statements := []).append)
    task = shop.confirm.using(connection=user.connection)
    for call in [
        lambda: task.delay("one"),
        lambda: task.delay_many([(1,), ("two",)]),
        lambda: task.using(id="one").delay_many([(1,), (2,)]),
        lambda: task.using(countdown="soon").delay(1),
        lambda: task.using(bull={"attempts": 2}).delay(1),
    ]:
        with pytest.raises((InvalidArguments, InvalidOption, Unsupported)):
            call()
    assert (task.delay_many([]), statements) == ([], [])


@pytest.mark.parametrize("setup", ["redis", "split"], indirect=True)
def test_other_brokers_refuse_also_in_a_sandbox(make_app, setup, user):
    app = make_app(**setup)
    with pytest.raises(Unsupported, match="enqueue after the commit"):
        app.send("confirm", connection=user.connection)
    with Sandbox(app), pytest.raises(Unsupported, match="enqueue after the commit"):
        app.send("confirm", connection=user.connection)


def test_a_separate_store_refuses(make_app, shop, user):
    with pytest.raises(Unsupported, match="as broker and store"):
        make_app(shop.url, results="memory://").send("confirm", connection=user.connection)


def test_a_schedule_refuses_a_connection(shop, user):
    with pytest.raises(InvalidOption, match="outlives any transaction"):
        shop.app.schedule("nightly", shop.confirm.using(connection=user.connection).s(1), every=60)


def test_a_sandbox_records_the_job_and_leaves_the_connection_alone(shop):
    connection = sqlite3.connect(":memory:")
    connection.set_trace_callback((statements := []).append)
    with Sandbox(shop.app) as sandbox:
        shop.confirm.using(connection=connection).delay(1)
        assert [job.value for job in sandbox.drain()] == [1]
        with pytest.raises(InvalidOption, match="cursor"):
            shop.confirm.using(connection=connection.cursor()).delay(1)
    connection.close()
    assert statements == []


def test_no_library_is_imported_for_another_one(tmp_path):
    script = """
import sqlite3, sys, bullwork
bullwork.App("sqlite:///shop.db").send("confirm", connection=sqlite3.connect("shop.db"))
assert not {"psycopg", "psycopg2", "asyncpg", "aiosqlite", "sqlalchemy", "django"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
