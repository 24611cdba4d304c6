"""Telling a dead letter that someone saw from a later failure of the same job."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

#: For each job's id, its `finished_at` when the caller saw it, or 0 if it had none.
Endings: TypeAlias = Mapping[str, float]
#: Times that differ by fewer seconds than this are the same, since converting one to a `datetime` rounds it.
TOLERANCE = 1e-5


def is_as_seen(seen: Endings | None, id: str, finished_at: float | None) -> bool:
    return seen is None or abs(seen[id] - (finished_at or 0)) < TOLERANCE
