"""The fast way to encode common values and calls. It only ever saves time: whatever it declines gets the full proof."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from math import isfinite
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec
from msgspec.structs import astuple

from bullwork.serialization import json_text, notes
from bullwork.serialization.compare import Comparison
from bullwork.serialization.notes import Note

Test = Callable[[Any], bool]

_JSON_SCALARS: frozenset[Any] = frozenset({NoneType, bool, int, float, str})
_SCALARS: tuple[Any, ...] = (*_JSON_SCALARS, date, Decimal, UUID, bytes)
_TEXT = frozenset({str})


class Shortcut:
    """For calls with the same keywords and types of arguments as a sample that was proven. They bind as it did."""

    def __init__(
        self,
        sample: Mapping[str, Any],
        annotations: Mapping[str, Any],
        decoder: msgspec.json.Decoder[Any],
        positional: list[str] | None,
    ) -> None:
        self._decode = decoder.decode
        self._positional = positional
        self._notes = notes.attach(b"", Note(positional=positional))
        self._places = {name: index for index, name in enumerate(annotations)}
        self._tests = [
            (name, tests_for(annotations[name]).get(type(value), _never))
            for name, value in sample.items()
            if type(value) not in kept_types(annotations[name])
        ]
        #: Gives None, or raises, for a call that needs the full proof, which can also explain a refusal.
        self.encode: Callable[[dict[str, Any]], bytes | None] = (
            self._tested if self._tests or self._notes else json_text.encode
        )

    def _tested(self, named: dict[str, Any]) -> bytes | None:
        for name, test in self._tests:
            if not test(named[name]):
                return self._compared(named)
        return json_text.encode(named) + self._notes

    def _compared(self, named: dict[str, Any]) -> bytes | None:
        data = json_text.encode(named, json_text.WITHOUT_UNSET)
        arrived = astuple(self._decode(data))
        comparison, fields = Comparison(json_text.WITHOUT_UNSET, lenient=False), {}
        for name, _ in self._tests:
            if note := comparison.note(named[name], arrived[self._places[name]]):
                fields[name] = note
        if comparison.has_replaced:
            return None
        return notes.attach(data, Note(fields=fields, positional=self._positional)) if fields else data + self._notes


def kept_types(annotation: Any) -> frozenset[type]:
    """The types of which JSON gives every value back the same, under this annotation."""
    return _scalar_types(annotation) - {float}


def tests_for(annotation: Any) -> dict[type, Test]:
    """For some other types, a test that passes only values that JSON gives back the same."""
    tests: dict[Any, Test] = {}
    members = _members(annotation)
    for member in (float, list, dict) if Any in members else members:
        kind, parts = get_origin(member) or member, get_args(member) or (Any, Any)
        if kind is float:
            tests[kind] = isfinite
        elif kind is list:
            tests[kind] = _items_test(parts[0])
        elif kind is dict and parts[0] in (str, Any):
            tests[kind] = _dict_test(parts[1])
        elif kind is datetime:
            tests[kind] = lambda value: (value.tzinfo is UTC or value.tzinfo is None) and not value.fold
        elif _is_plain_dataclass(member):
            tests[member] = _dataclass_test(member)
    return tests


def _never(value: Any) -> bool:
    return False


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _scalar_types(annotation: Any) -> frozenset[type]:
    members = _members(annotation)
    return _JSON_SCALARS if Any in members else frozenset(kind for kind in _SCALARS if kind in members)


def _items_test(annotation: Any) -> Test:
    kept, scalars = kept_types(annotation), _scalar_types(annotation)

    def test(items: Collection[Any]) -> bool:
        if kept.issuperset(map(type, items)):
            return True
        # A sum is finite only if all its terms are.
        return scalars.issuperset(map(type, items)) and isfinite(sum(filter(float.__instancecheck__, items)))

    return test


def _dict_test(annotation: Any) -> Test:
    test = _items_test(annotation)
    return lambda value: test(value.values()) and _TEXT.issuperset(map(type, value))


def _is_plain_dataclass(kind: Any) -> bool:
    """None of its own code runs as it is decoded, and all its state is in its `__dict__`."""
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return False
    is_hooked = hasattr(kind, "__post_init__") or hasattr(kind, "__slots__")
    return not is_hooked and not any(field.name.startswith("_") for field in dataclasses.fields(kind))


def _dataclass_test(kind: type) -> Test:
    try:
        annotations = get_type_hints(kind, include_extras=True)
    except (NameError, TypeError):  # msgspec can resolve more than this can.
        return _never
    scalars = {field.name: _scalar_types(annotations[field.name]) for field in dataclasses.fields(kind)}

    def test(value: Any) -> bool:
        state = value.__dict__
        for name, each in state.items():
            if (kind := type(each)) not in scalars.get(name, ()) or (kind is float and not isfinite(each)):
                return False
        return len(state) == len(scalars)

    return test
