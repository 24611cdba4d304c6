"""Compares a value with what its JSON decodes to, in every way that a handler could observe."""

from __future__ import annotations

import marshal
import math
import operator
import os
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, Final
from uuid import UUID

from msgspec import NODEFAULT, Raw
from msgspec.structs import replace

from bullwork.serialization import json_text, model_input, objects, restore, scalars
from bullwork.serialization.json_text import CodecError
from bullwork.serialization.notes import NOTHING, Note, by_position
from bullwork.serialization.restore import COLLECTIONS, FACTORIES, MAPPINGS, NUMBERS, TEXT_TYPES

_JSON_TYPES: frozenset[type] = frozenset({*NUMBERS, str, type(None), list, dict})
#: In place of a note: the values differ, and no note on their parts can make them the same.
_DIFFERENT: Final = Note()
_MISSING: Final = NODEFAULT
_WAS_INT: Final = Note(cast="int")


class Difference(CodecError):
    """A part of the value that cannot be kept. Its path grows as the error passes up through the parts."""

    path = ""

    def __str__(self) -> str:
        return f"`${self.path}` {self.args[0]}"

    def inside(self, key: Any) -> Difference:
        self.path = (f".{key}" if isinstance(key, str) else f"[{key!r}]") + self.path
        return self


def is_same_plain_data(sent: Any, arrived: Any) -> bool:
    """A quick test for values of built-in types, which is False for any other.

    Unlike `==`, it tells 1 from 1.0 and True, and compares the order of keys.
    """
    try:
        # Version 2 is the last one whose output does not depend on which objects are shared.
        return marshal.dumps(sent, 2) == marshal.dumps(arrived, 2)
    except ValueError:
        return False


#: Quick tests that two values of one type are the same. After a no, the values are compared in full.
_IS_SAME: dict[type, Callable[[Any, Any], object]] = {
    **dict.fromkeys((str, int, bytes, UUID, date, timedelta), operator.eq),
    **dict.fromkeys((list, dict), is_same_plain_data),
    # Equal floats are the same, except that a zero has a sign. Equal decimals can differ in their trailing zeros.
    float: lambda sent, arrived: sent == arrived and (sent or str(sent) == str(arrived)),
    Decimal: lambda sent, arrived: str(sent) == str(arrived),
}


