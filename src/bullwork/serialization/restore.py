"""Applies notes to a decoded value.

The reader's annotation may differ from the sender's, after a deploy or in the next step of a workflow. So a note that
does not suit the value it meets is skipped.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec

from bullwork.serialization import json_text, model_input, objects, tagged
from bullwork.serialization.json_text import CodecError, UnknownField
from bullwork.serialization.notes import Note, for_each

NUMBERS = (bool, int, float)
COLLECTIONS = (list, tuple, set, frozenset)
MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
FACTORIES = (*NUMBERS, *COLLECTIONS, dict, str, Counter, Decimal)
TEXT_TYPES = (bytes, Decimal, UUID, datetime, date, time, timedelta)

_BY_NAME: dict[str | None, Any] = {kind.__name__: kind for kind in (*FACTORIES, *MAPPINGS, *TEXT_TYPES)}


def restored(value: Any, note: Note | None) -> Any:
    """The value with its note applied. The given value may be changed in place."""
    if note is None:
        return value
    if note.value is not None:
        value = replacement(value, note)
    if (names := objects.field_names(type(value))) is not None:
        _object(value, note.if_object or note, names)
    elif isinstance(value, dict):
        value = _mapping(value, note)
    elif isinstance(value, COLLECTIONS):
        value = _collection(value, note)
    elif isinstance(value, (datetime, time)):
        value = _time(value, note)
    elif type(value) in NUMBERS and _BY_NAME.get(note.cast) in NUMBERS:
        cast = _BY_NAME[note.cast](value)
        value = cast if cast == value else value
    return value if note.member_of is None else _member(value, note.member_of, note.needs_class)


def replacement(value: Any, note: Note) -> Any:
    """The value that `note.value` holds, which takes the place of the decoded one."""
    assert note.value is not None
    kind = _BY_NAME.get(note.type, Any)
    if note.type == "Path":
        import pathlib

        kind = pathlib.Path
    if note.subclass is not None:
        if objects.field_names(type(value)) is None:
            return value
        kind = objects.subclass_named(type(value), note.subclass)
        if kind is None:
            raise CodecError(f"it holds a {note.subclass}, which is not a subclass of {type(value).__name__} here")
    return json_text.decode(note.value.encode(), decoder_of(kind))


def in_order(collection: Any) -> list[Any]:
    """The items as a list. Those of a set are sorted, since its own order differs from process to process."""
    return sorted(collection, key=repr) if isinstance(collection, (set, frozenset)) else list(collection)


@lru_cache(maxsize=1024)
def decoder_of(kind: Any) -> msgspec.json.Decoder[Any]:
    try:
        return json_text.decoder(kind)
    except (TypeError, NameError) as error:
        raise CodecError(f"the annotations of {kind.__name__} cannot be used: {error}") from None


def _each(values: list[Any], notes: list[Note | None] | None) -> list[Any]:
    return list(map(restored, values, for_each(notes, len(values)))) if notes else values


def _mapping(value: dict[Any, Any], note: Note) -> Any:
    if note.order or note.keys or note.items:
        entries = list(value.items())
        if note.order and sorted(note.order) == list(range(len(entries))):
            entries = [entries[position] for position in note.order]
        keys, items = _each([key for key, _ in entries], note.keys), _each([item for _, item in entries], note.items)
        value.clear()
        for key, item in zip(keys, items, strict=True):
            value[key] = item
    for name, inner in (note.fields or {}).items():
        if name in value:
            value[name] = restored(value[name], inner)
    kind = _BY_NAME.get(note.cast)
    if kind is defaultdict:
        return defaultdict(_BY_NAME.get(note.factory), value)
    return kind(value) if kind in MAPPINGS else value


def _collection(value: Any, note: Note) -> Any:
    if note.cast is None and type(value) is list:
        return _each(value, note.items)
    cast = _BY_NAME.get(note.cast)
    if cast not in COLLECTIONS and not note.items:
        return value
    make = cast if cast in COLLECTIONS else getattr(value, "_make", type(value))
    return make(_each(in_order(value), note.items))


def _time(value: datetime | time, note: Note) -> datetime | time:
    value, offset = value.replace(fold=note.fold) if note.fold else value, value.utcoffset()
    if note.zone is None or offset is None:
        return value
    # This machine may lack the zone, or have other rules for it. The instant matters most.
    if note.zone and (zone := _zone_named(note.zone)) and (zoned := _in_zone(value, zone)).utcoffset() == offset:
        return zoned
    return _in_zone(value, timezone(offset))


def _in_zone(value: datetime | time, zone: tzinfo) -> datetime | time:
    # For a datetime, `combine` takes a quarter of the time that `replace` does.
    return datetime.combine(value, value.time(), zone) if type(value) is datetime else value.replace(tzinfo=zone)


@lru_cache(maxsize=1024)
def _zone_named(name: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        return None


def _object(value: Any, note: Note, fields: tuple[str, ...]) -> None:
    given: Any = getattr(value, "__pydantic_fields_set__", None)
    if not (note.fields or note.set or note.unset) and (given is None or given.issuperset(note.read or ())):
        return
    names: dict[str, str | None] = {}
    # The names need looking up only if the model has changed since it was sent, or its JSON lacks a field.
    if given is not None and (note.set or not given.issuperset(_mentioned(note))):
        names = _names_in_model(value, note)
    if note.fields:
        state = objects.state(value, fields)
        for old_name, inner in note.fields.items():
            name = names.get(old_name) or old_name
            if name in state or (inner.value is not None and objects.can_gain(value, name)):
                part = restored(state.get(name), inner)
                if part is not state.get(name, state):
                    try:  # noqa: SIM105  It is faster than suppress().
                        objects.set_attribute(value, name, part)
                    except AttributeError:
                        pass
    if given is not None and note.unset:
        given.difference_update(map(names.get, note.unset) if names else note.unset)
    if given is not None and note.set:
        given.update(filter(None, map(names.get, note.set)))


def _mentioned(note: Note) -> Iterable[str]:
    return (*(note.read or ()), *(note.unset or ()), *(note.set or ()), *(note.fields or ()))


def _names_in_model(model: Any, note: Note) -> dict[str, str | None]:
    """What this version of the model calls each field in the note. Raises UnknownField if it has lost a value."""
    read, unset, was_read = note.read or (), note.unset or (), model.model_fields_set
    names = {name: model_input.field_now_named(model, name) for name in _mentioned(note)}
    # A field that is gone is no loss if the sender had not set it.
    lost = [name for name in read if (names[name] or name) not in was_read and (names[name] or name not in unset)]
    if note.read is not None:
        lost += [name for name in note.set or () if names[name] is None]
    if lost:
        raise UnknownField(f"the sender's {type(model).__name__} has a field {lost[0]!r}, which this one does not read")
    return names


def _member(value: Any, path: str, is_needed: bool) -> Any:
    kind: Any = objects.loaded_class(path)
    with suppress(ValueError, TypeError):
        if issubclass(kind, Enum):
            return kind(value)
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            return kind._make(value)
        if issubclass(kind, tagged.Tagged) and isinstance(value, dict):
            return json_text.decode(json_text.encode(value), decoder_of(kind))
    if is_needed:
        raise CodecError(f"it holds a member of {path}, which this process has not imported")
    return value
