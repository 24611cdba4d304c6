"""Tables for people and JSON for scripts, on standard output. Remarks go to standard error."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence

import click
import msgspec

from bullwork.cli.text import escaped_json, printable

_GAP = "  "
_NARROWEST = 8

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def as_json_text(value: object) -> str:
    return escaped_json(msgspec.json.encode(value).decode())


def print_json(value: object) -> None:
    """One line of UTF-8, whatever the locale."""
    click.echo(as_json_text(value).encode())


def say(text: str = "") -> None:
    _write(printable(text, lines=True))


def remark(text: str) -> None:
    click.echo(printable(text, lines=True), err=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, shorten: Collection[str] = ()) -> None:
    """Integers go to the right. Only the columns named in `shorten` are cut, and only to fit a terminal."""
    import shutil

    from rich.cells import cell_len, set_cell_size

    values = list(rows)
    cells = [list(headers), *([_cell(value) for value in row] for row in values)]
    columns = range(len(headers))
    numeric = [any(isinstance(row[column], int) for row in values) for column in columns]
    widths = [max(cell_len(row[column]) for row in cells) for column in columns]
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - len(_GAP) * (len(headers) - 1)
        flexible = [column for column in columns if headers[column] in shorten]
        widths = [min(width, room) if column in flexible else width for column, width in enumerate(widths)]
        while flexible and sum(widths) > room and widths[widest := max(flexible, key=widths.__getitem__)] > _NARROWEST:
            widths[widest] -= 1

    def fitted(text: str, column: int) -> str:
        spare = widths[column] - cell_len(text)
        if spare < 0:
            return set_cell_size(text, widths[column] - 1) + "…"
        return " " * spare + text if numeric[column] else text + " " * spare

    header, *lines = (_GAP.join(map(fitted, row, columns)).rstrip() for row in cells)
    _write("\n".join([click.style(header, bold=True), *lines]))


def _cell(value: object) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
