"""Checksums that tell whether a call has the same arguments as in an earlier run. They are alike in every process.

The arguments themselves are not stored, so a step may take a connection, a client or a secret.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

import msgspec

from bullwork.model.plain import plain
from bullwork.serialization import objects, scalars


def _stand_in(value: Any) -> Any:
    if objects.is_model(value):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if (simple := scalars.simplified(value)) is not value:
        return simple
    # An ORM's row is told by its primary key. Any other object may differ freely.
    return key if isinstance(key := getattr(value, "pk", None), int | str | UUID) else None


_encode = msgspec.json.Encoder(enc_hook=_stand_in, order="deterministic").encode


def of_arguments(named: Mapping[str, Any]) -> int:
    try:
        return zlib.crc32(_encode(named))
    except Exception:  # Users' objects can raise anything.
        return zlib.crc32(b",".join(_encode_or_skip(named[name]) for name in sorted(named)))


def _encode_or_skip(value: Any) -> bytes:
    try:
        return _encode(value)
    except Exception:
        return b""


def of_data(datas: Iterable[bytes]) -> int:
    """For jobs' data. The order within a list is left out, since a set's differs from process to process."""
    digest = 0
    for data in datas:
        digest = zlib.crc32(_unordered(plain(data)), digest)
    return digest


def _unordered(value: Any) -> bytes:
    if isinstance(value, dict):
        return b"{%b}" % b",".join(sorted(_encode(key) + _unordered(item) for key, item in value.items()))
    if isinstance(value, list):
        return b"[%b]" % b",".join(sorted(map(_unordered, value)))
    return _encode(value)
