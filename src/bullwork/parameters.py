"""Maps a function's calls to a job's `data` and back, and its value to a stored result and back."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import astuple

from bullwork import codec, pydantic_types
from bullwork.codec import CodecError
from bullwork.errors import InvalidArguments, InvalidOption, InvalidResult, UnknownParameter, did_you_mean
from bullwork.options import CallKeywords

Call = tuple[Sequence[Any], Mapping[str, Any]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NO_KEYWORDS: dict[str, Any] = {}
_BY_NAME = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Parameters:
    """Raises NameError or AttributeError while an annotation names something that is not defined yet."""

    def __init__(self, task: str, function: Callable[..., Any], *, raw: bool) -> None:
        self._task = task
        self._raw = raw
        self._signature = inspect.signature(function)
        hints = typing.get_type_hints(function, include_extras=True)
        every = list(self._signature.parameters.values())
        self._named = [each for each in every if each.kind is not Parameter.VAR_KEYWORD]
        self._rest = next((each for each in every if each.kind is Parameter.VAR_KEYWORD), None)
        self.names = tuple(each.name for each in self._named)
        self._all_positional = not raw and all(each.kind in _POSITIONAL for each in every)
        if raw and not (len(every) == 1 and every[0].kind in _POSITIONAL):
            raise InvalidOption(f"Task {task!r} has raw=True, so it must take exactly one parameter.")
        try:
            hints = {name: pydantic_types.adapted(hint) for name, hint in hints.items()}
            self._data = codec.decoder(hints.get(self.names[0], Any) if raw else self._struct(hints))
            self._keywords = codec.decoder(_keywords_type(hints.get(self._rest.name, Any) if self._rest else Any))
            returns = hints.get("return", Any)
            self._result = codec.decoder(None if returns in (typing.NoReturn, typing.Never) else returns)
        except TypeError as error:
            raise InvalidOption(
                f"Task {task!r} has an annotation that JSON cannot restore: {error}. Annotate with one exact type."
            ) from None
        # Values of these types always come back equal, so results of theirs skip the proof.
        self._safe_results = {kind for kind in (type(None), bool, int, str) if returns in (Any, kind)}

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        """The data of a call, proven to decode to an equal call."""
        complete = self._all_positional and not kwargs and len(args) == len(self.names)
        sent = dict(zip(self.names, args)) if complete else self._bind(args, kwargs)  # noqa: B905
        try:
            if self._raw:
                return codec.encode_faithfully(sent[self.names[0]], self._data)
            data = codec.encode(sent)
            try:
                if complete and astuple(codec.decode(data, self._data)) == args:
                    return data
                arrived = self._by_name(data)
            except CodecError as error:
                raise codec.explained(error, sent) from None
            codec.require_equal(sent, {name: arrived[name] for name in sent if name in arrived})
        except CodecError as error:
            raise self._invalid(error) from None
        return data

    def encode_data(self, value: Any) -> bytes:
        """For data given whole, either as plain JSON or with the annotated types in it."""
        try:
            data = codec.encode_faithfully(value)
        except CodecError as error:
            if self._raw:
                return self.encode((value,), _NO_KEYWORDS)
            if isinstance(value, dict):
                return self.encode((), value)
            raise self._invalid(error) from None
        self.decode(data)
        return data

    def decode(self, data: bytes) -> Call:
        try:
            if self._all_positional:
                return astuple(codec.decode(data, self._data)), _NO_KEYWORDS
            if self._raw:
                return (codec.decode(data, self._data),), _NO_KEYWORDS
            values = self._by_name(data)
        except CodecError as error:
            _, _, unknown = str(error).partition("Object contains unknown field `")
            if unknown and " - at `$" not in unknown and not self._raw:
                raise UnknownParameter(*self._invalid(error, did_you_mean(unknown[:-1], self.names)).args) from None
            raise self._invalid(error, did_you_mean(unknown.rstrip("`"), self.names)) from None
        args: list[Any] = []
        for each in self._named:
            if each.kind in _POSITIONAL:
                args.append(values.pop(each.name))
            elif each.kind is Parameter.VAR_POSITIONAL:
                args.extend(values.pop(each.name))
        return args, values

    def key_of(self, call: Call, name: str) -> bytes:
        """One argument of a decoded call, as bytes that are the same in every process for equal values."""
        (args, kwargs), index = call, self.names.index(name)
        kind = self._named[index].kind
        if kind is Parameter.KEYWORD_ONLY:
            value = kwargs[name]
        else:
            value = args[index:] if kind is Parameter.VAR_POSITIONAL else args[index]
        try:
            return codec.encode_sorted(value)
        except TypeError:
            # Not everything can be sorted, and a default need not be JSON at all, since it never travels.
            return b"default" if value is self._named[index].default else codec.encode(value)

    def encode_result(self, value: Any) -> bytes:
        try:
            if type(value) in self._safe_results:
                return codec.encode(value)
            return codec.encode_faithfully(value, self._result)
        except CodecError as error:
            raise InvalidResult(f"The result of {self._task} cannot be stored: {error}.") from None

    def decode_result(self, data: bytes) -> Any:
        try:
            return codec.decode(data, self._result)
        except CodecError as error:
            raise InvalidResult(f"The stored result does not fit {self._task}: {error}.") from None

    def _struct(self, hints: Mapping[str, Any]) -> type[msgspec.Struct]:
        fields: list[Any] = []
        for index, each in enumerate(self._named):
            annotation, default = hints.get(each.name, Any), each.default
            if each.kind is Parameter.VAR_POSITIONAL:
                annotation, default = tuple[annotation, ...], ()  # type: ignore[valid-type]
            elif default is None:
                annotation = typing.Optional[annotation]  # noqa: UP045
            # A factory hands over the function's own default, which msgspec would refuse if mutable.
            factory: Any = msgspec.NODEFAULT if default is Parameter.empty else lambda value=default: value
            fields.append((f"f{index}", annotation, msgspec.field(name=each.name, default_factory=factory)))
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=not self._rest)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            unknown = [name for name in kwargs if name not in self.names and not self._rest]
            if unknown:
                hint = did_you_mean(str(unknown[0]), self.names)
                if unknown[0] in CallKeywords.__annotations__:
                    hint = f" Options go in using(), as in task.using({unknown[0]}=...).delay(...)."
                raise self._invalid(f"it has no parameter {unknown[0]!r}", hint) from None
            raise self._invalid(error) from None
        if self._raw:
            bound.apply_defaults()
        sent = dict(bound.arguments)
        rest = sent.pop(self._rest.name, _NO_KEYWORDS) if self._rest else _NO_KEYWORDS
        if clash := rest.keys() & self.names:
            raise self._invalid(f"the keyword {min(clash)!r} is also a positional parameter's name")
        return sent | rest

    def _by_name(self, data: bytes) -> dict[str, Any]:
        values = dict(zip(self.names, astuple(codec.decode(data, self._data)), strict=True))
        if self._rest:
            rest = {name: raw for name, raw in codec.decode(data, _BY_NAME).items() if name not in values}
            values |= codec.decode(msgspec.json.encode(rest), self._keywords)
        return values

    def _invalid(self, problem: object, hint: str = "") -> InvalidArguments:
        takes = ", ".join(map(str, self._signature.parameters.values()))
        return InvalidArguments(f"Invalid arguments for {self._task}({takes}): {problem}.{hint}")


def _keywords_type(hint: Any) -> Any:
    """The type of the whole of `**kwargs`, given its annotation."""
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Unpack else dict[str, hint]
