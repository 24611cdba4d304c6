"""Typed messages to a durable job."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any, Generic, TypeVar, overload

from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.serialization import codec, exact
from bullwork.support import checks

T = TypeVar("T")

_declared: weakref.WeakValueDictionary[int, Signal[Any]] = weakref.WeakValueDictionary()


class Signal(Generic[T]):
    """A name, and the type of the value that comes with it. Without a type, the value is None."""

    @overload
    def __init__(self: Signal[None], name: str) -> None: ...
    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...
    @overload
    def __init__(self, name: str, type: object) -> None: ...
    def __init__(self, name: str, type: object = None) -> None:
        self.name = checks.name("A signal's name", name)
        self.type = type
        _declared[id(self)] = self

    def __repr__(self) -> str:
        return f"<Signal {self.name!r}>"

    @cached_property
    def _reader(self) -> exact.Reader:
        """Made late, since the type may name classes that are defined further down."""
        try:
            return exact.Reader(self.type)
        except (TypeError, NameError) as error:
            raise InvalidOption(f"The type of signal {self.name!r} cannot be stored as JSON: {error}.") from None

    def encode(self, value: T) -> bytes:
        try:
            return exact.encode(value, self._reader)
        except codec.CodecError as error:
            raise self._misfit(error) from None

    def decode(self, data: bytes) -> T:
        try:
            value: T = exact.decode(data, self._reader)
        except codec.CodecError as error:
            raise self._misfit(error) from None
        return value

    def _misfit(self, error: codec.CodecError) -> InvalidArguments:
        return InvalidArguments(f"The value does not fit signal {self.name!r}: {error}.")


def declared() -> list[Signal[Any]]:
    # `valuerefs` is safe while another thread makes a signal.
    return [signal for each in _declared.valuerefs() if (signal := each())]


def encode_by_name(name: str, value: object) -> bytes:
    """For a value that is given as plain JSON. It is checked if this process knows the signal's type."""
    try:
        data = codec.encode_faithfully(value)
    except codec.CodecError as error:
        raise InvalidArguments(f"The value of signal {name!r} cannot be stored: {error}.") from None
    decode_by_name(name, data)
    return data


def named(name: str) -> Signal[Any] | None:
    """None unless this process has signals of that name, and they agree on its type."""
    found = [signal for signal in declared() if signal.name == name]
    return found[0] if found and all(signal.type == found[0].type for signal in found) else None


def decode_by_name(name: str, data: bytes) -> Any:
    """As plain JSON values, unless this process knows the signal's type."""
    return signal.decode(data) if (signal := named(name)) else codec.decode(data)
