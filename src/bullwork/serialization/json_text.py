"""Turns values into JSON and back, within the limits. It does not check that they come back the same."""

from __future__ import annotations

import os
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args, get_origin

import msgspec

from bullwork.serialization import model_input, objects, scalars, unvalidated

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100

TOO_DEEP = f"it is nested too deeply, or contains itself; the limit is {MAX_DEPTH} levels"
SECRET = "a secret, which would be stored in clear. Pass a name or an id with which the task can look it up"

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_BAD_TIME = re.compile(r"(?:RFC3339 encoded |ISO8601 |Expected `|should be a valid )(datetime|date|time|duration)\b")
_GOOD_TIMES = {"datetime": "2030-01-31T09:00:00Z", "date": "2030-01-31", "time": "09:00:00", "duration": "PT1H30M"}


class CodecError(ValueError):
    """Says what is wrong with a value. The caller adds which task, signal or option the value is for."""


class UnknownField(CodecError):
    """The sender's model has a field that this process's version of it does not read."""


def _encode_other(value: Any) -> Any:
    if objects.is_model(value):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True).encode())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if objects.is_secret(value):
        raise TypeError(f"it holds {SECRET}")
    if (simple := scalars.simplified(value)) is not value:
        return simple
    if scalars.standard_base(value.__class__) and value != value:
        raise TypeError(f"a {type(value).__name__} is a missing value, which JSON cannot store. Use None")
    # Before pydantic 2.10, its URL classes were in pydantic_core and had no schema of their own.
    if hasattr(value, "__get_pydantic_core_schema__") or type(value).__module__.startswith("pydantic_core"):
        from pydantic import TypeAdapter

        return msgspec.Raw(TypeAdapter(type(value)).dump_json(value))
    name = type(value).__qualname__
    if isinstance(value, bool | tuple | frozenset | None):  # msgspec asks about these only when they are keys.
        raise TypeError(f"a {name} cannot be a key in JSON. Use text as the keys, or a list of pairs")
    advice = "Use plain data, a dataclass or a pydantic model, or pass an id that the task can look up"
    if hasattr(value, "__fields_set__"):
        advice = "Pydantic 1's models are not supported. Use pydantic 2, or pass its dict()"
    elif hasattr(type(value), "_meta") and hasattr(type(value), "pk"):
        advice = "Pass the primary key of a Django model instance, as in obj.pk, and look the row up in the task"
    elif isinstance(value, Iterable):
        advice = f"Convert it with {'dict' if isinstance(value, Mapping) else 'list'}(), or pass an id to look it up by"
    raise TypeError(f"a {name} cannot be stored as JSON. {advice}")


def _encode_other_without_unset(value: Any) -> Any:
    if not objects.is_model(value):
        return _encode_other(value)
    dumped = PLAIN.decode(value.model_dump_json(by_alias=True, round_trip=True))
    model_input.drop_unset(value, dumped)
    return dumped


def _encode_other_as_input(value: Any) -> Any:
    return model_input.as_input(value) if hasattr(type(value), "model_fields") else _encode_other(value)


def _decode_other(expected: Any, value: Any) -> Any:
    if objects.is_model(expected):
        return unvalidated.validated(expected, value, _convert)
    kind, parts = get_origin(expected) or expected, get_args(expected) or (Any, Any)
    if kind is Iterable:
        return _convert(value, list[parts[0]])  # type: ignore[valid-type]
    if kind is defaultdict:
        return defaultdict(None, _convert(value, dict[parts[0], parts[1]]))  # type: ignore[valid-type]
    if kind in (Counter, OrderedDict):
        return kind(_convert(value, dict[parts[0], int if kind is Counter else parts[1]]))  # type: ignore[misc,valid-type]
    if isinstance(kind, type):
        if issubclass(kind, os.PathLike) and isinstance(value, str):
            return kind(value)  # type: ignore[call-arg]
        if base := scalars.standard_base(kind):
            return scalars.converted(_convert(value, base), base, kind)
        if scalars.is_numpy_number(kind) and isinstance(value, int | float):
            return kind(value)
        if isinstance(value, kind):
            return value
    raise TypeError(f"Expected `{getattr(expected, '__name__', expected)}`, got `{type(value).__name__}`")


def can_decode(kind: Any) -> bool:
    """Whether `_decode_other` can make this class, which msgspec itself cannot."""
    is_known = objects.is_model(kind) or issubclass(kind, os.PathLike) or scalars.standard_base(kind) is not None
    return is_known or scalars.is_numpy_number(kind) or kind in (object, Iterable, Counter, OrderedDict, defaultdict)


def _convert(value: Any, annotation: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value), type=annotation, dec_hook=_decode_other)


Writer = Callable[[Any], bytes]

#: Three ways to write a pydantic model: as it dumps itself, the same without its unset fields, and as the input that
#: its validation reads.
AS_OUTPUT: Writer = msgspec.json.Encoder(enc_hook=_encode_other).encode
WITHOUT_UNSET: Writer = msgspec.json.Encoder(enc_hook=_encode_other_without_unset).encode
AS_INPUT: Writer = msgspec.json.Encoder(enc_hook=_encode_other_as_input).encode
encode_sorted = msgspec.json.Encoder(enc_hook=_encode_other, order="deterministic").encode


def decoder(annotation: Any) -> msgspec.json.Decoder[Any]:
    """Raises TypeError for an annotation that JSON cannot restore."""
    return msgspec.json.Decoder(annotation, dec_hook=_decode_other)


PLAIN = decoder(Any)


def encode(value: Any, write: Writer = AS_OUTPUT) -> bytes:
    try:
        data = write(value)
    except RecursionError:
        raise CodecError(TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise CodecError(str(error)) from None
    if len(data) > 2 * MAX_DEPTH:
        check_limits(data)
    return data


def decode(data: bytes, using: msgspec.json.Decoder[Any] = PLAIN) -> Any:
    try:
        return using.decode(data)
    except RecursionError:
        raise CodecError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError, OverflowError) as error:
        bad = _BAD_TIME.search(str(error))
        raise CodecError(f'{error}. Write a {bad[1]} like "{_GOOD_TIMES[bad[1]]}"' if bad else str(error)) from None


def check_limits(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise CodecError(
            f"it takes {len(data):,} bytes as JSON; the limit is 16 MiB. Store it elsewhere and pass a reference"
        )
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _is_too_deep(data):
        raise CodecError(TOO_DEEP)


def _is_too_deep(data: bytes) -> bool:
    """Uses only methods of `bytes`, which are many times faster than a loop over the JSON."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Few strings contain a bracket, so most are now empty. Dropping those first leaves little to split.
    structure = data.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")  # Each pass removes the innermost level.
        if not brackets:
            return False
    return True
