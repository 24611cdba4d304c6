"""The keys under which a namespace's things are stored. They are worked out here, so that none needs a look-up."""

from __future__ import annotations

import functools
import hashlib

import msgspec

from bullwork.model.message import Line

#: Of the text that a key starts with: 15 hex digits and a colon.
PREFIX_LENGTH = 16


class QueueKey(msgspec.Struct, frozen=True):
    namespace: str
    name: str
    #: 60 bits of a hash, which functions/public.sql works out too.
    number: int
    prefix: str

    def channel(self, kind: str) -> str:
        """Where `_announce` notifies."""
        return f"bullwork_{kind}_{self.number:x}"

    def own(self, name: str | None) -> str | None:
        return None if name is None else self.prefix + name

    def line(self, line: Line) -> str:
        return self.prefix + msgspec.json.encode(line).decode()

    def line_group(self, group: str) -> str:
        return f"{self.prefix}[{msgspec.json.encode(group).decode()},"


@functools.lru_cache(maxsize=4096)
def queue_key(namespace: str, name: str) -> QueueKey:
    digits = hashlib.sha256(f"{namespace}\n{name}".encode(errors="replace")).hexdigest()[: PREFIX_LENGTH - 1]
    return QueueKey(namespace, name, int(digits, 16), f"{digits}:")


def shared_prefix(namespace: str) -> str:
    """For what belongs to no queue. No queue's name is empty."""
    return queue_key(namespace, "").prefix


def line_named(name: str) -> Line:
    return msgspec.json.decode(name[PREFIX_LENGTH:], type=Line)


def group_named(name: str) -> str:
    return msgspec.json.decode(name[PREFIX_LENGTH + 1 : -1], type=str)
