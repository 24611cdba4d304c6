"""Brings the tables of a SQL database up to date, whatever its dialect and driver."""

from __future__ import annotations

from pathlib import Path

from bullwork.errors import IncompatibleStore


class Migrations:
    """A folder of files named `001_what.sql`, `002_what.sql` and so on. File N turns version N-1 into version N.

    The first file makes a table that holds the version. A file that has been released never changes.

    The caller takes a lock that keeps other processes out, reads the version again, and runs what is due in
    one transaction. So either all of it takes effect or none of it does, and it never runs twice.
    """

    def __init__(self, folder: Path) -> None:
        # Read now, since a deploy may replace the files while this process lives.
        self.scripts = [file.read_text("utf-8") for file in sorted(folder.glob("[0-9][0-9][0-9]_*.sql"))]
        self.latest = len(self.scripts)

    def due(self, version: int, store: str) -> list[str]:
        """The scripts that lead from `version` (0 with no tables) to the latest. Refuses a newer version."""
        if version > self.latest:
            raise IncompatibleStore(
                f"{store} has schema version {version}, and this bullwork knows only up to {self.latest}. "
                "Upgrade bullwork. Nothing in it was changed."
            )
        return self.scripts[version:]
