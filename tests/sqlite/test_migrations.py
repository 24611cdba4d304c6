"""Files of every version end up with today's tables."""

import contextlib
import re
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from bullwork.brokers.migrations import Migrations
from bullwork.brokers.sqlite import schema

FOLDER = Path(schema.__file__).parent


def connect(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


def tables(path):
    with connect(path) as db:
        found = db.execute("SELECT name, sql FROM sqlite_master WHERE sql NOT NULL").fetchall()
    return {name: re.findall(r"\w+|\S", re.sub("--.*", "", sql)) for name, sql in found}


@pytest.fixture
def version_1(tmp_path):
    with connect(path := tmp_path / "old.db") as db:
        db.execute("PRAGMA journal_mode=WAL")
        db.executescript((FOLDER / "migrations" / "001_tables.sql").read_text())
    return path


def test_the_migrations_add_up_to_the_full_schema(make_app, tmp_path):
    with connect(described := tmp_path / "described.db") as db:
        db.executescript((FOLDER / "schema.sql").read_text())
    released = tmp_path / "released.db"
    released.write_bytes((Path(__file__).parents[1] / "upgrade" / "stores" / "sqlite.sqlite3").read_bytes())
    for path in (tmp_path / "new.db", released):
        make_app(url=f"sqlite:///{path}").queue().counts()
        assert tables(path) == tables(described)
    numbers = sorted(int(file.name[:3]) for file in (FOLDER / "migrations").iterdir())
    assert numbers == list(range(1, schema.MIGRATIONS.latest + 1))


def test_a_migration_that_fails_leaves_the_file_as_it_was(make_app, version_1, tmp_path, monkeypatch):
    for name, script in {"001_a": "", "002_b": "CREATE TABLE b (x);\n", "003_c": "DROP TABLE missing;\n"}.items():
        (tmp_path / f"{name}.sql").write_text(script)
    monkeypatch.setattr(schema, "MIGRATIONS", Migrations(tmp_path))
    before = version_1.read_bytes()
    with pytest.raises(sqlite3.OperationalError, match="missing"):
        make_app(url=f"sqlite:///{version_1}").send("t")
    assert (version_1.read_bytes(), list(tmp_path.glob("*-wal"))) == (before, [])


START_TOGETHER = """
import os, sys, bullwork
app = bullwork.App(sys.argv[1])
app.backend
wait, go = os.pipe()
for _ in range(20):
    if os.fork() == 0:
        os.close(go)
        os.read(wait, 1)
        app.send("t")
        sys.exit()
os.close(go)
print(sum(os.wait()[1] for _ in range(20)), app.queue().counts()["pending"])
"""


@pytest.mark.parametrize("name", ["old.db", "new.db"])
def test_twenty_processes_start_at_once(version_1, name):
    command = [sys.executable, "-c", START_TOGETHER, f"sqlite:///{version_1.with_name(name)}"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=90) == "0 20\n"
