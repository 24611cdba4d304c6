"""Loads the Lua scripts, and packs their input."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.redis.client.link import Command

_pack = msgspec.msgpack.Encoder().encode

# Redis defines a script's functions anew for each call, which can take longer than a plain job does. Those of the
# parts on a `-- needs on demand:` line are defined only when the script asks for one, as `on_demand().name`.
_ON_DEMAND = b"""local demanded
local function on_demand()
if demanded then return demanded end
%s
demanded = {%s}
return demanded
end"""


class Script(NamedTuple):
    source: bytes
    sha: bytes
    #: The names, from its `-- keys:` lines, of the queue's keys that it declares.
    keys: list[str]


def _load(folder: Path) -> dict[str, Script]:
    """A script is parts/basics.lua followed by its own file. A `-- needs:` line is replaced by the parts it names."""
    parts = {path.stem.encode(): path.read_bytes() for path in (folder / "parts").glob("*.lua")}
    start = b"local MOST_BYTES = %d\n%s\n" % (MAX_BATCH_BYTES, parts[b"basics"])

    def included(line: re.Match[bytes]) -> bytes:
        code = b"\n".join(parts[name] for name in line[2].split())
        if not line[1]:
            return code
        names = re.findall(rb"^local function (\w+)", code, re.MULTILINE)
        return _ON_DEMAND % (code, b", ".join(b"%s = %s" % (name, name) for name in names))

    scripts = {}
    for path in folder.glob("*.lua"):
        body = path.read_bytes()
        source = start + re.sub(rb"(?m)^-- needs( on demand)?: (.*)", included, body)
        sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
        keys = b" ".join(re.findall(rb"(?m)^-- keys: (.*)", body)).decode().split()
        scripts[path.stem] = Script(source, sha, keys)
    return scripts


# All at once, as the broker is opened: a process that runs out of file descriptors must still renew its leases.
_SCRIPTS = _load(Path(__file__).parent.with_name("lua"))


def script(name: str) -> Script:
    return _SCRIPTS[name]


def script_command(name: str, base: str, values: tuple[Any, ...], keys: Sequence[str | bytes]) -> Command:
    """KEYS[1] is a key that never exists, and `keys` follow it. While a slot migrates, its old node therefore turns
    every script away instead of running it on half of the queue, and the call waits for the move to end."""
    return ("EVALSHA", _SCRIPTS[name].sha, 1 + len(keys), base + "bw:route", *keys, pack(values))


def pack(values: tuple[Any, ...]) -> bytes:
    """Redis's MessagePack reader has no binary type, so bytes must go through `binary` or `text` first.
    Use False for "nothing" in a list: None would cut it short in Lua."""
    try:
        return _pack(values)
    except UnicodeEncodeError:
        return _pack(_escaped(values))


def binary(data: bytes) -> str | msgspec.Raw:
    return data.decode() if data.isascii() else msgspec.Raw(b"\xdb" + len(data).to_bytes(4) + data)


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
