"""JSON for users' values, with the rule that a value arrives equal or is refused when it is sent."""

from __future__ import annotations

import dataclasses
import math
import os
import reprlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any, get_args, get_origin

import msgspec

MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100

_TOO_DEEP = f"it is nested too deeply, or contains itself; the limit is {MAX_DEPTH} levels"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class CodecError(ValueError):
    """Says what is wrong with a value. The caller adds whose value it is."""


def _encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True).encode())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    for plain in (str, int, float):
        if isinstance(value, plain):
            return plain(value)
    if hasattr(value, "__get_pydantic_core_schema__"):
        from pydantic import TypeAdapter

        return msgspec.Raw(TypeAdapter(type(value)).dump_json(value))
    raise TypeError(
        f"a {type(value).__qualname__} cannot be stored as JSON. "
        "Use plain data, a dataclass or a model, or pass an id that the task can look up"
    )


def _decode_other(expected: Any, value: Any) -> Any:
    if hasattr(expected, "model_validate_json"):
        return expected.model_validate_json(msgspec.json.encode(value))
    if isinstance(expected, type) and issubclass(expected, os.PathLike) and isinstance(value, str):
        return expected(value)  # type: ignore[call-arg]
    if expected is object:
        return value
    kind, parts = get_origin(expected) or expected, get_args(expected) or (Any, Any)
    if kind is Iterable:
        return _convert(value, list[parts[0]])  # type: ignore[valid-type]
    if kind in (Counter, OrderedDict):
        return kind(_convert(value, dict[parts[0], int if kind is Counter else parts[1]]))  # type: ignore[misc,valid-type]
    raise TypeError(f"Expected `{getattr(expected, '__name__', expected)}`, got `{type(value).__name__}`")


def _convert(value: Any, annotation: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value), type=annotation, dec_hook=_decode_other)


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
encode_sorted = msgspec.json.Encoder(enc_hook=_encode_other, order="deterministic").encode


def decoder(annotation: Any) -> msgspec.json.Decoder[Any]:
    """Raises TypeError for an annotation that JSON cannot restore."""
    return msgspec.json.Decoder(annotation, dec_hook=_decode_other)


PLAIN = decoder(Any)


def encode(value: Any) -> bytes:
    try:
        data = _encode(value)
    except RecursionError:
        raise CodecError(_TOO_DEEP) from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise CodecError(str(error)) from None
    if len(data) > 2 * MAX_DEPTH:
        _check_limits(data)
    return data


def decode(data: bytes, using: msgspec.json.Decoder[Any] = PLAIN) -> Any:
    try:
        return using.decode(data)
    except RecursionError:
        raise CodecError(_TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CodecError(str(error)) from None


def encode_faithfully(value: Any, using: msgspec.json.Decoder[Any] = PLAIN) -> bytes:
    """Encodes the value, and proves that the decoder gives it back."""
    data = encode(value)
    try:
        arrived = decode(data, using)
    except CodecError as error:
        raise explained(error, value) from None
    if not isinstance(value, msgspec.Raw):  # It is JSON already, and decoding it was the proof.
        require_equal(value, arrived)
    return data


def explained(error: CodecError, value: Any) -> CodecError:
    """msgspec writes NaN as null, so a complaint about null may really be about a NaN."""
    if "`null`" in str(error) and _holds_non_finite(msgspec.to_builtins(value, enc_hook=repr)):
        return CodecError("it holds NaN or an infinity, which JSON cannot store. Use None or a string")
    return error


def require_equal(sent: Any, arrived: Any, path: str = "$") -> None:
    if sent == arrived:
        return
    sent_parts, arrived_parts = _parts(sent), _parts(arrived)
    same_kind = isinstance(sent, type(arrived))
    if same_kind and sent_parts and arrived_parts and sent_parts.keys() == arrived_parts.keys():
        # Either a part differs, or this is a class without __eq__ whose parts are all equal.
        for key, part in sent_parts.items():
            step = f".{key}" if isinstance(key, str) else f"[{key!r}]"
            require_equal(part, arrived_parts[key], path + step)
        if type(sent) is type(arrived):
            return
    # An ambiguous wall time never equals a time in another zone, even at the same instant.
    if same_kind and isinstance(sent, datetime) and sent.astimezone(UTC) == arrived.astimezone(UTC):
        return
    if isinstance(sent, float) and not math.isfinite(sent):
        raise CodecError(f"`{path}` is NaN or an infinity, which JSON cannot store. Use None or a string")
    raise CodecError(
        f"`{path}` is the {type(sent).__name__} {reprlib.repr(sent)} but would arrive as the "
        f"{type(arrived).__name__} {reprlib.repr(arrived)}. Annotate it with its exact type, or convert it"
    )


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _holds_non_finite(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return any(map(_holds_non_finite, (_parts(value) or {}).values()))


def _check_limits(data: bytes) -> None:
    if len(data) > MAX_BYTES:
        raise CodecError(
            f"it takes {len(data):,} bytes as JSON; the limit is 16 MiB. Store it elsewhere and pass a reference"
        )
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.split(b'"')[::2])
    if max(accumulate(map(_DEPTH_STEP.__getitem__, outside_strings)), default=0) > MAX_DEPTH:
        raise CodecError(_TOO_DEEP)
