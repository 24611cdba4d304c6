"""Rewrites JSON so that `1.0` or `true` is `1` wherever the annotation takes an int and not that value."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import inspect as types

from bullwork.serialization import json_text

# Above this, a float cannot hold every whole number, so it may be an id that has lost its last digits.
_EXACT_BELOW = 2**53
_AS_WRITTEN = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text.encode()))
_OBJECTS = (types.StructType, types.DataclassType, types.TypedDictType)


def coerced(data: bytes, annotation: Any, source: type) -> bytes:
    """The JSON with values of the type `source` rewritten as ints where needed.

    `source` is float, since spreadsheets and pandas write whole numbers so, or bool, which Python counts as an int.
    """
    value = json_text.decode(data, _AS_WRITTEN)
    return json_text.encode(_fitted(value, [types.type_info(annotation)], msgspec.Raw if source is float else source))


def _fitted(value: Any, expected: list[Any], source: type) -> Any:
    """`expected` are the types of which the value must be one."""
    kinds = [member for kind in expected for member in _members(kind)]
    if isinstance(value, dict):
        return {key: _fitted(item, _at_key(kinds, key), source) for key, item in value.items()}
    if isinstance(value, list):
        return [_fitted(item, _at_index(kinds, index), source) for index, item in enumerate(value)]
    if type(value) is not source:
        return value
    takes_int, classes = any(map(_takes_int, kinds)), set(map(type, kinds))
    if isinstance(value, bool):
        return int(value) if (takes_int or types.FloatType in classes) and types.BoolType not in classes else value
    if not takes_int or classes & {types.FloatType, types.DecimalType}:
        return value
    text = msgspec.json.encode(value).decode()
    # Decimal sees a fraction that is too small for a float. It raises for an absurd exponent.
    with suppress(ArithmeticError):
        if abs(number := float(text)) < _EXACT_BELOW and Decimal(text) == int(number):
            return int(number)
    return value


def _members(kind: Any) -> list[Any]:
    if isinstance(kind, types.Metadata):
        return _members(kind.type)
    return [each for member in kind.types for each in _members(member)] if isinstance(kind, types.UnionType) else [kind]


def _takes_int(kind: Any) -> bool:
    if isinstance(kind, types.EnumType):
        return any(type(member.value) is int for member in kind.cls)
    if isinstance(kind, types.LiteralType):
        return any(type(value) is int for value in kind.values)
    return isinstance(kind, types.IntType)


def _at_key(kinds: list[Any], key: str) -> list[Any]:
    fields = [field for kind in kinds if isinstance(kind, _OBJECTS) for field in kind.fields]
    values = [kind.value_type for kind in kinds if isinstance(kind, types.DictType)]
    return values + [field.type for field in fields if field.encode_name == key]


def _at_index(kinds: list[Any], index: int) -> list[Any]:
    found: list[Any] = []
    for kind in kinds:
        if isinstance(kind, types.CollectionType):
            found.append(kind.item_type)
        elif isinstance(kind, types.TupleType):
            found += kind.item_types[index : index + 1]
        elif isinstance(kind, types.NamedTupleType):
            found += [field.type for field in kind.fields[index : index + 1]]
    return found
