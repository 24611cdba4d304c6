"""Calls of the schema's functions, as libpq takes them.

PostgreSQL's text cannot hold a NUL, so text is escaped on its way in. A NUL becomes U+0001 U+0001, and U+0001
becomes U+0001 U+0002.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple, TypeAlias

import msgspec
from psycopg.pq import Format

Rows: TypeAlias = list[tuple[Any, ...]]

_encode = msgspec.json.Encoder().encode
_ESCAPED_IN_JSON = {rb"\\": rb"\\", rb"\u0000": rb"\u0001\u0001", rb"\u0001": rb"\u0001\u0002"}
_escapes = re.compile(rb"\\\\|\\u000[01]")


class Statement(NamedTuple):
    sql: bytes
    values: list[bytes | None] | None = None
    formats: list[Format] | None = None


def call_of(function: str, *arguments: object) -> Statement:
    """Lists, dicts and structs are passed as JSON, with bytes in base64."""
    formats = [Format.BINARY if type(each) is bytes else Format.TEXT for each in arguments]
    return Statement(_sql(function, len(arguments)), [_value(each) for each in arguments], formats)


def to_json(value: object) -> bytes:
    encoded = _encode(value)
    return _escapes.sub(lambda found: _ESCAPED_IN_JSON[found[0]], encoded) if b"\\u000" in encoded else encoded


def unescaped(text: str) -> str:
    """Undoes the escaping of a stored text."""
    return re.sub("\1(.)", lambda found: "\0" if found[1] == "\1" else "\1", text) if "\1" in text else text


@functools.cache
def _sql(function: str, count: int) -> bytes:
    return f"SELECT * FROM bullwork.{function}({', '.join(f'${n + 1}' for n in range(count))})".encode()


def _value(value: object) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    return value.replace("\1", "\1\2").replace("\0", "\1\1").encode() if isinstance(value, str) else to_json(value)
