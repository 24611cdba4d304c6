"""Rewords a decoding error in terms of the value that the sender passed.

The decoder sees only JSON, so it would complain of "a str" where the sender passed a Decimal, for example.
"""

from __future__ import annotations

import re
import reprlib
from typing import Any

from bullwork.serialization.json_text import CodecError

_COMPLAINT = re.compile(
    r"(?:Expected `(?P<wanted>[^`]+)`, got `str`|Invalid (?:RFC3339 encoded|ISO8601) (?P<time>\w+))"
    r"(?: - at `\$(?P<path>[^`]*)`)?"
)
_STEP = re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")


def explained(error: CodecError, value: Any) -> CodecError:
    """The reworded error, or the error itself if it is not about text that stands for another type."""
    if not (found := _COMPLAINT.match(str(error))):
        return error
    path, parts = found["path"] or "", [value]
    for name, index in _STEP.findall(path):
        parts = [inner for part in parts for inner in _inside(part, name, index)]
    # The path does not say which of a dict's values is meant, so all must be alike.
    if len(set(map(type, parts))) != 1 or isinstance(parts[0], str):
        return error
    return CodecError(
        f"`${path}` is the {type(parts[0]).__name__} {reprlib.repr(parts[0])}, which does not fit "
        f"`{found['wanted'] or found['time']}`. Convert it, or change the annotation"
    )


def _inside(value: Any, name: str, index: str) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values()) if index else [value[name]] if name in value else []
    if isinstance(value, list | tuple) and index.isdigit():
        return list(value[int(index) : int(index) + 1])
    return [getattr(value, name)] if hasattr(value, name) else []
