"""Lets one of bullwork's classes, such as `Failure`, be in a union with any type. msgspec allows only some unions."""

from __future__ import annotations

from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from msgspec import Raw

from bullwork.serialization import json_text, notes, objects, pydantic_types

_TAG = "$bullwork"


class Tagged(msgspec.Struct, frozen=True, tag=True, tag_field=_TAG):
    """Its JSON names its class, under a key that no user's value has."""


def encode(value: Tagged) -> bytes:
    """The JSON, with a note that restores the class even for a parameter that has no annotation."""
    return notes.attach(json_text.encode(value), notes.Note(member_of=objects.class_path(type(value))))


def adapted(annotation: Any) -> Any:
    """The annotation, with a stand-in for each union that has a tagged class and that msgspec cannot decode."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if type(origin or annotation).__name__ == "TypeAliasType":
        meant = origin.__value__[parts] if origin else annotation.__value__
        return annotation if (changed := adapted(meant)) is meant else changed
    if origin in (Union, UnionType) and (kind := next(filter(_is_tagged, parts), None)):
        with suppress(TypeError):
            json_text.decoder(annotation)
            if Any not in parts:
                return annotation
        return _either(kind, adapted(Union[tuple(part for part in parts if part is not kind)]))  # noqa: UP007
    changed = (adapted(parts[0]), *parts[1:]) if origin is Annotated else tuple(map(adapted, parts))
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return annotation
    return (Union if origin is UnionType else origin)[changed]


def takes(kind: Any, tagged: type[Tagged]) -> bool:
    """Whether this class, from an adapted annotation, is the tagged one or stands for a union with it."""
    return tagged in (kind, getattr(kind, "tagged", None))


def _is_tagged(kind: Any) -> bool:
    return isinstance(kind, type) and Tagged in kind.__mro__


def _either(kind: type[Tagged], other: Any) -> Any:
    decode, decode_other = json_text.decoder(kind).decode, json_text.decoder(pydantic_types.adapted(other)).decode
    tag = msgspec.json.encode(_TAG)

    def validate_json(data: bytes) -> Any:
        is_tagged = tag in data and data.startswith(b"{") and _TAG in msgspec.json.decode(data, type=dict[str, Raw])
        return decode(data) if is_tagged else decode_other(data)

    return pydantic_types.StandIn("Either", (), {"model_validate_json": validate_json, "tagged": kind})