class Comparison:
    """Works out the notes that turn a decoded value back into the one that was sent.

    `lenient` is for results. A value may then also come back in its JSON form, or as its annotation converts it.
    """

    #: Some part is wrong or missing in the JSON, and a note holds its real value.
    has_replaced = False
    #: Some part was a `msgspec.Raw`, and so was JSON already.
    has_raw = False
    #: False while comparing a part that was not read from the JSON, such as a default.
    _is_from_json = True
    _whole: object = _MISSING

    def __init__(self, write: json_text.Writer, *, lenient: bool) -> None:
        self._write = write
        self._lenient = lenient
        #: The pairs of objects met so far, by their ids. Holding them keeps the ids from being reused.
        self._met: dict[tuple[int, int], object] = {}

    def note_on_whole(self, sent: Any, arrived: Any, is_unusable: Callable[[str | None], bool]) -> Note | None:
        """The note for a whole call or result. `is_unusable` is `Reader.is_unusable`."""
        self._whole, self._is_unusable = sent, is_unusable
        return self.note(sent, arrived, is_unusable(None))

    def note(self, sent: Any, arrived: Any, may_replace: bool = False) -> Note | None:
        """Returns None if the values are the same. Raises Difference if no note can make them so.

        With `may_replace`, a note may hold the whole value. That is allowed inside an object, whose own code, such as a
        validator, can change its parts as it is decoded. It is also allowed for an argument whose annotation is right
        but unusable. Anywhere else, a value that changes has a missing or wrong annotation, and is refused.
        """
        if sent is arrived:
            return None
        kind = type(sent)
        if kind is type(arrived):
            if kind in _IS_SAME and _IS_SAME[kind](sent, arrived):
                return None
            may_replace = may_replace or kind is str  # Only a validator, such as EmailStr's, changes text.
        elif kind is int and type(arrived) is float and sent == arrived:
            return _WAS_INT
        names = objects.field_names(kind)
        note = self._refinement(sent, arrived, may_replace) if names is None else self._object(sent, arrived, names)
        if note is _DIFFERENT:
            if may_replace or self._lenient:
                note = self._replacement(sent)
            if note is _DIFFERENT:
                raise _difference(sent, arrived)
        return None if note == NOTHING else note

    def _part(self, key: Any, sent: Any, arrived: Any, may_replace: bool) -> Note | None:
        try:
            return self.note(sent, arrived, may_replace)
        except Difference as difference:
            raise difference.inside(key) from None

    def _refinement(self, sent: Any, arrived: Any, may_replace: bool) -> Note:
        """The note for anything but an object with fields, or `_DIFFERENT`."""
        if (kind := type(sent)) is type(arrived):
            if kind is list:
                return self._collection(sent, arrived, may_replace)
            if kind is datetime:
                return _time(sent, arrived)
            if kind in TEXT_TYPES:
                return _scalar(sent, arrived)
        if isinstance(sent, Raw):  # It is JSON already, and decoding it was the proof.
            self.has_raw = True
            return NOTHING
        if self._lenient and type(sent) in _JSON_TYPES and not isinstance(arrived, (*_JSON_TYPES, *COLLECTIONS)):
            require_storable(sent)
            return NOTHING
        if isinstance(sent, Enum):
            return Note(member_of=objects.class_path(type(sent))) if sent == arrived else _DIFFERENT
        if isinstance(sent, dict):
            return self._mapping(sent, arrived, may_replace) if isinstance(arrived, dict) else _DIFFERENT
        if isinstance(sent, COLLECTIONS):
            return self._collection(sent, arrived, may_replace) if isinstance(arrived, COLLECTIONS) else _DIFFERENT
        if may_replace and type(sent) is type(arrived) and not _has_equality(type(sent)):
            return NOTHING  # A lock or a client, say, which the object makes for itself.
        return _scalar(scalars.simplified(sent), scalars.simplified(arrived))

    def _mapping(self, sent: dict[Any, Any], arrived: dict[Any, Any], may_replace: bool) -> Note:
        if len(sent) != len(arrived):
            return _DIFFERENT
        note, entries = Note(), list(arrived.items())
        if list(sent) != list(arrived) and sent.keys() == arrived.keys():
            positions = {key: position for position, key in enumerate(arrived)}
            note.order = [positions[key] for key in sent]
            entries = [entries[position] for position in note.order]
        keys, items = [], []
        for (key, item), (new_key, new_item) in zip(sent.items(), entries, strict=True):
            keys.append(self._part(key, key, new_key, may_replace))
            items.append(
                self._part(key, item, new_item, may_replace or (sent is self._whole and self._is_unusable(key)))
            )
        note.keys = by_position(keys)
        if note.keys is None and all(type(key) is str for key in sent):
            note.fields = {key: item for key, item in zip(sent, items, strict=True) if item} or None
        else:
            note.items = by_position(items)
        factory = getattr(sent, "default_factory", None)
        if factory is not None and factory not in FACTORIES:
            # Where the annotation asks for no more than a dict, a dict will do.
            if type(arrived) is defaultdict and not self._lenient:
                raise Difference("is a defaultdict whose factory cannot be stored. Convert it with dict()")
        elif type(sent) is defaultdict or (type(sent) is not type(arrived) and type(sent) in MAPPINGS[1:]):
            note.cast, note.factory = type(sent).__name__, factory and factory.__name__
        return note

    def _collection(self, sent: Any, arrived: Any, may_replace: bool) -> Note:
        if len(sent) != len(arrived):
            return _DIFFERENT
        note, items, new_items = Note(), sent, restore.in_order(arrived)
        if isinstance(arrived, (set, frozenset)):
            if not (isinstance(sent, set | frozenset) or self._lenient):
                return _DIFFERENT
            # A set has no order, so its items are paired by value, or by their JSON where decoding has changed them.
            by_json = {json_text.encode(item, self._write): item for item in sent}
            by_value = {item: item for item in sent}
            items = [by_value.get(new, by_json.get(json_text.encode(new, self._write), _MISSING)) for new in new_items]
            if any(item is _MISSING for item in items):
                return _DIFFERENT
        item_notes: list[Note | None] = []
        try:
            for item, new in zip(items, new_items):  # noqa: B905
                item_notes.append(self.note(item, new, may_replace))
        except Difference as difference:
            raise difference.inside(len(item_notes)) from None
        note.items = by_position(item_notes)
        if type(sent) is type(arrived):
            return note
        base = next(kind for kind in COLLECTIONS if isinstance(sent, kind))
        if self._lenient and base in (list, tuple) and not (may_replace or isinstance(arrived, base)):
            return note
        if hasattr(sent, "_make") and type(sent) is not type(arrived):
            if not (isinstance(arrived, tuple) or may_replace):
                return _DIFFERENT
            note.member_of = objects.class_path(type(sent))
        if not isinstance(arrived, base):
            note.cast = base.__name__
        return note

    def _object(self, sent: Any, arrived: Any, names: tuple[str, ...]) -> Note:
        kind = type(sent)
        if kind is not type(arrived) and objects.unparameterized(kind) is not objects.unparameterized(type(arrived)):
            if self._lenient and type(arrived) in _JSON_TYPES:
                require_storable(sent)
                return Note(if_object=self._note_with_its_class(sent))
            if objects.subclass_named(type(arrived), kind.__qualname__) is not kind:
                return _DIFFERENT
            self.has_replaced = True
            start = Note(json_text.encode(sent, self._write).decode(), subclass=kind.__qualname__)
            return _after(start, self._object(sent, restore.replacement(arrived, start), names))
        state, new_state = objects.state(sent, names), objects.state(arrived, names)
        note, unlike = Note(), {}
        for name, part in state.items():
            if (new := new_state.get(name, _MISSING)) is not part:
                is_same = _IS_SAME.get(type(part))
                if not (is_same and type(part) is type(new) and is_same(part, new)):
                    unlike[name] = part
        if len(new_state) > len(state) or (unlike and not new_state.keys() <= state.keys()):
            return _DIFFERENT
        if unlike:
            if (pair := (id(sent), id(arrived))) in self._met:
                return NOTHING  # An attribute has led back to it, as from a child to its parent.
            self._met[pair] = sent, arrived
            note.fields = self._attributes(sent, arrived, unlike, new_state) or None
        if (given := getattr(sent, "__pydantic_fields_set__", None)) is not None:
            read = arrived.__pydantic_fields_set__
            if given != read:
                # model_copy() can set a name that is not a field, which no reader would know.
                known = [name for name in given - read if model_input.field_now_named(arrived, name)]
                note.unset, note.set = sorted(read - given) or None, sorted(known) or None
            # Results do not list their fields, since a workflow's next step may well ask for fewer.
            if (read or note.set) and self._is_from_json and not self._lenient:
                note.read = sorted(read)
        return note

    def _note_with_its_class(self, sent: Any) -> Note | None:
        """For an object in a result with no annotation, which is read as a dict.

        The next step of a workflow may name the object's class, and then needs this note to get the same object.
        """
        with suppress(Exception):  # Decoding runs users' code, and the result is fine without this.
            arrived = json_text.decode(json_text.encode(sent, self._write), restore.decoder_of(sent.__class__))
            return Comparison(self._write, lenient=True).note(sent, arrived)
        return None

    def _attributes(self, sent: Any, arrived: Any, state: dict[str, Any], new_state: dict[str, Any]) -> dict[str, Note]:
        notes: dict[str, Note] = {}
        was_from_json = self._is_from_json
        in_json: Any = getattr(arrived, "__pydantic_fields_set__", None)
        if in_json is None:
            in_json = objects.field_names(type(sent))
        for name, part in state.items():
            self._is_from_json = was_from_json and name in in_json
            try:
                if name not in new_state and not objects.can_gain(arrived, name):
                    raise Difference(f"has an attribute {name!r} that would be lost. Declare it as a field")
                if note := self._part(name, part, new_state.get(name, _MISSING), True):
                    notes[name] = note
            except (CodecError, RecursionError):
                if not self._can_do_without(sent, name, is_made_again=name in new_state):
                    raise
            finally:
                self._is_from_json = was_from_json
        return notes

    def _can_do_without(self, sent: Any, name: str, *, is_made_again: bool) -> bool:
        """Whether an attribute that cannot be stored may be left out.

        One that is not a field is usually a helper, such as a cache or a client.
        """
        if name in (objects.field_names(type(sent)) or ()):
            return False
        if self._lenient:  # Finished work is not failed for it.
            return True
        # A model's extras and private attributes count towards its equality, so they are part of its value.
        is_part_of_model = objects.is_model(sent) and name not in vars(sent)
        return not is_part_of_model and (is_made_again or name.startswith("_"))

    def _replacement(self, sent: Any) -> Note:
        """A note that holds the whole value, or `_DIFFERENT` if it is not of a standard type."""
        if isinstance(sent, Enum):
            note, path = self._replacement(sent.value), objects.class_path(type(sent))
            is_needed = not (self._lenient or sent == sent.value)
            if note is _DIFFERENT or (is_needed and objects.loaded_class(path) is not type(sent)):
                return _DIFFERENT
            return replace(note, member_of=path, needs_class=is_needed)
        simple = scalars.simplified(sent)
        if isinstance(simple, (dict, *COLLECTIONS)) or type(simple) in _JSON_TYPES:
            name = None
        elif isinstance(simple, os.PathLike):
            name = "Path"
        elif not (name := next((kind.__name__ for kind in TEXT_TYPES if isinstance(simple, kind)), None)):
            return _DIFFERENT
        self.has_replaced = True
        start = Note(json_text.encode(simple, self._write).decode(), name)
        return _after(start, self._refinement(simple, restore.replacement(None, start), not self._lenient))


