"""Writes equal values as equal bytes, so that jobs with equal arguments get the same limit, fair or order key."""

from __future__ import annotations

import copy
import dataclasses
import decimal
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from bullwork.serialization import json_text

_WITHOUT_ROUNDING = decimal.Context(prec=decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that cannot be sorted, or is not JSON."""
    return json_text.encode_sorted(_normalized(value))


def follow(value: Any, steps: Sequence[str]) -> Any:
    """The part of the value that these field names or keys lead to, or None if one on the way is None.

    Raises LookupError if one of them is missing.
    """
    for step in steps:
        if value is None:
            break
        try:
            value = value[step] if isinstance(value, Mapping) else getattr(value, step)
        except (KeyError, AttributeError):
            raise LookupError(f"{type(value).__name__} has no {step!r}") from None
    return value


def _normalized(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return value.normalize(_WITHOUT_ROUNDING)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC)
    if isinstance(value, list | tuple):
        return [_normalized(item) for item in value]
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # msgspec does not write a field that still has its class's default, so every field is set on a copy.
        filled = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(filled, field.name, _normalized(getattr(value, field.name)))
        return filled
    return value
