"""Encodes a value so that it comes back the same, or refuses it.

To *prove* a value is to encode it, decode the JSON as a reader would, and compare the two.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from bullwork.serialization import error_wording, json_text, notes, restore, simple_models, unvalidated, whole_numbers
from bullwork.serialization.compare import Comparison, require_storable
from bullwork.serialization.json_text import CodecError, UnknownField, Writer
from bullwork.serialization.kept import Kept
from bullwork.serialization.notes import Note


class Reader:
    """Decodes JSON by one annotation."""

    #: The ways to write a value, best first. Other programs may read a result or raw data, so no field is left out.
    writers: tuple[Writer, ...] = (json_text.AS_OUTPUT, json_text.AS_INPUT)

    def __init__(self, annotation: Any, *, is_unusable: bool = False) -> None:
        self.decoder = json_text.decoder(annotation)
        self.kept = Kept.under(annotation)
        self._is_unusable = is_unusable

    @cached_property
    def convert_result(self) -> simple_models.Convert | None:
        return simple_models.converter(self.decoder.type, is_result=True)

    def is_unusable(self, argument: str | None) -> bool:
        """Whether this argument, or with None the whole value, has an annotation that could not be used."""
        return argument is None and self._is_unusable

    def read(self, data: bytes) -> Any:
        """The value as the JSON alone gives it, without notes."""
        return json_text.decode(data, self.decoder)

    def annotation_for(self, data: bytes) -> Any:
        return self.decoder.type

    def accept(self, data: bytes, note: Note | None = None) -> tuple[bytes, Any]:
        """Reads JSON that another program may have written. Returns it as it should be stored, and its value."""
        if note is not None and note.unvalidated:
            with unvalidated.allowing(note.unvalidated):
                return self.accept(data, msgspec.structs.replace(note, unvalidated=None))
        try:
            return self.read_coercing(data, float)
        except CodecError as error:
            # Data with notes was proven by its sender. So the sender's model has that field, and ours is another
            # version.
            if note is not None and "[type=extra_forbidden" in str(error):
                raise UnknownField(str(error)) from None
            raise

    def read_coercing(self, data: bytes, *sources: type) -> tuple[bytes, Any]:
        """Reads JSON in which values of the types `sources` may stand for ints, as `1.0` or `true` does for 1.

        Returns the JSON with those rewritten as ints, and its value.
        """
        try:
            return data, self.read(data)
        except CodecError as error:
            if not (source := next((each for each in sources if f"got `{each.__name__}`" in str(error)), None)):
                raise
        data = whole_numbers.coerced(data, self.annotation_for(data), source)
        return self.read_coercing(data, *(each for each in sources if each is not source))


PLAIN = Reader(Any)


def encode(value: Any, reader: Reader = PLAIN, *, lenient: bool = False) -> bytes:
    return notes.attach(*prove(value, reader, lenient=lenient))


def decode(data: bytes, reader: Reader = PLAIN) -> Any:
    data, note = notes.detach(data)
    return with_note((PLAIN if note and note.unannotated else reader).accept(data, note)[1], note)


def with_note(value: Any, note: Note | None) -> Any:
    try:
        return restore.restored(value, note)
    except CodecError:
        raise
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise CodecError(f"the notes that follow its JSON do not fit it: {error}") from None


def prove(value: Any, reader: Reader, *, lenient: bool = False) -> tuple[bytes, Note | None]:
    """Returns the JSON and the note from which the reader gets this same value. Raises CodecError if there are none.

    `lenient` is for results, as in `Comparison`.
    """
    try:
        if reader.kept.has(value):
            return json_text.encode(value), None
        if lenient and reader.convert_result is not None:
            plain, note = reader.convert_result(value)
            return json_text.encode(plain), note
    except simple_models.Declined:
        pass
    except RecursionError:
        raise CodecError(json_text.TOO_DEEP) from None
    tried: list[bytes] = []
    proven: list[tuple[bytes, Note | None]] = []
    errors: list[CodecError] = []
    for write in reader.writers:
        try:
            if (data := json_text.encode(value, write)) in tried:
                continue
            tried.append(data)
            data, note, comparison = _attempt(value, data, reader, write, lenient)
        except CodecError as error:
            errors.append(error)
            continue
        # Readers that skip the notes should get as much as can be had, so prefer JSON that needs no replacements.
        if not comparison.has_replaced:
            return data, note
        proven.append((data, note))
    if found := (proven[0] if proven else _unvalidated(value, reader)):
        return found
    # A NaN is written as null and a secret as asterisks, so one of those may be the real cause of the error.
    if str(errors[0]) != json_text.TOO_DEEP:
        with suppress(RecursionError):
            require_storable(value)
    raise error_wording.explained(errors[0], value)


def _unvalidated(value: Any, reader: Reader) -> tuple[bytes, Note] | None:
    """For values with pydantic models in them whose validators refuse their own output."""
    # Validation may be skipped only for an instance, which has had it already. A lenient comparison would let a dict
    # pass for an instance, and so would raw JSON.
    with suppress(CodecError), unvalidated.allowing(None) as skipped:
        data = json_text.encode(value, json_text.AS_INPUT)
        data, note, comparison = _attempt(value, data, reader, json_text.AS_INPUT, lenient=False)
        if not comparison.has_raw:
            return data, msgspec.structs.replace(note or notes.NOTHING, unvalidated=skipped or None)
    return None


def _attempt(
    value: Any, data: bytes, reader: Reader, write: Writer, lenient: bool
) -> tuple[bytes, Note | None, Comparison]:
    data, arrived = reader.read_coercing(data, bool, float) if lenient else reader.read_coercing(data, bool)
    comparison = Comparison(write, lenient=lenient)
    try:
        return data, comparison.note_on_whole(value, arrived, reader.is_unusable), comparison
    except RecursionError:
        raise CodecError(json_text.TOO_DEEP) from None
