"""The tables of a store that has some."""

from __future__ import annotations

from abc import ABC, abstractmethod

import msgspec


class Migrated(msgspec.Struct):
    #: Where the tables are, fit for a log.
    store: str
    #: 0 if there were none.
    found_version: int
    version: int


class Schema(ABC):
    #: While false, a server's first use raises `InvalidOption` where it would make or upgrade the tables.
    migrates_on_first_use = True

    @abstractmethod
    async def migrate(self) -> Migrated:
        """Makes or upgrades the tables, as the first use would. Refuses a newer version untouched."""

    def sql(self) -> str | None:
        """One statement that does the same from any version, for someone else to run. Does no I/O."""
        return None
