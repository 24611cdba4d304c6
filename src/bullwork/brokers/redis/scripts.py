"""Loads the Lua scripts, and packs their input."""

from __future__ import annotations

import functools
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

_FOLDER = Path(__file__).with_name("lua")
_pack = msgspec.msgpack.Encoder().encode


class Script(NamedTuple):
    source: bytes
    sha: bytes


@functools.cache
def script(name: str) -> Script:
    """The script `lua/<name>.lua`, after the basics and the parts named on its `-- needs:` line."""
    body = (_FOLDER / f"{name}.lua").read_bytes()
    needs = re.match(rb"-- needs: (.*)", body)
    parts = ["basics", *(needs[1].decode().split() if needs else ())]
    source = b"\n".join([*((_FOLDER / "parts" / f"{part}.lua").read_bytes() for part in parts), body])
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


def pack(values: tuple[Any, ...]) -> bytes:
    """Redis's MessagePack reader has no binary type, so bytes must go through `binary` or `text` first.
    Use False for "nothing" in a list: None would cut it short in Lua."""
    try:
        return _pack(values)
    except UnicodeEncodeError:
        return _pack(_escaped(values))


def binary(data: bytes) -> msgspec.Raw:
    return msgspec.Raw(b"\xdb" + len(data).to_bytes(4) + data)


def text(data: bytes) -> str:
    """For names that other clients wrote. `pack` gives back the same bytes, even if they are not UTF-8."""
    return data.decode("utf-8", "surrogateescape")


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return binary(value.encode("utf-8", "surrogateescape"))
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value
