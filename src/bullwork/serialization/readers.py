"""The decoders for one function's data and results, made from its annotations."""

from __future__ import annotations

import typing
from collections.abc import Collection, Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any, Final, get_args, get_origin

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import astuple

from bullwork.serialization import hints, json_text
from bullwork.serialization.exact import Reader
from bullwork.serialization.hints import Hints

BY_NAME: Final = msgspec.json.Decoder(dict[str, Raw])


class ArgumentsReader(Reader):
    """Reads an object of arguments into a dict, in the order written. Any of them may be absent."""

    # A model's unset fields are left out as omitted arguments are, so that they stay unset without any note.
    writers = (json_text.WITHOUT_UNSET, *Reader.writers)

    def __init__(self, annotations: Mapping[str, Any], other_keywords: Any | None, unusable: Collection[str]) -> None:
        self._annotations = annotations
        self._other_keywords = other_keywords
        self._unusable = set(unusable) - {hints.RESULT}
        self._others = None if other_keywords is None else json_text.decoder(other_keywords)
        super().__init__(struct_of(annotations, dict.fromkeys(annotations, UNSET), closed=self._others is None))

    def read(self, data: bytes) -> dict[str, Any]:
        values = dict(zip(self._annotations, astuple(json_text.decode(data, self.decoder))))  # noqa: B905
        written = json_text.decode(data, BY_NAME)
        if self._others is not None:
            others = {name: raw for name, raw in written.items() if name not in values}
            values |= json_text.decode(msgspec.json.encode(others), self._others)
        try:
            return {name: values[name] for name in written}
        except KeyError as error:
            raise json_text.CodecError(f"Object contains unknown field `{error.args[0]}`") from None

    def is_unusable(self, argument: str | None) -> bool:
        if argument is None or argument in self._annotations:
            return argument in self._unusable
        # The argument went to **kwargs. Its annotation is unusable if an unusable name is not that of a stored
        # argument.
        return not self._unusable <= self._annotations.keys()

    def annotation_for(self, data: bytes) -> Any:
        if self._other_keywords is None:
            return self.decoder.type
        if get_origin(self._other_keywords) is dict:
            others = dict.fromkeys(json_text.decode(data, BY_NAME), get_args(self._other_keywords)[1])
        else:
            others = typing.get_type_hints(self._other_keywords)
        return struct_of(others | dict(self._annotations), {}, closed=False)

    def unknown_names(self, data: bytes) -> list[str]:
        try:
            written = json_text.decode(data, BY_NAME)
        except json_text.CodecError:
            return []
        if get_origin(self._other_keywords) is dict:
            return []
        known = {*self._annotations, *getattr(self._other_keywords, "__annotations__", ())}
        return [name for name in written if name not in known]


def parameter_types(signature: Signature, found: Hints, more_names: Iterable[str]) -> dict[str, Any]:
    """The type of each stored argument. `more_names` are those that only a decorator takes."""
    annotations: dict[str, Any] = {}
    for name, each in signature.parameters.items():
        annotation = found.usable.get(name, Any)
        if each.kind is Parameter.VAR_POSITIONAL:
            annotations[name] = hints.unpacked(annotation) or tuple[annotation, ...]  # type: ignore[valid-type]
        elif each.kind is not Parameter.VAR_KEYWORD:
            annotations[name] = typing.Optional[annotation] if each.default is None else annotation  # noqa: UP045
    return annotations | {name: Any for name in more_names if name not in annotations}


def other_keywords_type(signature: Signature, found: Hints) -> Any | None:
    """The type of the whole of `**kwargs`, if the function has it."""
    for name, each in signature.parameters.items():
        if each.kind is Parameter.VAR_KEYWORD:
            annotation = found.usable.get(name, Any)
            return hints.unpacked(annotation) or dict[str, annotation]  # type: ignore[valid-type]
    return None


def struct_of(
    annotations: Mapping[str, Any], defaults: Mapping[str, Any], *, closed: bool = True
) -> type[msgspec.Struct]:
    fields: list[Any] = []
    for index, (name, annotation) in enumerate(annotations.items()):
        if name not in defaults:
            field = msgspec.field(name=name)
        elif defaults[name] is UNSET:
            field = msgspec.field(name=name, default=UNSET)
        else:
            # A factory hands over the function's own default, which msgspec would refuse if mutable.
            field = msgspec.field(name=name, default_factory=lambda value=defaults[name]: value)  # type: ignore[misc]
        fields.append((f"f{index}", annotation, field))
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=closed)
