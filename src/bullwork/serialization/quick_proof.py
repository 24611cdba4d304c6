"""Knows the common values that JSON always gives back the same, so that they need not be decoded to prove it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints
from uuid import UUID

Test = Callable[[Any], bool]

_JSON_SCALARS: frozenset[Any] = frozenset({NoneType, bool, int, float, str})
_SCALARS: tuple[Any, ...] = (*_JSON_SCALARS, date, Decimal, UUID, bytes)
_TEXT = frozenset({str})


class QuickProof:
    """For one annotation. Its tests say no to whatever they do not know, which then gets the full proof."""

    def __init__(self, annotation: Any) -> None:
        #: The type alone proves these. A float must also be finite, so it is not among them.
        self.types = _kept_types(annotation) - {float}
        #: JSON has null for a float that is not finite. So floats pass only the test for JSON with no null in it.
        self.without_null = _test(annotation, frozenset())
        self.with_null = _test(annotation, frozenset({float}))


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _kept_types(annotation: Any) -> frozenset[type]:
    members = _members(annotation)
    return _JSON_SCALARS if Any in members else frozenset(kind for kind in _SCALARS if kind in members)


def _test(annotation: Any, excluded: frozenset[type]) -> Test:
    kept = _kept_types(annotation) - excluded
    tests: dict[Any, Test] = {}
    members = _members(annotation)
    for member in (list, dict) if Any in members else members:
        kind, parts = get_origin(member) or member, get_args(member) or (Any, Any)
        if kind is list:
            tests[list] = _list_test(_kept_types(parts[0]) - excluded)
        elif kind is dict and parts[0] in (str, Any):
            tests[dict] = _dict_test(_kept_types(parts[1]) - excluded)
        elif kind is datetime:
            tests[kind] = lambda value: (value.tzinfo is UTC or value.tzinfo is None) and not value.fold
        elif _is_plain_dataclass(member):
            tests[member] = _dataclass_test(member, excluded)
    return lambda value: tests[kind](value) if (kind := type(value)) in tests else kind in kept


def _list_test(kept: frozenset[type]) -> Test:
    return lambda value: kept.issuperset(map(type, value))


def _dict_test(kept: frozenset[type]) -> Test:
    return lambda value: kept.issuperset(map(type, value.values())) and _TEXT.issuperset(map(type, value))


def _is_plain_dataclass(kind: Any) -> bool:
    """None of its own code runs as it is decoded, and all its state is in its `__dict__`."""
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return False
    is_hooked = hasattr(kind, "__post_init__") or hasattr(kind, "__slots__")
    return not is_hooked and not any(field.name.startswith("_") for field in dataclasses.fields(kind))


def _dataclass_test(kind: type, excluded: frozenset[type]) -> Test:
    try:
        annotations = get_type_hints(kind, include_extras=True)
    except (NameError, TypeError):  # msgspec can resolve more than this can.
        return lambda value: False
    kept = {field.name: _kept_types(annotations[field.name]) - excluded for field in dataclasses.fields(kind)}

    def test(value: Any) -> bool:
        state = value.__dict__
        for name, each in state.items():
            if type(each) not in kept.get(name, ()):
                return False
        return len(state) == len(kept)

    return test
