"""Calls whose first argument is a result that does not exist yet."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Raw

from bullwork import codec
from bullwork.errors import InvalidArguments
from bullwork.parameters import Parameters

if TYPE_CHECKING:
    from bullwork.task import Task


class Opening(msgspec.Struct, frozen=True, array_like=True):
    """Where the previous result goes in a job's data. It is stored, so filling it needs no knowledge of the task."""

    #: None for a raw task, whose data is the result itself.
    parameter: str | None
    #: The parameter is `*args`.
    is_list: bool = False

    def fill(self, data: bytes, previous: bytes) -> bytes:
        """Raises CodecError if the data would be past a limit."""
        if self.parameter is None:
            return codec.encode(Raw(previous))
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        value: object = Raw(previous)
        if self.is_list:
            value = [value, *msgspec.json.decode(fields.pop(self.parameter, b"[]"), type=list[Raw])]
        return codec.encode({self.parameter: value, **fields})


class OtherArguments:
    """Checks and encodes the arguments that follow the previous result."""

    def __init__(self, task: Task[..., Any]) -> None:
        self._name = task.name
        signature = inspect.signature(task.function)
        every = list(signature.parameters.values())
        if not every or (first := every[0]).kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
            raise InvalidArguments(
                f"{task.name} has no positional parameter to take the previous result. Use .si(...) to ignore it."
            )
        self._first = first.name
        self._opening = Opening(None if task.options.raw else first.name, first.kind is Parameter.VAR_POSITIONAL)

        def remainder() -> None: ...

        remainder.__signature__ = signature if self._opening.is_list else signature.replace(parameters=every[1:])  # type: ignore[attr-defined]
        remainder.__annotations__ = typing.get_type_hints(task.function, include_extras=True)
        self._parameters = Parameters(task.name, remainder, raw=False)

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[bytes, Opening]:
        note = f"With .s(...), {self._first!r} takes the previous result; .si(...) ignores that result."
        if self._first in kwargs:
            raise InvalidArguments(f"{self._name} was given {self._first!r} twice. {note}")
        try:
            return self._parameters.encode(args, kwargs), self._opening
        except InvalidArguments as error:
            raise InvalidArguments(f"{error} {note}") from None


_known: WeakKeyDictionary[Parameters, OtherArguments] = WeakKeyDictionary()


def other_arguments(task: Task[..., Any]) -> OtherArguments:
    if task.parameters not in _known:
        _known[task.parameters] = OtherArguments(task)
    return _known[task.parameters]
