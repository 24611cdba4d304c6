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
    """A kind of message that a durable job can wait for, such as `Signal("approved", bool)`.

    `type` is the type of the value that comes with the signal. Without it, the value is None. Send a signal with
    `job.signal`, and wait for one with `current().receive`.
    """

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
        """It is made on first use, since the type may name classes that are defined further down the module."""
        try:
            return exact.Reader(self.type)
        except (TypeError, NameError) as error:
            raise InvalidOption(f"The type of signal {self.name!r} cannot be stored as JSON: {error}.") from None

    def encode(self, value: T) -> bytes:
        try:
            return exact.encode(value, self._reader)
        except codec.CodecError as error:
            raise self._refusal(error) from None

    def decode(self, data: bytes) -> T:
        try:
            value: T = exact.decode(data, self._reader)
        except codec.CodecError as error:
            raise self._refusal(error) from None
        return value

    def _refusal(self, error: codec.CodecError) -> InvalidArguments:
        return InvalidArguments(f"The value does not fit signal {self.name!r}: {error}.")


def declared() -> list[Signal[Any]]:
    # `valuerefs` is safe while another thread makes a signal.
    return [signal for each in _declared.valuerefs() if (signal := each())]


def encode_by_name(name: str, value: object) -> bytes:
    """Encodes a plain JSON value for the signal of this name, and checks it if this process knows that signal."""
    try:
        data = codec.encode_faithfully(value)
    except codec.CodecError as error:
        raise InvalidArguments(f"The value of signal {name!r} cannot be stored: {error}.") from None
    decode_by_name(name, data)
    return data


def named(name: str) -> Signal[Any] | None:
    """The signal of this name. None unless this process has declared one, and all that it has agree on the type."""
    found = [signal for signal in declared() if signal.name == name]
    return found[0] if found and all(signal.type == found[0].type for signal in found) else None


def decode_by_name(name: str, data: bytes) -> Any:
    """Decodes a signal's value in its type if this process knows the signal, and otherwise as plain JSON values."""
    return signal.decode(data) if (signal := named(name)) else codec.decode(data)
