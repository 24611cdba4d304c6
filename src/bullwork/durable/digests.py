"""Checksums that tell whether a call has the same arguments as in an earlier run, in any process.

The arguments themselves are not stored, so a step may take a connection, a client or a secret. A parameter or a field
that has its default is left out, so a deploy can add one while jobs wait.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

import msgspec

from bullwork.model.definition import TaskDefinition
from bullwork.model.plain import plain
from bullwork.serialization import objects, scalars

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_EMPTY = frozenset({list, dict, set, frozenset, tuple})
#: Marks a default that a factory makes. Only an empty collection is recognised as equal to it.
_FROM_FACTORY = object()


def _substitute(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if (simple := scalars.simplified(value)) is not value:
        return simple
    # A Django model instance is identified by its primary key, as SQLAlchemy's is in `_comparable`. Any other object is
    # left out of the checksum.
    return key if isinstance(key := getattr(value, "pk", None), int | str | UUID) else None


_encode = msgspec.json.Encoder(enc_hook=_substitute, order="deterministic").encode


def of_arguments(task: TaskDefinition, named: Mapping[str, Any]) -> int:
    return zlib.crc32(_encoded_arguments(task, named))


def of_calls(tasks: Mapping[str, TaskDefinition], calls: Iterable[tuple[str, bytes]]) -> int:
    """One checksum of several jobs, each given as its task's name and its data."""
    digest = 0
    for name, data in calls:
        try:
            parameters = tasks[name].parameters
            encoded = _encoded_arguments(tasks[name], parameters.by_name(parameters.decode(data)))
        except Exception:  # The task is another service's, or the call still lacks the result before it.
            encoded = _unordered(plain(data))
        digest = zlib.crc32(encoded, digest)
    return digest


def _encoded_arguments(task: TaskDefinition, named: Mapping[str, Any]) -> bytes:
    defaults, kept = _parameter_defaults(task), {}
    for name, value in named.items():
        try:
            if name not in defaults or not _is_default(value, defaults[name]):
                kept[name] = value if type(value) in _SCALARS else msgspec.Raw(_encode(_comparable(value)))
        except Exception:  # Users' objects can raise anything, and may contain themselves.
            kept[name] = None
    try:
        return _encode(kept)
    except UnicodeError:
        return ascii(sorted((name, value) for name, value in kept.items() if type(value) is str)).encode()


def _comparable(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else _comparable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(_encode(_comparable(item)).decode() for item in value)
    if isinstance(value, dict):
        return {_encode(_comparable(key)).decode(): _comparable(item) for key, item in value.items()}
    if hasattr(kind, "__mapper__") and (sqlalchemy := sys.modules.get("sqlalchemy")):
        return _comparable(sqlalchemy.inspect(value).identity)
    if (fields := _field_defaults(kind)) is None:
        return value
    found = ((name, getattr(value, name, None), default) for name, default in fields.items())
    return {name: _comparable(item) for name, item, default in found if not _is_default(item, default)}


def _is_default(value: Any, default: Any) -> bool:
    if default is _FROM_FACTORY:
        return type(value) in _EMPTY and not value
    return value is default or (type(value) is type(default) and value == default)


@functools.lru_cache(maxsize=1024)
def _parameter_defaults(task: TaskDefinition) -> dict[str, Any]:
    every = task.parameters.signature.parameters.values()
    return {each.name: each.default for each in every if each.default is not each.empty}


@functools.lru_cache(maxsize=1024)
def _field_defaults(kind: Any) -> dict[str, Any] | None:
    """None for a class that has no fields. A required field has its library's mark in place of a default."""
    fields: Iterable[tuple[str, Any]]
    if dataclasses.is_dataclass(kind):
        fields = ((each.name, each) for each in dataclasses.fields(kind))
    elif issubclass(kind, msgspec.Struct):
        fields = ((each.name, each) for each in msgspec.structs.fields(kind))
    elif objects.is_model(kind):
        fields = kind.model_fields.items()
    else:
        return None
    return {name: _FROM_FACTORY if callable(each.default_factory) else each.default for name, each in fields}


def _unordered(value: Any) -> bytes:
    """The order within a list is left out, since a set's differs from process to process."""
    if isinstance(value, dict):
        return b"{%b}" % b",".join(sorted(_encode(key) + _unordered(item) for key, item in value.items()))
    if isinstance(value, list):
        return b"[%b]" % b",".join(sorted(map(_unordered, value)))
    return _encode(value)