def require_storable(value: Any) -> None:
    """Raises Difference for the parts that JSON would hide: NaN is written as null, and a secret as asterisks."""
    simple = scalars.simplified(value)
    if isinstance(simple, float) and not math.isfinite(simple):
        raise Difference("is NaN or an infinity, which JSON cannot store. Use None or a string")
    if objects.is_secret(value):
        raise Difference(f"is {json_text.SECRET}")
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, COLLECTIONS):
        parts = enumerate(value)
    elif names := objects.field_names(type(value)):
        parts = ((name, getattr(value, name, None)) for name in names)
    for key, part in parts:
        try:
            require_storable(part)
        except Difference as difference:
            raise difference.inside(key) from None


def _scalar(sent: Any, arrived: Any) -> Note:
    """The note for a value that has no parts, or `_DIFFERENT`."""
    if isinstance(sent, (datetime, time)) and type(sent) is type(arrived):
        return _time(sent, arrived)
    if isinstance(sent, (float, Decimal)) and type(sent) is type(arrived):
        return NOTHING if str(sent) == str(arrived) else _DIFFERENT
    if type(sent) in NUMBERS and type(arrived) in NUMBERS and type(sent) is not type(arrived):
        if sent == arrived:
            return Note(cast=type(sent).__name__)
        return Note(str(sent)) if type(sent) is int and arrived == float(sent) else _DIFFERENT
    return NOTHING if (sent == arrived) is True else _DIFFERENT


