"""Calls whose first argument is a result that does not exist yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments
from bullwork.serialization import codec, notes
from bullwork.serialization.notes import Note
from bullwork.serialization.parameters import Parameters
from bullwork.serialization.readers import BY_NAME


class ResultSlot(msgspec.Struct, frozen=True, array_like=True):
    """Where the previous result goes in a job's data. It is stored, so filling it needs no knowledge of the task."""

    #: None for a raw task, whose data is the result itself.
    parameter: str | None
    #: The parameter is `*args`.
    is_list: bool = False

    def fill(self, data: bytes, previous: bytes) -> bytes:
        """Raises CodecError if the data would be past a limit."""
        if self.parameter is None:
            return codec.encode(Raw(previous))
        if not (self.is_list or data.endswith(notes.END) or previous.endswith(notes.END)):
            return codec.encode({self.parameter: Raw(previous), **BY_NAME.decode(data)})
        (data, note), (previous, value_note) = notes.detach(data), notes.detach(previous)
        note = replace(note or notes.NOTHING, unvalidated=notes.unvalidated_in([note, value_note]))
        fields, field_notes = BY_NAME.decode(data), dict(note.fields or {})
        value: object = Raw(previous)
        if self.is_list:
            others = msgspec.json.decode(fields.pop(self.parameter, b"[]"), type=list[Raw])
            other_notes = notes.for_each(field_notes.pop(self.parameter, notes.NOTHING).items, len(others))
            items = notes.by_position([value_note, *other_notes])
            value, value_note = [value, *others], Note(items=items) if items else None
        if value_note is not None:
            field_notes[self.parameter] = value_note
        return notes.attach(codec.encode({self.parameter: value, **fields}), replace(note, fields=field_notes or None))


def after_previous(
    task: BoundTask[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[bytes, ResultSlot]:
    """Checks and encodes the arguments that follow the previous result."""
    if args or kwargs:
        return _encode(task.name, task.parameters, task.options.raw, args, kwargs)
    return _encode_no_arguments(task.name, task.parameters, task.options.raw)


@lru_cache(maxsize=1024)
def _encode_no_arguments(task: str, parameters: Parameters, is_raw: bool) -> tuple[bytes, ResultSlot]:
    """Most later steps of a chain take only the previous result, and so always get the same answer."""
    return _encode(task, parameters, is_raw, (), {})


def _encode(
    task: str, parameters: Parameters, is_raw: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[bytes, ResultSlot]:
    interface = parameters.interface
    first = interface.positional[0] if interface.positional else interface.rest
    if first is None:
        raise InvalidArguments(
            f"{task} has no positional parameter to take the previous result. Use .si(...) to ignore it."
        )
    advice = f"With .s(...), {first!r} takes the previous result; .si(...) ignores that result."
    if first in kwargs:
        raise InvalidArguments(f"{task} was given {first!r} twice. {advice}")
    try:
        data, name = parameters.encode_after_previous(args, kwargs)
    except InvalidArguments as error:
        raise InvalidArguments(f"{error} {advice}") from None
    return data, ResultSlot(None if is_raw else name, name == interface.rest)
