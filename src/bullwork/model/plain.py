"""Stored values as plain Python ones."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from bullwork.serialization import codec

_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def plain(data: bytes | None) -> Any:
    """Stored JSON as plain values. Bytes that are not JSON come back as they are."""
    try:
        return None if data is None else codec.decode(data)
    except codec.CodecError:
        return data


def as_datetime(seconds: float | None) -> datetime | None:
    """An epoch time as a datetime in UTC. None if there is no time, or if it is out of range."""
    return datetime.fromtimestamp(seconds, UTC) if seconds and 0 < seconds < _LAST_MOMENT else None
