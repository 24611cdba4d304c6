"""What is done in SQL: `bullwork.enqueue`, the script of `bullwork migrate`, and the manual's own statements."""

import json
import subprocess
import time

import psycopg
import pytest
import sqlalchemy
from click.testing import CliRunner

from bullwork import Backoff, current
from bullwork.brokers.postgres.schema import MIGRATIONS
from bullwork.cli import main
from tests.docs.pages import ROOT, blocks
from tests.support.postgres import run_sql
from tests.support.waiting import auntil

EXAMPLES = [block.code for block in blocks(ROOT / "docs" / "postgresql.md", {"sql"})]


def migrate(url, *flags):
    result = CliRunner().invoke(main, ["migrate", "--url", url, *flags])
    assert result.exit_code == 0, result.output
    return result.output


def test_migrate_makes_the_tables_once(postgres_url, tmp_path):
    for url in (postgres_url, f"sqlite:///{tmp_path}/new.db"):
        assert "Made the tables" in migrate(url)
        assert "up to date" in migrate(url)
        [state] = json.loads(migrate(url, "--json"))
        assert state["found_version"] == state["version"] > 0
    assert "no tables to migrate" in migrate("memory://")
    assert "--sql is for PostgreSQL" in CliRunner().invoke(main, ["migrate", "--url", "memory://", "--sql"]).output


def test_looking_at_a_database_neither_makes_nor_upgrades_the_tables(postgres_url, monkeypatch):
    def refusals(said):
        for command in ("status", "jobs", "dead list", "schedules", "events", "show x", "pause default --force"):
            result = CliRunner().invoke(main, [*command.split(), "--url", postgres_url])
            assert (result.exit_code, said in " ".join(result.output.split())) == (2, True), (command, result.output)

    refusals("no tables for bullwork yet")
    assert run_sql(postgres_url, "SELECT to_regnamespace('bullwork')") == [(None,)]
    migrate(postgres_url)
    assert CliRunner().invoke(main, ["status", "--url", postgres_url]).exit_code == 0
    version = MIGRATIONS.latest
    monkeypatch.setattr(MIGRATIONS, "scripts", [*MIGRATIONS.scripts, "NULL;\n"])
    monkeypatch.setattr(MIGRATIONS, "latest", version + 1)
    refusals("tables of an older bullwork")
    assert run_sql(postgres_url, "SELECT version FROM bullwork.schema_version") == [(version,)]


def test_the_printed_script_can_be_repeated_and_refuses_a_newer_schema(postgres_url):
    script = migrate(postgres_url, "--sql")
    assert CliRunner().invoke(main, ["migrate", "--sql"]).output == script
    assert run_sql(postgres_url, "SELECT to_regnamespace('bullwork')") == [(None,)]
    for _ in range(2):
        run_sql(postgres_url, script)
    assert "up to date" in migrate(postgres_url)
    run_sql(postgres_url, "UPDATE bullwork.schema_version SET version = 99")
    with pytest.raises(psycopg.Error, match="has version 99"):
        run_sql(postgres_url, script)


def test_migration_tools_find_no_parameter_in_the_printed_script(postgres_url):
    script = migrate(postgres_url, "--sql")
    engine = sqlalchemy.create_engine(postgres_url.replace("postgresql", "postgresql+psycopg", 1))
    # Alembic's op.execute() makes a text(), and in offline mode writes NULL for whatever looks like a parameter.
    statement = sqlalchemy.text(script)
    assert not statement.compile().params
    assert "%" not in script
    with engine.begin() as connection:
        connection.execute(statement)
    engine.dispose()
    assert "up to date" in migrate(postgres_url)


async def test_the_manuals_grants_and_trigger(postgres_server, postgres_url, make_app, start_worker):
    run_sql(postgres_url, "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC")
    migrate(postgres_url)
    role, url = postgres_server.new_role(postgres_url)
    run_sql(postgres_url, "CREATE TABLE orders (id integer)")
    for example in EXAMPLES:
        run_sql(postgres_url, example.replace("TO shop", f"TO {role}"))
    run_sql(postgres_url, "INSERT INTO orders VALUES (17)")
    subprocess.run([postgres_server.programs / "pg_dump", "--schema=bullwork", url], check=True, capture_output=True)
    app, confirmed = make_app(url, namespace="shop"), []

    @app.task(name="tasks.confirm", retries=1, backoff=Backoff.none())
    async def confirm(order: int):
        assert current().retries == 1
        confirmed.append(order)

    await start_worker(app)
    await auntil(lambda: sorted(confirmed) == [17, 1041])


def test_a_job_from_sql_is_like_one_from_python(postgres_url, make_app):
    app = make_app(postgres_url, namespace="bull")
    first = app.send("t", queue="né", dedupe_key="k")

    def enqueue(arguments):
        return run_sql(postgres_url, f"SELECT bullwork.enqueue(' t ', queue => 'né', {arguments})")[0][0]

    assert enqueue("dedupe_key => 'k'") == first.id
    assert [enqueue(f"id => 'a', priority => 1, data => '{{\"n\": {n}}}'") for n in (1, 2)] == ["a", "a"]
    assert [(job.id, job.task) for job in app.queue("né").jobs("pending")] == [("a", "t"), (first.id, "t")]
    assert app.job("a").info().data == {"n": 1}
    later = enqueue("run_at => now() + interval '1 hour', dedupe_key => 'later'")
    assert (len(later), app.send("t", queue="né", dedupe_key="later").id) == (len(first.id), later)
    assert app.job(later).info().eta.timestamp() == pytest.approx(time.time() + 3600, abs=120)
    for arguments, said in {
        "id => '17'": "plain numbers",
        "id => ''": "id must have 1 to 200",
        "priority => 0": "priority must be",
        "data => NULL": "data is NULL",
        "run_at => 'infinity'": "before the year",
    }.items():
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=said):
            enqueue(arguments)
