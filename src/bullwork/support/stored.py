"""Reads and rewrites stored values that another release may have written.

A newer release may add fields without a new format version. msgspec passes over them when it decodes a struct, so a
rewrite must put them back, and a compare-and-set must expect the bytes that were read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from msgspec import DecodeError, Raw, Struct, json, msgpack
from msgspec.structs import asdict, astuple

T = TypeVar("T")
V = TypeVar("V")


def readable(decode: Callable[[V], T], stored: V | None) -> T | None:
    """None if the value is absent or cannot be read, so that it does not stop the work on others."""
    try:
        return None if stored is None else decode(stored)
    except (DecodeError, ValueError, RecursionError):
        return None


def json_over(stored: bytes, old: Struct, new: Struct) -> bytes:
    """`stored`, which was decoded as `old`, with only the fields replaced in which `new` differs."""
    changed = {name: value for name, value in asdict(new).items() if value != getattr(old, name)}
    return json.encode(json.decode(stored, type=dict[str, Raw]) | changed)


def msgpack_over(stored: bytes | Raw, new: Struct) -> bytes:
    """An `array_like` struct, followed by the items of `stored` that it has no fields for."""
    items, fields = msgpack.decode(stored, type=list[Raw]), list(astuple(new))
    for index, (item, field) in enumerate(zip(items, fields, strict=False)):
        if isinstance(field, Struct):
            fields[index] = Raw(msgpack_over(item, field))
    return msgpack.encode([*fields, *items[len(fields) :]])
