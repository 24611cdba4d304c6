"""Recognizes common values that JSON keeps as they are, so that they need neither the proof nor notes.

This only saves time. Whatever it declines gets the full proof.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from math import isfinite
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec
from msgspec import inspect as types

from bullwork.serialization.compare import is_same_plain_data

Test = Callable[[Any], bool]

_SCALARS: dict[type, type] = {
    types.NoneType: NoneType,
    types.BoolType: bool,
    types.IntType: int,
    types.StrType: str,
    types.BytesType: bytes,
    types.DateType: date,
    types.TimeDeltaType: timedelta,
    types.DecimalType: Decimal,
    types.UUIDType: UUID,
}
_COLLECTIONS = {types.ListType: list, types.VarTupleType: tuple, types.SetType: set, types.FrozenSetType: frozenset}
_KEYS = {types.AnyType: frozenset({str}), types.StrType: frozenset({str}), types.IntType: frozenset({int})}
_CONSTRAINTS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "tz")
_HOOKS = ("__post_init__", "__attrs_pre_init__", "__attrs_post_init__")
_MANY = 5


class Kept:
    """The values that come back the same from JSON under one annotation. `has` tests a value without decoding it."""

    def __init__(self, expected: types.Type, made: dict[int, Kept]) -> None:
        """`made` holds the instances made so far, by the id of their type, since a class may contain itself."""
        #: Every value of these types is kept. A value of another type is kept if it passes the test for its type.
        self.types: set[type] = set()
        self.tests: dict[type, Test] = {}
        #: Faster tests for a long list of objects of one class.
        self._tests_of_many: dict[type, Test] = {}
        #: The types that may hold any plain JSON under this annotation.
        self._open: set[type] = set()
        made[id(expected)] = self
        self._add(expected, lambda part: made.get(id(part)) or Kept(part, made))

    @classmethod
    def under(cls, annotation: Any) -> Kept:
        return cls(types.type_info(annotation), {})

    def has(self, value: Any) -> bool:
        kind = type(value)
        return kind in self.types or (kind in self.tests and self.tests[kind](value))

    def has_all(self, values: Collection[Any]) -> bool:
        if self.types.issuperset(map(type, values)):
            return True
        kinds = set(map(type, values))
        if kinds <= self._open:  # A round trip in C is quicker than a walk in Python.
            return _is_plain_json(list(values))
        if len(kinds) > 1:
            return all(map(self.has, values))
        if (kind := kinds.pop()) in self._tests_of_many and len(values) >= _MANY:
            return self._tests_of_many[kind](values)
        return kind in self.tests and all(map(self.tests[kind], values))

    def _add(self, expected: Any, kept: Callable[[types.Type], Kept]) -> None:
        if any(getattr(expected, name, None) is not None for name in _CONSTRAINTS):
            return
        match expected:
            case types.Metadata():
                self._add(expected.type, kept)
            case types.UnionType():
                for member in expected.types:
                    self._add(member, kept)
            case types.AnyType():
                self.types |= {NoneType, bool, int, str}
                self.tests |= {float: isfinite, list: self.has_all, dict: _dict_test(expected, self)}
                self._open |= {*self.types, *self.tests}
            case types.FloatType():
                self.tests[float] = isfinite
            case types.DateTimeType():
                self.tests[datetime] = lambda value: (value.tzinfo is UTC or value.tzinfo is None) and not value.fold
            case types.EnumType():
                self.types.add(expected.cls)
            case types.LiteralType():
                for kind in set(map(type, expected.values)):
                    self.tests[kind] = {each for each in expected.values if type(each) is kind}.__contains__
            case types.CollectionType() if type(expected) in _COLLECTIONS:
                self.tests[_COLLECTIONS[type(expected)]] = kept(expected.item_type).has_all
            case types.DictType() if type(expected.key_type) in _KEYS and kept(expected.key_type).types:
                self.tests[dict] = _dict_test(expected.key_type, kept(expected.value_type))
                if isinstance(expected.value_type, types.AnyType) and str in _KEYS[type(expected.key_type)]:
                    self._open.add(dict)
            case types.TupleType():
                self.tests[tuple] = _tuple_test(list(map(kept, expected.item_types)))
            case types.NamedTupleType() if isinstance(expected.cls, type):
                self.tests[expected.cls] = _tuple_test([kept(field.type) for field in expected.fields])
            case types.TypedDictType():
                self.tests[dict] = _fields_test({field.name: kept(field.type) for field in expected.fields}, dict)
            case types.DataclassType() | types.StructType() if _is_only_fields(expected):
                fields = {field.name: kept(field.type) for field in expected.fields}
                self.tests[expected.cls] = _fields_test(fields, expected.cls)
                self._tests_of_many[expected.cls] = _columns_test(fields, expected.cls)
            case _ if type(expected) in _SCALARS:
                self.types.add(_SCALARS[type(expected)])


def _is_plain_json(value: Any) -> bool:
    try:
        return is_same_plain_data(value, msgspec.json.decode(msgspec.json.encode(value)))
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return False


def _dict_test(key: types.Type, items: Kept) -> Test:
    keys = _KEYS[type(key)]
    return lambda value: keys.issuperset(map(type, value)) and items.has_all(value.values())


def _tuple_test(items: list[Kept]) -> Test:
    return lambda value: len(value) == len(items) and all(map(Kept.has, items, value))


def _is_only_fields(expected: Any) -> bool:
    """Whether JSON holds all the fields of the class, and none of its own code runs as it is decoded."""
    kind = expected.cls
    if not isinstance(kind, type) or any(hasattr(kind, name) for name in _HOOKS):
        return False
    is_validated = any(field.validator or field.converter for field in getattr(kind, "__attrs_attrs__", ()))
    return not is_validated and not any(field.name.startswith("_") for field in expected.fields)


def _fields_test(fields: dict[str, Kept], kind: type) -> Test:
    """Passes an object or a dict that has all these fields and nothing else."""
    has_dict = kind.__dictoffset__ != 0

    def test(value: Any) -> bool:
        if has_dict:
            value = value.__dict__
        for name, kept in fields.items():
            if type(part := value.get(name, ...)) not in kept.types and not kept.has(part):
                return False
        return len(value) == len(fields)

    def test_slots(value: Any) -> bool:
        for name, kept in fields.items():
            if type(part := getattr(value, name, ...)) not in kept.types and not kept.has(part):
                return False
        return True

    return test if has_dict or kind is dict else test_slots


def _columns_test(fields: dict[str, Kept], kind: type) -> Test:
    """Like `_fields_test` for each of many objects, but takes one field of them all at a time, which loops in C."""
    has_dict = kind.__dictoffset__ != 0
    columns = [(itemgetter(name) if has_dict else attrgetter(name), kept) for name, kept in fields.items()]

    def test(values: Collection[Any]) -> bool:
        if has_dict:
            values = list(map(vars, values))
            if set(map(len, values)) != {len(fields)}:
                return False
        try:
            return all(kept.has_all(list(map(get, values))) for get, kept in columns)
        except (KeyError, AttributeError):
            return False

    return test
