"""Values that stand for a standard one: subclasses of text, numbers and dates, numpy's scalars, and lazy text."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# The classes are keyed by name, because freezegun replaces the date classes in every module while time is frozen. Text
# and numbers do not use `base(value)`, which would call the subclass's own conversion. Django's SafeString returns
# itself from that.
_TO_BASE: dict[str, Callable[[Any, Any], Any]] = {
    "builtins.str": lambda base, value: base.__str__(value),
    "builtins.int": lambda base, value: base.__int__(value),
    "builtins.float": lambda base, value: base.__float__(value),
    "builtins.bytes": lambda base, value: base(memoryview(value)),
    "decimal.Decimal": lambda base, value: base(value),
    "datetime.datetime": lambda base, value: base.combine(value, value.timetz()),
    "datetime.date": lambda base, value: base.fromordinal(value.toordinal()),
    "datetime.time": lambda base, value: base.fromisoformat(value.isoformat()),
    "datetime.timedelta": lambda base, value: base(value.days, value.seconds, value.microseconds),
}


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@lru_cache(maxsize=1024)
def standard_base(kind: Any) -> type | None:
    """The standard scalar class that this class is, or derives from."""
    return next((base for base in kind.__mro__ if full_name(base) in _TO_BASE), None)


def is_numpy_number(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(kind, numpy.integer | numpy.floating | numpy.bool_)


def converted(value: Any, base: type, kind: type) -> Any:
    """The value as a `kind`. Both are of the standard class `base`."""
    return _TO_BASE[full_name(base)](kind, value) if base.__module__ == "datetime" else kind(value)


def simplified(value: Any) -> Any:
    """The equal value of a standard class, or the value itself if there is none."""
    kind: Any = type(value)
    base = standard_base(kind)
    if base is kind or kind is bool:
        return value
    if base is not None:
        try:
            simple = _TO_BASE[full_name(base)](base, value)
        except ValueError:  # pandas' NaT is a datetime with no date or time.
            return value
    elif is_numpy_number(type(value)):
        simple = value.item()
    elif isinstance(value, getattr(sys.modules.get("django.utils.functional"), "Promise", ())):
        simple = str.__str__(str(value))
    else:
        return value
    # A subclass can hold more than its base, as pandas' Timestamp does with nanoseconds. NaN equals nothing.
    return simple if value == simple or simple != simple else value
