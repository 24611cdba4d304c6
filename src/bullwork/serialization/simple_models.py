"""Works out the JSON and the notes of common pydantic models without decoding them again. It only ever saves time.

A model's core schema shows all that pydantic does when it reads the model. If the schema has only parts that this
module knows, the outcome of the proof follows from the types of the values. A schema with any other part or setting,
and a value of any other type, is declined and gets the full proof. `tests/values/test_simple_models.py` checks that
both ways store the same.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import date, datetime, timezone
from decimal import Decimal
from math import isfinite
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, NamedTuple, NoReturn, Union, get_args, get_origin
from uuid import UUID

from bullwork.serialization import model_input
from bullwork.serialization.compare import is_same_plain_data
from bullwork.serialization.kept import Kept
from bullwork.serialization.notes import Note, by_position

#: Gives a value as data that msgspec can encode, and its note. Raises Declined.
Convert = Callable[[Any], tuple[Any, Note | None]]
Schema = Mapping[str, Any]

_SCALARS = {"none": NoneType, "bool": bool, "int": int, "str": str, "uuid": UUID, "date": date}
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool]]] = {
    "float": (float, isfinite),
    "decimal": (Decimal, Decimal.is_finite),
}
#: Keys of a schema or a model's config that make no difference to a value of the right type.
_HARMLESS = frozenset({
    "type", "ref", "metadata", "title", "strict", "frozen", "model_name", "computed_fields", "generic_origin",
    "microseconds_precision", "from_attributes", "populate_by_name", "validate_by_name", "serialize_by_alias",
    "revalidate_instances", "hide_input_in_errors",
})  # fmt: skip
_PLAIN_JSON = Kept.under(Any)
_FIXED_OFFSET = Note(zone="")
_model_parts = attrgetter("__dict__", "__pydantic_fields_set__", "__pydantic_extra__")


class Declined(ValueError):
    """The schema or the value needs the full proof."""


def _decline(value: object = None) -> NoReturn:
    raise Declined


class _Part(NamedTuple):
    """How to store the values of one schema."""

    #: Values of these types are stored as they are, with no note.
    types: frozenset[type]
    convert: Convert = _decline


_DECLINES_ALL = _Part(frozenset())


def converter(annotation: Any, *, is_result: bool) -> Convert | None:
    """Returns None unless the annotation is a model, or a list, dict or optional of models."""
    if not _is_of_models(annotation):
        return None
    from pydantic import VERSION, TypeAdapter

    # These versions have a JSON parser that reads a dict with the key "$serde_json::private::Number" as a number.
    if VERSION.startswith(("2.0", "2.1.", "2.2.", "2.3.", "2.4.")):
        return None
    try:
        return _Builder(is_result).part(TypeAdapter(annotation).core_schema).convert
    except Exception:  # Making a schema runs users' code, and another version of pydantic may shape it differently.
        return None


def _is_of_models(annotation: Any) -> bool:
    origin, parts = get_origin(annotation), [part for part in get_args(annotation) if part is not NoneType]
    if origin is None:
        return hasattr(annotation, "model_construct")
    if origin is dict:
        return parts[:1] == [str] and _is_of_models(parts[-1])
    return origin in (list, Union, UnionType) and len(parts) == 1 and _is_of_models(parts[0])


def _has_only(schema: Schema, *keys: str) -> bool:
    return all(value is None for key, value in schema.items() if key not in _HARMLESS and key not in keys)


class _Builder:
    def __init__(self, is_result: bool) -> None:
        self._is_result = is_result
        self._definitions: dict[str, Schema] = {}
        self._defined: dict[str, _Part] = {}

    def part(self, schema: Schema) -> _Part:
        match schema["type"]:
            case "definitions":
                self._definitions |= {each["ref"]: each for each in schema["definitions"]}
                return self.part(schema["schema"])
            case "definition-ref" if _has_only(schema, "schema_ref"):
                return self._reference(schema["schema_ref"])
            case "nullable" if _has_only(schema, "schema"):
                inner = self.part(schema["schema"])
                return inner._replace(types=inner.types | {NoneType})
            case "any" if _has_only(schema):
                return _Part(frozenset(_PLAIN_JSON.types), _converter_of(_PLAIN_JSON.has))
            case "list" if _has_only(schema, "items_schema", "min_length"):
                return _list(self.part(schema.get("items_schema", {"type": "any"})), schema.get("min_length") or 0)
            case "dict" if _has_only(schema, "keys_schema", "values_schema"):
                if str in self.part(schema["keys_schema"]).types:
                    return _dict(self.part(schema["values_schema"]))
            case "datetime" if _has_only(schema):
                return _Part(frozenset(), _convert_datetime)
            case "model" if _is_only_fields(schema):
                return self._model(schema["cls"], schema["schema"]["fields"])
            case _:
                return _scalar(schema)
        return _DECLINES_ALL

    def _reference(self, name: str) -> _Part:
        if name not in self._defined:
            # A model that contains itself finds this while its own part is being built.
            self._defined[name] = _Part(frozenset(), lambda value: self._defined[name].convert(value))
            self._defined[name] = self.part(self._definitions[name])
        return self._defined[name]

    def _model(self, kind: Any, schemas: Mapping[str, Schema]) -> _Part:
        is_result, fields = self._is_result, []
        for name, field in schemas.items():
            key, schema = field.get("validation_alias") or name, field["schema"]
            is_one_key = key == (field.get("serialization_alias") or name) and (key == name or key not in schemas)
            if not (is_one_key and _has_only(field, "schema", "validation_alias", "serialization_alias")):
                return _DECLINES_ALL
            if schema["type"] == "default":
                if not _has_only(schema, "schema", "default", "default_factory", "default_factory_takes_data"):
                    return _DECLINES_ALL
                schema = schema["schema"]
            # Anyone may read a result, so its unset fields are written too.
            default = model_input.NO_DEFAULT if is_result else model_input.constant_default(kind.model_fields[name])
            fields.append((name, key, default, *self.part(schema)))
        if len({field[1] for field in fields}) < len(fields):
            return _DECLINES_ALL

        def convert(model: Any) -> tuple[Any, Note | None]:
            if type(model) is not kind:
                raise Declined
            # Any model can have extras, since one call of `model_validate` can allow them.
            state, given, extras = _model_parts(model)
            if extras or state.keys() != schemas.keys():
                raise Declined
            data, notes, unset, written = {}, {}, [], []
            for name, key, default, types, convert_part in fields:
                value = state[name]
                if name not in given:
                    if default is model_input.NO_DEFAULT:
                        unset.append(name)
                    elif value is default or is_same_plain_data(value, default):
                        continue
                    else:
                        raise Declined
                written.append(name)
                if type(value) not in types:
                    value, note = convert_part(value)
                    if note is not None:
                        notes[name] = note
                data[key] = value
            if not (notes or unset or (written and not is_result)):
                return data, None
            written.sort()
            unset.sort()
            return data, Note(fields=notes or None, unset=unset or None, read=None if is_result else written)

        return _Part(frozenset(), convert)


def _is_only_fields(schema: Schema) -> bool:
    """Whether the model has no state but its fields, and runs no code of its own as it is written and read."""
    from pydantic import BaseModel

    kind, config, inner = schema["cls"], schema.get("config", {}), schema["schema"]
    users_classes = kind.__mro__[: kind.__mro__.index(BaseModel)]
    return (
        _has_only(schema, "cls", "schema", "config", "custom_init", "root_model")
        and not (schema.get("custom_init") or schema.get("root_model"))
        and _has_only(config, "extra_fields_behavior", "validate_by_alias")
        and config.get("extra_fields_behavior") != "allow"
        and config.get("validate_by_alias", True)
        and inner["type"] == "model-fields"
        and _has_only(inner, "fields")
        and not any({"model_dump_json", "model_validate_json"} & vars(each).keys() for each in users_classes)
    )


def _scalar(schema: Schema) -> _Part:
    """Constraints and validators on a scalar are run, and must give the value back as it was."""
    inner = schema
    while inner["type"] == "function-after" and inner["function"]["type"] == "no-info" and "serialization" not in inner:
        inner = inner["schema"]
    name = inner["type"]
    fits: Callable[[Any], bool] = lambda value: True  # noqa: E731
    if "serialization" in inner:
        return _DECLINES_ALL
    if name in _SCALARS:
        kind: type = _SCALARS[name]
    elif name in _NUMBERS:
        kind, fits = _NUMBERS[name]
    elif name == "literal":
        kind = str
    elif name == "enum" and all(_is_text_or_small_int(member.value) for member in inner["members"]):
        kind, fits = inner["cls"], inner["members"].__contains__
        if _has_only(schema, "cls", "members", "sub_type", "missing"):
            return _Part(frozenset(), _converter_of(lambda value: type(value) is kind and fits(value)))
    else:
        return _DECLINES_ALL
    if _has_only(schema):
        if name in _SCALARS:
            return _Part(frozenset({kind}))
        return _Part(frozenset(), lambda value: (value, None) if type(value) is kind and fits(value) else _decline())
    from pydantic_core import SchemaValidator

    validate = SchemaValidator(schema).validate_python

    def is_unchanged(value: Any) -> bool:
        if not (type(value) is kind and fits(value)):
            return False
        try:
            checked = validate(value)
        except Exception:  # Validators are users' code. The full proof reports what they raise.
            return False
        return checked is value or (type(checked) is kind and checked == value and str(checked) == str(value))

    return _Part(frozenset(), _converter_of(is_unchanged))


def _is_text_or_small_int(value: object) -> bool:
    """Pydantic cannot read an enum's member from an int of more than 64 bits."""
    return type(value) is str or (type(value) is int and value.bit_length() < 64)


