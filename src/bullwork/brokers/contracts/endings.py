"""Telling a dead letter that someone saw from a later failure of the same job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

#: By id: the `finished_at` that a job was seen with, or 0 if it had none.
Endings: TypeAlias = Mapping[str, float]
#: In seconds. A time may have been through a `datetime`, which rounds it.
TOLERANCE = 1e-5


def is_as_seen(seen: Endings | None, id: str, finished_at: float | None) -> bool:
    return seen is None or abs(seen[id] - (finished_at or 0)) < TOLERANCE
