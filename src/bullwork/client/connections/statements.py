"""Makes any library's connection to SQLite look like the `sqlite3` connection that the broker's code expects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Rows:
    """A cursor that has been read to its end."""

    def __init__(self, rows: Iterable[Sequence[Any]] = (), rowcount: int = 0, lastrowid: int | None = None) -> None:
        self._rows = [tuple(row) for row in rows]
        self.rowcount = rowcount
        self.lastrowid = lastrowid

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self._rows)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return self._rows

    def fetchone(self) -> tuple[Any, ...] | None:
        return self._rows[0] if self._rows else None


class Statements:
    def __init__(self, driver: Any, send: Callable[[str, list[tuple[Any, ...]]], Rows]) -> None:
        """`send` runs a statement once for each tuple of parameters, through the user's own object.

        `driver` is the sqlite3 or aiosqlite connection under that object. No statement is run on it directly.
        """
        self._driver = driver
        self._send = send

    @property
    def in_transaction(self) -> bool:
        return bool(self._driver.in_transaction)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> Rows:
        return self._send(sql, [tuple(parameters)])

    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]]) -> Rows:
        each = [tuple(values) for values in parameters]
        return self._send(sql, each) if each else Rows()

    def run(self, work: Callable[[Any], T]) -> T:
        # The broker needs text as `str`. That can only be set for the whole connection, so the user's choice is put
        # back.
        theirs, self._driver.text_factory = self._driver.text_factory, str
        try:
            return work(self)
        finally:
            self._driver.text_factory = theirs


def on_cursor(cursor: Any, sql: str, each: Sequence[object]) -> Rows:
    if len(each) == 1:
        cursor.execute(sql, each[0])
    else:
        cursor.executemany(sql, each)
    return Rows(cursor.fetchall(), cursor.rowcount, cursor.lastrowid)