def _converter_of(is_kept: Callable[[Any], bool]) -> Convert:
    return lambda value: (value, None) if is_kept(value) else _decline()


def _convert_datetime(value: Any) -> tuple[Any, Note | None]:
    """Pydantic reads an offset as a zone of its own class, `TzInfo`, so any other zone needs a note."""
    if type(value) is not datetime or value.fold:
        raise Declined
    if (offset := value.utcoffset()) is None:
        return (value, None) if value.tzinfo is None else _decline()
    if offset.seconds % 60 or offset.microseconds:  # JSON has whole minutes.
        raise Declined
    if (zone := type(value.tzinfo)) is timezone:
        return value, _FIXED_OFFSET
    if zone.__name__ == "ZoneInfo":
        return value, Note(zone=getattr(value.tzinfo, "key", None) or _decline())
    return (value, None) if zone.__module__.startswith("pydantic_core") else _decline()


def _list(item: _Part, least: int) -> _Part:
    types, convert_item = item

    def convert(value: Any) -> tuple[Any, Note | None]:
        if type(value) is not list or len(value) < least:
            raise Declined
        if types.issuperset(map(type, value)):
            return value, None
        pairs = [(each, None) if type(each) in types else convert_item(each) for each in value]
        items, notes = zip(*pairs)  # noqa: B905
        return items, Note(items=by_position(notes)) if any(notes) else None

    return _Part(frozenset(), convert)


def _dict(item: _Part) -> _Part:
    types, convert_item = item

    def convert(value: Any) -> tuple[Any, Note | None]:
        if type(value) is not dict:
            raise Declined
        data, notes = {}, {}
        for key, each in value.items():
            if type(key) is not str:
                raise Declined
            data[key], note = (each, None) if type(each) in types else convert_item(each)
            if note is not None:
                notes[key] = note
        return data, Note(fields=notes) if notes else None

    return _Part(frozenset(), convert)