def _time(sent: Any, arrived: Any) -> Note:
    # A wall time that happens twice never equals a time in another zone, so the text is compared too.
    if sent.utcoffset() != arrived.utcoffset() or (sent != arrived and sent.isoformat() != arrived.isoformat()):
        return _DIFFERENT
    if type(sent.tzinfo) is timezone:
        return Note(zone=None if type(arrived.tzinfo) is timezone else "", fold=sent.fold)
    # ZoneInfo calls the zone's name `key`, and pytz calls it `zone`.
    name = getattr(sent.tzinfo, "key", None) or getattr(sent.tzinfo, "zone", None)
    return Note(zone=name if isinstance(name, str) else None, fold=sent.fold)


def _has_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _after(start: Note, then: Note) -> Note:
    """One note that applies the replacement `start`, and then the note `then` to what that gives."""
    if then is _DIFFERENT:
        return then
    return start if then.value else replace(then, value=start.value, type=start.type, subclass=start.subclass)


def _difference(sent: Any, arrived: Any) -> Difference:
    require_storable(sent)
    kind, new_kind = type(sent).__name__, type(arrived).__name__
    if arrived is _MISSING:
        return Difference(f"holds the type {kind}, which would be lost: only plain data is kept outside fields")
    if type(sent) is not type(arrived) and objects.class_path(type(sent)) == objects.class_path(type(arrived)):
        return Difference(
            f"is a {kind}, but {kind} has been defined more than once, as when a notebook's cell is run again, and the "
            "annotation names another one. Declare the task again, and make the value from the latest class"
        )
    if objects.field_names(type(arrived)) is not None and type(arrived) in type(sent).__mro__[1:]:
        return Difference(
            f"is a {kind} but would arrive as its base class {new_kind}, since a worker may not have loaded {kind}. "
            f"Annotate it as {kind}, or define {kind} at the top level of the module that defines {new_kind}"
        )
    advice = "Annotate it with its exact type, or convert it"
    if type(sent) is dict and (objects.is_model(arrived) or objects.field_names(type(arrived)) is not None):
        advice = f"Give {new_kind}(...) itself in place of the dict"
    return Difference(
        f"is the {kind} {reprlib.repr(sent)} but would arrive as the {new_kind} {reprlib.repr(arrived)}. {advice}"
    )
