"""`"database"`: jobs in one of a Django project's databases, outside its tests."""

import os
import re
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.integrations.django_support import SHOP, SITE, Project
from tests.support.postgres import PostgresServer, database_of, run_sql

MIGRATE = "from django.core.management import call_command\ncall_command('migrate', run_syncdb=True, verbosity=0)\n"
SCENARIO = f"{MIGRATE}from store import scenario\nscenario.main()\n"
# Django takes psycopg 3 if it can import it.
PSYCOPG2 = """
import sys
sys.modules["psycopg"] = None
from django.db.backends.postgresql.base import is_psycopg3
assert not is_psycopg3
del sys.modules["psycopg"]
"""


@pytest.mark.parametrize("version", ["5.2", "6"])
def test_jobs_join_transactions_on_sqlite(tmp_path, version):
    project = Project(SITE, tmp_path, version)
    project.script(SCENARIO)
    assert [file.name for file in project.path.glob("*.db")] == ["site.db"]


def test_jobs_join_transactions_on_postgres_with_a_pool_a_service_and_a_socket(tmp_path):
    project = Project(SITE, tmp_path, "6")
    # Not in tmp_path, which is too long for a socket and closed to the server's user.
    with tempfile.TemporaryDirectory() as sockets:
        os.chmod(sockets, 0o777)
        (rules := Path(sockets, "hba.conf")).write_text("local all all trust\nhost all all 127.0.0.1/32 trust\n")
        rules.chmod(0o644)
        with PostgresServer(unix_socket_directories=sockets, hba_file=str(rules)) as server:
            (tmp_path / "services").write_text(f"[shop]\nport={server.port}\nuser=postgres\ndbname=postgres\n")
            project.env["PGSERVICEFILE"] = str(tmp_path / "services")
            options = {"service": "shop", "pool": {"min_size": 1}, "server_side_binding": True}
            options |= {"isolation_level": 3, "prepare_threshold": 1, "options": "-c search_path=public"}
            database = {"ENGINE": "django.db.backends.postgresql", "HOST": sockets, "OPTIONS": options}
            project.add_settings(f"DATABASES['default'] = {database}")
            project.script(SCENARIO)


def test_jobs_join_transactions_on_postgres_with_psycopg2_and_a_role(tmp_path, postgres_server, postgres_url):
    project, password = Project(SITE, tmp_path, "5.2", PSYCOPG2), "p@ss w/rd+&=?#"
    (owner, _), (login, url) = postgres_server.new_role(postgres_url), postgres_server.new_role(postgres_url)
    run_sql(postgres_url, f"ALTER DATABASE {database_of(url)} OWNER TO {owner}; GRANT ALL ON SCHEMA public TO {owner}")
    run_sql(postgres_url, f"GRANT {owner} TO {login}; ALTER ROLE {login} NOINHERIT PASSWORD '{password}'")
    project.use_postgres(url, PASSWORD=password, OPTIONS={"assume_role": owner})
    output = project.script(f"{SCENARIO}print(scenario.app, scenario.app.backend.label)")
    assert "rd+&" not in output and "p%40ss" not in output
    owners = run_sql(postgres_url, "SELECT nspowner::regrole::text FROM pg_namespace WHERE nspname = 'bullwork'")
    assert owners == [(owner,)]


ROUTER = """
class Router:
    def allow_migrate(self, db, app_label, **hints):
        return app_label != "bullwork" or not (BASE_DIR / "forbidden").exists()

DATABASE_ROUTERS = [Router()]
TASKS["default"]["OPTIONS"]["database"] = "other"
"""
MIGRATING = """
import pathlib
from django.core.management import call_command
from django.db import connections

def has_tables():
    return ["bullwork_jobs" in connections[alias].introspection.table_names() for alias in ("default", "other")]

call_command("migrate", verbosity=0)
call_command("migrate", database="other", plan=True, verbosity=0)
pathlib.Path("forbidden").touch()
call_command("migrate", database="other", verbosity=0)
assert has_tables() == [False, False]
pathlib.Path("forbidden").unlink()
call_command("migrate", database="other", verbosity=0)
assert has_tables() == [False, True]
connections["other"].cursor().execute("UPDATE bullwork_schema SET version = 999")
call_command("migrate", database="other", verbosity=0)
"""


def test_migrate_minds_aliases_routers_and_versions(tmp_path):
    output = Project(SITE, tmp_path, "5.2", ROUTER).script(MIGRATING, code=1)
    assert re.search("CommandError: .* has schema version 999", output.splitlines()[-1]), output


FLUSHING = """
from django.core.management.sql import emit_post_migrate_signal
from store import tasks

def pending_after(action, *args, **options):
    action(*args, **options)
    return tasks.add.app.queue().counts()["pending"]

tasks.add.delay(1, 2)
assert pending_after(emit_post_migrate_signal, 0, False, "default") == 1
assert pending_after(call_command, "flush", database="other", interactive=False) == 1
assert pending_after(call_command, "flush") == 1
assert pending_after(call_command, "flush") == 0
"""


def test_only_a_confirmed_flush_of_their_database_deletes_jobs(tmp_path):
    Project(SITE, tmp_path, "5.2").script(MIGRATE + FLUSHING, input="no\nyes\n")


READ_THEN_WRITE = """
import sqlite3
from django.db import connection, transaction
from store.models import Note

with transaction.atomic():
    Note.objects.count()
    try:
        sqlite3.connect("site.db", timeout=0).execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        print(error)
print(connection.cursor().execute("PRAGMA busy_timeout").fetchone()[0])
connection.close()
connection.settings_dict["OPTIONS"]["init_command"] = "PRAGMA busy_timeout = 90000"
print(connection.cursor().execute("PRAGMA busy_timeout").fetchone()[0])
"""


def test_no_worker_can_write_between_a_transactions_read_and_its_write(tmp_path):
    output = Project(SITE, tmp_path, "5.2").script(MIGRATE + READ_THEN_WRITE)
    assert output.splitlines() == ["database is locked", "30000", "90000"]


def test_another_engine_is_refused(tmp_path):
    project = Project(SITE, tmp_path, "5.2", "DATABASES['default']['ENGINE'] = 'django.db.backends.dummy'")
    output = project.script("from store import tasks\ntasks.add.delay(1, 2)", code=1)
    assert "SQLite or PostgreSQL database, but DATABASES['default'] uses django.db.backends.dummy" in output


ORDERS = """
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
call_command("makemigrations", check=True, verbosity=0)
for email in ("ada@example.com", "bob@example.com"):
    order = {"email": email, "product": "teapot", "quantity": 2}
    print(Client(headers={"host": "localhost"}).post("/orders/", order).status_code)
"""


@pytest.mark.parametrize(("version", "database"), [("5.2", "postgres"), ("6", "sqlite")])
def test_the_example_shop(tmp_path, request, version, database):
    shop = Project(SHOP, tmp_path, version)
    if database == "postgres":
        url = urlsplit(request.getfixturevalue("postgres_url"))
        shop.env |= {
            "PGDATABASE": url.path[1:],
            "PGHOST": url.hostname,
            "PGPORT": str(url.port),
            "PGUSER": url.username,
        }
    else:
        assert "Ran 2 tests" in shop.manage("test")
    assert [line for line in shop.script(ORDERS).splitlines() if line.isdigit()] == ["201", "409"]
    output = shop.manage("bullwork_worker", "--burst")
    assert "To: ada@example.com" in output and output.count("succeeded") == 1 and "failed" not in output, output
