"""Tables for people and JSON for scripts, on standard output. Remarks go to standard error."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

import click
import msgspec

from bullwork.cli.text import escaped_json, printable
from bullwork.serialization import codec

#: Shown in a table in place of a number that is not known.
UNKNOWN = "-"

_GAP = "  "
_NARROWEST = 8

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def as_json_text(value: object) -> str:
    return escaped_json(msgspec.json.encode(value, enc_hook=lambda other: msgspec.Raw(codec.encode(other))).decode())


def data_text(value: object) -> str:
    """A job's data or result. Stored bytes that are not JSON are shown as bytes."""
    return repr(value) if isinstance(value, bytes) else as_json_text(value)


def print_json(value: object) -> None:
    """One line of UTF-8, whatever the locale."""
    click.echo(as_json_text(value).encode())


def print_json_array(items: Iterable[object]) -> None:
    """Holds one item in memory at a time."""
    before = "["
    for item in items:
        click.echo((before + as_json_text(item)).encode(), nl=False)
        before = ",\n"
    click.echo("[]" if before == "[" else "]")


def say(text: str = "") -> None:
    _write(printable(text, lines=True))


def report(as_json: bool, text: str, /, **fields: object) -> None:
    """Says what a command has done: in one line of text, or with `--json` as an object of the fields."""
    if as_json:
        print_json(fields)
    else:
        say(printable(text))


def remark(text: str) -> None:
    click.echo(printable(text, lines=True), err=True)


def screen_width() -> int:
    """Output that does not go to a terminal may be of any width."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    shorten: Collection[str] = (),
    notes: Sequence[str] = (),
) -> None:
    """Aligns integers to the right, and prints each note under its row.

    Only notes and the columns named in `shorten` are cut, and only to fit a terminal.
    """
    from rich.cells import cell_len

    values = list(rows)
    cells = [list(headers), *([_cell(value) for value in row] for row in values)]
    columns = range(len(headers))
    numeric = [any(isinstance(row[column], int) or row[column] == UNKNOWN for row in values) for column in columns]
    widths = [max(cell_len(row[column]) for row in cells) for column in columns]
    screen = screen_width()
    flexible = [column for column in columns if headers[column] in shorten]
    widths = [min(width, screen) if column in flexible else width for column, width in enumerate(widths)]
    while flexible and sum(widths) + len(_GAP) * (len(widths) - 1) > screen:
        widest = max(flexible, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1

    def fitted(text: str, column: int) -> str:
        padding = " " * (widths[column] - cell_len(text))
        return padding + text if numeric[column] else _cut(text, widths[column]) + padding

    header, *body = (_GAP.join(map(fitted, row, columns)).rstrip() for row in cells)
    lines = [click.style(header, bold=True)]
    for line, note in zip_longest(body, notes):
        lines += [line, click.style(_cut(_GAP + printable(note), screen), dim=True)] if note else [line]
    _write("\n".join(lines))


def _cut(text: str, width: int) -> str:
    from rich.cells import cell_len, set_cell_size

    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _cell(value: object) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))
