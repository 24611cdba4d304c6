"""Loads the Lua scripts, and packs their input."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES

_pack = msgspec.msgpack.Encoder().encode


class Script(NamedTuple):
    source: bytes
    sha: bytes
    #: The names, from its `-- keys:` lines, of the queue's keys that it declares.
    keys: list[str]


def _load(folder: Path) -> dict[str, Script]:
    parts = {path.stem: path.read_bytes() for path in (folder / "parts").glob("*.lua")}
    start = b"local MOST_BYTES = %d\n%s" % (MAX_BATCH_BYTES, parts["basics"])
    scripts = {}
    for path in folder.glob("*.lua"):
        body = path.read_bytes()
        source = b"\n".join([start, *(parts[part] for part in _header(body, b"needs")), body])
        sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        scripts[path.stem] = Script(source, sha, _header(body, b"keys"))
    return scripts


def _header(body: bytes, name: bytes) -> list[str]:
    return b" ".join(re.findall(rb"^-- %s: (.*)" % name, body, re.MULTILINE)).decode().split()


# All at once, as the broker is opened: a process that runs out of file descriptors must still renew its leases.
_SCRIPTS = _load(Path(__file__).with_name("lua"))


def script(name: str) -> Script:
    """The script `lua/<name>.lua`, after the basics and the parts named on its `-- needs:` line."""
    return _SCRIPTS[name]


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
