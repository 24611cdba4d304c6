"""Reads the data of jobs as people type and save it."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import IO

import msgspec

from bullwork import InvalidArguments
from bullwork.cli.text import excerpt
from bullwork.serialization import codec

_SPACE = " \t\r\n\ufeff"
_NOT_UTF8 = re.compile("[\x00\ud800-\udfff]")
# Escapes and indentation make the text of a value longer than its stored form, to which the limit applies.
_LONGEST_TEXT = 4 * codec.MAX_BYTES
_HINTS = (
    (re.compile(r"[:,\[]\s*-?(NaN|Infinity)\b", re.IGNORECASE), "JSON has no NaN or Infinity: use null or a string."),
    (re.compile(r"^\[(\s*\{|$)"), "For an array of jobs, put each on its own line, as `jq -c '.[]'` does."),
    (re.compile(r"^\{\s*[^\s\"}]"), "Names and strings need double quotes; in a shell, put '...' around it all."),
    (re.compile(r",\s*\}?$"), "Remove the last comma."),
)


def texts(source: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The text of each value, with the number of its first line. An indented object may span lines."""
    reader = io.TextIOWrapper(source, "utf-8-sig", "surrogateescape")
    lines = enumerate(iter(lambda: reader.readline(_LONGEST_TEXT + 1), ""), 1)
    for number, line in lines:
        if line.strip(_SPACE) == "{":
            whole = io.StringIO()
            whole.write(line)
            for _, more in lines:
                whole.write(more)
                if more.startswith("}") or whole.tell() > _LONGEST_TEXT:
                    break
            line = whole.getvalue()
        if len(line) > _LONGEST_TEXT or line.strip(_SPACE):
            yield number, line


def parse(text: str, *, any_value: bool) -> msgspec.Raw:
    """One job's JSON on one line, with its numbers as they were written. It must be an object unless `any_value`."""
    if len(text) > _LONGEST_TEXT:
        raise InvalidArguments("It is too long; the limit is 16 MiB. Store it elsewhere and pass a reference.")
    if _NOT_UTF8.search(text):
        raise InvalidArguments("It is not UTF-8 text. Save or convert it as UTF-8.")
    text = text.strip(_SPACE)
    data = text.encode()
    try:
        value = codec.decode(data)
    except codec.CodecError as error:
        problem = str(error).replace("JSON is malformed", "It is not valid JSON")
        problem = problem.replace("Input data was truncated", "It is not valid JSON: it ends too soon")
        raise InvalidArguments(f"{problem[0].upper()}{problem[1:]}.{_hint(text)}\n  {excerpt(text, 76)}") from None
    if not (any_value or isinstance(value, dict)):
        hint = _hint(text) or " If the task takes other JSON, give --raw."
        raise InvalidArguments(f'It must be an object of arguments, like {{"x": 2}}.{hint}\n  {excerpt(text, 76)}')
    return msgspec.Raw(msgspec.json.format(data, indent=-1))


def _hint(text: str) -> str:
    return next((f" {hint}" for pattern, hint in _HINTS if pattern.search(text)), "")
