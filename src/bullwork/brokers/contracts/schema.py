"""Making and upgrading the tables of a SQL store."""

from __future__ import annotations

from abc import ABC, abstractmethod

import msgspec


class Migrated(msgspec.Struct):
    #: Says where the tables are. It has no password, so it can be logged.
    store: str
    #: 0 if there were no tables.
    found_version: int
    version: int


class Schema(ABC):
    #: While false, a server's first use raises `InvalidOption` where it would make or upgrade the tables.
    migrates_on_first_use = True

    @abstractmethod
    async def migrate(self) -> Migrated:
        """Makes or upgrades the tables, as the first use would. It refuses a newer version, and changes nothing."""

    def sql(self) -> str | None:
        """One statement that does the same from any version, for someone else to run. Does no I/O."""
        return None
