"""Makes or upgrades the tables. `schema.sql` describes what the migrations add up to."""

from __future__ import annotations

from pathlib import Path
from sqlite3 import Connection

from bullwork.brokers.migrations import Migrations

MIGRATIONS = Migrations(Path(__file__).with_name("migrations"))


def is_current(db: Connection, path: str | None) -> bool:
    """Raises IncompatibleStore for a newer file."""
    return not _statements_due(db, path)


def bring_up_to_date(db: Connection, path: str | None) -> None:
    """Runs inside a write transaction."""
    # Not executescript(), which would commit first and let two processes both apply them.
    for statement in _statements_due(db, path):
        db.execute(statement)


def version(db: Connection) -> int:
    """0 if there are no tables."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'bullwork_schema'").fetchall():
        return 0
    [(found,)] = db.execute("SELECT version FROM bullwork_schema").fetchall()
    return int(found)


def _statements_due(db: Connection, path: str | None) -> list[str]:
    """In these files, a statement ends with a semicolon at the end of a line."""
    scripts = MIGRATIONS.due(version(db), path or "memory")
    steps = [each for script in scripts for each in script.split(";\n") if each.strip()]
    return [*steps, f"UPDATE bullwork_schema SET version = {MIGRATIONS.latest}"] if steps else []
