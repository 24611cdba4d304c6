"""Describes all that a handler could see of a value. It shares no code with bullwork's own comparison."""

import dataclasses
import enum
from collections import defaultdict
from datetime import datetime, time

import attrs
import msgspec
import pydantic


def observe(value):
    return [f"{type(value).__module__}.{type(value).__qualname__}", _inside(value)]


def _inside(value):
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, pydantic.BaseModel):
        parts = (sorted(vars(value).items()), value.model_extra, value.__pydantic_private__)
        return [sorted(value.model_fields_set), *map(observe, parts)]
    if dataclasses.is_dataclass(value):
        return observe(sorted(vars(value).items()))
    if isinstance(value, msgspec.Struct):
        return observe(msgspec.structs.asdict(value))
    if attrs.has(type(value)):
        return observe(attrs.asdict(value, recurse=False))
    if isinstance(value, dict):
        factory = repr(value.default_factory) if isinstance(value, defaultdict) else None
        return [factory, *([observe(key), observe(item)] for key, item in value.items())]
    if isinstance(value, set | frozenset):
        return sorted(map(observe, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(observe, value))
    if isinstance(value, datetime | time):
        return [value.isoformat(), value.fold, repr(value.tzinfo)]
    return repr(value)
