"""Making the tables, and using them, under the roles and habits of real databases."""

import contextlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from bullwork import BrokerRefused, IncompatibleStore
from bullwork.brokers.postgres import schema
from tests.postgres.tour import tour
from tests.support.postgres import database_of, run_sql
from tests.support.processes import run_cli
from tests.support.servers import PostgresServer
from tests.support.waiting import until

# Forks, so that twenty processes cost one import and start in the same instant.
CROWD = """
import multiprocessing, sys
import bullwork.brokers.postgres
from bullwork import App

def enqueue(number):
    app = App(sys.argv[1])
    together.wait()
    app.send("t", {"number": number})

forks = multiprocessing.get_context("fork")
together = forks.Barrier(20)
processes = [forks.Process(target=enqueue, args=[number]) for number in range(20)]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
"""


def test_twenty_processes_start_on_an_empty_database(own_server, make_app):
    subprocess.run([sys.executable, "-c", CROWD, own_server.url], check=True, timeout=150)
    assert make_app(own_server.url, namespace="bull").queue().counts()["pending"] == 20
    # A retry would hide a deadlock or a clash from the processes, but not from the log.
    assert not re.search("ERROR:  (?!canceling statement due to lock timeout)", own_server.output)


def test_a_migration_that_meets_an_open_transaction_lets_enqueues_pass(own_server, make_app, monkeypatch):
    app, enqueue = make_app(own_server.url, namespace="bull"), "SELECT bullwork.enqueue('t')"
    app.send("t", {})
    migrations = schema.MIGRATIONS
    monkeypatch.setattr(migrations, "scripts", [*migrations.scripts, "ALTER TABLE bullwork.jobs ADD later integer;\n"])
    monkeypatch.setattr(migrations, "latest", migrations.latest + 1)
    with ThreadPoolExecutor(2) as threads, psycopg.connect(own_server.url) as unhurried:
        unhurried.execute(enqueue)
        newer = [threads.submit(make_app(own_server.url, namespace="bull").send, "t", {}) for _ in range(2)]
        for _ in range(3):
            until(lambda: own_server.sql("SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND NOT granted"))
            own_server.sql(enqueue)
            app.send("t", {})
        assert not any(each.done() for each in newer)
        unhurried.commit()
        for each in newer:
            each.result(60)
    assert own_server.sql("SELECT count(*), count(later) FROM bullwork.jobs") == [(10, 0)]
    assert app.queue().counts()["pending"] == 10
    assert "deadlock detected" not in own_server.output


async def test_a_release_that_only_corrects_functions_runs_beside_the_one_before(
    app, postgres_url, make_app, start_worker, monkeypatch
):
    @app.task
    async def answer() -> int:
        return 42

    await start_worker(app)
    assert await (await answer.adelay()).aget(60) == 42
    with monkeypatch.context() as newer:
        newer.setattr(schema, "REVISION", schema.REVISION + 1)
        newer.setattr(schema, "_FUNCTIONS", schema._FUNCTIONS.replace("must have 1 to 200", "needs 1 to 200"))
        await make_app(postgres_url).asend("t", {}, queue="other")
    assert await (await answer.adelay()).aget(60) == 42
    await make_app(postgres_url).backend.migrate()
    run_sql(postgres_url, app.backend.migration_sql())
    with pytest.raises(psycopg.Error, match="needs 1 to 200"):
        run_sql(postgres_url, "SELECT bullwork.enqueue('')")


def test_a_newer_schema_is_refused_and_left_untouched(app, postgres_server, postgres_url, make_app):
    def dump():
        text = subprocess.check_output([postgres_server.programs / "pg_dump", postgres_url], text=True)
        # Such lines have a random key.
        return [line for line in text.splitlines() if not line.startswith("\\") or line == "\\."]

    app.send("t", {})
    app.close()
    run_sql(postgres_url, "UPDATE bullwork.schema_version SET version = version + 1")
    before = dump()
    with pytest.raises(IncompatibleStore, match="Upgrade bullwork"):
        make_app(postgres_url).send("t", {})
    with pytest.raises(psycopg.Error, match="Upgrade bullwork"):
        run_sql(postgres_url, app.backend.migration_sql())
    refused = run_cli("migrate", "--url", postgres_url)
    assert refused.returncode != 0
    assert "Upgrade bullwork" in " ".join(refused.stderr.split())
    assert dump() == before


async def test_a_role_that_may_not_create(postgres_server, postgres_url, make_app, start_worker):
    role, url = postgres_server.new_role(postgres_url)
    with pytest.raises(BrokerRefused, match="bullwork migrate") as refused:
        await make_app(url).asend("t", {})
    assert "secret" not in str(refused.value)

    script = run_cli("migrate", "--url", url, "--sql").stdout
    psql = [postgres_server.programs / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", postgres_url]
    subprocess.run(psql, input=script, text=True, check=True)
    with pytest.raises(BrokerRefused, match="Grant"):
        await make_app(url).asend("t", {})

    run_sql(postgres_url, f"GRANT USAGE ON SCHEMA bullwork TO {role}")
    run_sql(postgres_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA bullwork TO {role}")
    run_sql(postgres_url, f"GRANT USAGE, SELECT ON ALL SEQUENCES IN SCHEMA bullwork TO {role}")
    await tour(make_app(url), start_worker)


def test_a_role_that_was_given_only_an_empty_schema_makes_its_tables(postgres_server, postgres_url, make_app):
    role, url = postgres_server.new_role(postgres_url)
    with pytest.raises(BrokerRefused, match=f"CREATE SCHEMA bullwork AUTHORIZATION {role}$") as refused:
        make_app(url).send("t", {})
    run_sql(postgres_url, str(refused.value).rpartition(": ")[2])
    assert make_app(url).send("t", {}).info().state == "pending"


@pytest.mark.parametrize("path", ["''", "shop, bullwork"])
async def test_any_search_path(postgres_server, postgres_url, make_app, start_worker, path):
    """The application has tables of its own with the names of ours, and functions with those of built-ins."""
    names = ("jobs", "active", "ended", "queues", "logs", "lines", "limits", "schema_version", "state", "positions")
    run_sql(postgres_url, "CREATE SCHEMA shop " + " ".join(f"CREATE TABLE {name} (own integer)" for name in names))
    for function in ("starts_with(name, text)", "jsonb_build_object(text, text[])"):
        run_sql(postgres_url, f"CREATE FUNCTION shop.{function} RETURNS boolean LANGUAGE sql AS 'SELECT 1 / 0 > 0'")
    postgres_server.sql(f"ALTER DATABASE {database_of(postgres_url)} SET search_path = {path}")
    elsewhere = """
        SELECT count(*)
        FROM (SELECT relnamespace FROM pg_class UNION ALL SELECT pronamespace FROM pg_proc) AS made (place)
        WHERE place::regnamespace::text NOT IN ('bullwork', 'pg_toast')"""
    before = run_sql(postgres_url, elsewhere)
    await tour(make_app(postgres_url), start_worker)
    assert run_sql(postgres_url, elsewhere) == before


async def test_a_database_that_publishes_all_its_tables(make_app, start_worker):
    """Logical replication refuses an update or a delete in a table without a primary key."""
    with PostgresServer(wal_level="logical") as server:
        server.sql("CREATE PUBLICATION everything FOR ALL TABLES")
        async with contextlib.aclosing(app := make_app(server.url)):
            await (await tour(app, start_worker)).stop()
        assert "replica identity" not in server.output
