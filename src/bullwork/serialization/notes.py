"""What JSON cannot say about a value, and where that is stored.

Notes follow the JSON as white space, which every JSON reader skips. So the data keeps its documented form, Node and
older workers read it as they always have, and notes go wherever the bytes go: into results and workflows too. A tool
that edits the JSON drops them, as it should, since they describe the value before the edit.

The format is a line feed, some bytes written as bits (a space is 0 and a tab is 1), and a tab. The first byte is the
format's version. The others are the JSON of a `Note`, compressed with raw deflate.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import msgspec

from bullwork.serialization.json_text import MAX_BYTES, CodecError, check_limits

VERSION = 1
#: The last byte of data that has notes.
END = b"\t"

_TO_SPACE = bytes.maketrans(b"01", b" \t")
_TO_BITS = bytes.maketrans(b" \t", b"01")
_MOST_UNPACKED = 4 * MAX_BYTES
#: How many notes are allowed beyond one for each value in the JSON. They are for parts such as private attributes.
_SPARE_NOTES = 200_000
#: Most calls of one task have the same note, so up to 256 notes of under 1,000 bytes are cached.
_MOST_REMEMBERED, _SHORT = 256, 1000


class Note(msgspec.Struct, omit_defaults=True):
    """How to get from a decoded value to the one that was sent. The steps apply in this order."""

    #: JSON to use in its place, decoded as the standard type `type` or as its own subclass `subclass`.
    value: str | None = None
    type: str | None = None
    subclass: str | None = None
    #: For a dict: the position that each entry has now, in the order that they should have.
    order: list[int] | None = None
    #: Notes on its parts. `fields` is for attributes and text keys, by name. `keys` and `items` go by position, and a
    #: list with only one note applies to every position.
    fields: dict[str, Note] | None = None
    keys: list[Note | None] | None = None
    items: list[Note | None] | None = None
    #: The standard class of number or collection to convert it to, and a defaultdict's factory.
    cast: str | None = None
    factory: str | None = None
    #: The enum or named tuple that it is, as `module:name`.
    member_of: str | None = None
    #: The plain value would not equal the member, so a reader that has not imported its class must refuse the data.
    needs_class: bool = False
    #: For a time: its zone's name, or "" for a fixed offset.
    zone: str | None = None
    fold: int = 0
    #: For a pydantic model: the names to take out of its `model_fields_set`, and to put in.
    unset: list[str] | None = None
    set: list[str] | None = None
    #: For a model in a call: the fields that its JSON gives. A reader that would lose one must not run the job.
    read: list[str] | None = None
    #: For an object in a result that has no annotation: the note to use if the reader does decode it as an object.
    if_object: Note | None = None
    #: For a whole result: a decorator changed it, so the function's annotation does not apply.
    unannotated: bool = False
    #: For a whole call: the parameters that were passed by position.
    positional: list[str] | None = None
    #: For a whole call or result: the pydantic models that are built without their validators, as `module:name`.
    unvalidated: list[str] | None = None


NOTHING = Note()
_decode = msgspec.json.Decoder(Note).decode
_parsed: dict[bytes, Note] = {}


def by_position(notes: Sequence[Note | None]) -> list[Note | None] | None:
    """The notes of a value's parts in the form for `Note.keys` or `Note.items`, which is shorter if all are equal."""
    if not any(notes):
        return None
    return [notes[0]] if notes.count(notes[0]) == len(notes) else list(notes)


def for_each(notes: list[Note | None] | None, count: int) -> list[Note | None]:
    """The reverse of `by_position`. Notes for a different number of parts are for another value, and are dropped."""
    if notes and len(notes) == count:
        return notes
    return [notes[0] if notes and len(notes) == 1 else None] * count


def unvalidated_in(parts: Sequence[Note | None]) -> list[str] | None:
    """`Note.unvalidated` for a call or a result that is put together from parts with these notes."""
    return sorted({path for part in parts if part for path in part.unvalidated or ()}) or None


def attach(data: bytes, note: Note | None) -> bytes:
    """The JSON followed by its note. Raises CodecError if together they are too large."""
    if note is None or note == NOTHING:
        return data
    text = msgspec.json.encode(note)
    if len(text) >= _SHORT and not _is_in_proportion(text, data):
        raise CodecError("it has too many parts. Store it elsewhere and pass a reference")
    data += _pack_short(text) if len(text) < _SHORT else _pack(text)
    if len(data) > MAX_BYTES:
        check_limits(data)
    return data


def detach(data: bytes) -> tuple[bytes, Note | None]:
    """Splits data into its JSON and its note. The note may be cached, so do not change it.

    White space that is not a note of this version is ignored. Raises CodecError for a damaged note.
    """
    if not data.endswith(END):
        return data, None
    json, _, spaces = data[:-1].rpartition(b"\n")
    if json and (note := _parsed.get(spaces)):
        return json, note
    if not (json and spaces) or len(spaces) % 8 or spaces.strip(b" \t"):
        return data, None
    packed = int(spaces.translate(_TO_BITS), 2).to_bytes(len(spaces) // 8)
    if packed[0] != VERSION:
        return data, None
    with suppress(zlib.error, ValueError, RecursionError):
        text = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed[1:], _MOST_UNPACKED)
        if _is_in_proportion(text, json):
            note = _decode(text)
            if len(text) < _SHORT and len(packed) < _SHORT:
                if len(_parsed) >= _MOST_REMEMBERED:
                    _parsed.clear()
                _parsed[spaces] = note
            return json, note
    raise CodecError("the notes that follow its JSON are damaged")


def _is_in_proportion(text: bytes, json: bytes) -> bool:
    """Allows about one note for each value in the JSON.

    Notes compress a thousandfold and each takes 150 bytes of memory, so small data could otherwise fill the memory.
    """
    return len(text) <= _MOST_UNPACKED and text.count(b"{") <= len(json) // 2 + _SPARE_NOTES


def _pack(text: bytes) -> bytes:
    packed = bytes([VERSION]) + zlib.compress(text, wbits=-zlib.MAX_WBITS)
    return b"\n" + f"{int.from_bytes(packed):0{8 * len(packed)}b}".encode().translate(_TO_SPACE) + END


_pack_short = lru_cache(maxsize=_MOST_REMEMBERED)(_pack)
