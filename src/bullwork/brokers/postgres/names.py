"""The names under which a namespace's queues, jobs and lines are stored.

They start with a hash of the namespace and the queue, so finding one needs no look-up in the database.
"""

from __future__ import annotations

import functools
import hashlib

import msgspec

from bullwork.model.message import Line

#: The length of the prefix of every stored name, which is 15 hex digits and a colon.
PREFIX_LENGTH = 16


class QueueKey(msgspec.Struct, frozen=True):
    namespace: str
    name: str
    #: 60 bits of the hash. functions/public.sql must work out the same number.
    number: int
    prefix: str

    def channel(self, kind: str) -> str:
        """The channel on which the SQL function `_announce` notifies. `kind` is `ready` or `ended`."""
        return f"bullwork_{kind}_{self.number:x}"

    def prefixed(self, name: str | None) -> str | None:
        return None if name is None else self.prefix + name

    def line(self, line: Line) -> str:
        return self.prefix + msgspec.json.encode(line).decode()

    def line_group(self, group: str) -> str:
        """What the stored names of all the group's lines start with."""
        return f"{self.prefix}[{msgspec.json.encode(group).decode()},"


@functools.lru_cache(maxsize=4096)
def queue_key(namespace: str, name: str) -> QueueKey:
    digits = hashlib.sha256(f"{namespace}\n{name}".encode(errors="replace")).hexdigest()[: PREFIX_LENGTH - 1]
    return QueueKey(namespace, name, int(digits, 16), f"{digits}:")


def shared_prefix(namespace: str) -> str:
    """The prefix of the names that belong to no queue. It is that of the empty name, which no queue can have."""
    return queue_key(namespace, "").prefix


def line_named(name: str) -> Line:
    return msgspec.json.decode(name[PREFIX_LENGTH:], type=Line)


def group_named(name: str) -> str:
    return msgspec.json.decode(name[PREFIX_LENGTH + 1 : -1], type=str)
