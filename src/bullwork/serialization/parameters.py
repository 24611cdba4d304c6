"""Maps a function's calls to a job's `data` and back, and its value to a stored result and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from bullwork.errors import InvalidArguments, InvalidOption, InvalidResult, UnknownParameter
from bullwork.serialization import decorators, exact, json_text, keys, notes, readers
from bullwork.serialization.compare import Difference
from bullwork.serialization.exact import Reader
from bullwork.serialization.hints import RESULT, Hints, is_never_data, signature_of
from bullwork.serialization.interface import Interface, WrongCall
from bullwork.serialization.json_text import CodecError, UnknownField
from bullwork.serialization.notes import Note
from bullwork.serialization.passing import Passing
from bullwork.serialization.shortcut import Shortcut

Call = tuple[Sequence[Any], Mapping[str, Any]]

_NO_KEYWORDS: dict[str, Any] = {}
_PREVIOUS = object()
_END_OF_NOTES = notes.END[0]
_MOST_SHORTCUTS = 256


class _NamedCall(tuple[Sequence[Any], Mapping[str, Any]]):
    """A decoded call that also has its arguments by name. The fast way to decode gives a plain tuple instead."""

    named: dict[str, Any]
    #: The arguments as their JSON alone gives them. Keys are read from these, so that 1 and 1.0 are one key for a
    #: float.
    without_notes: dict[str, Any]


class MissingKey(InvalidArguments):
    """A path names a field or an item that the argument lacks."""


class Parameters:
    """Encodes and decodes the calls and the results of one function."""

    def __init__(
        self, task: str, function: Callable[..., Any], *, raw: bool, call_options: Collection[str] = ()
    ) -> None:
        """`call_options` are the keywords of `using()`, which a caller may pass as arguments by mistake."""
        self._call_options = call_options
        self._task = task
        self._function = function
        self._raw = raw
        self.signature = signature_of(function)
        self._declared = Interface.of(self.signature)
        #: What a caller may pass, through the function's decorators.
        self.interface = decorators.interface_of(function)
        self._is_decorated = decorators.is_decorated(function)
        every = self.signature.parameters.values()
        declared = [each.name for each in every if each.kind is not each.VAR_KEYWORD]
        self.names = tuple(dict.fromkeys((*declared, *self.interface.positional, *sorted(self.interface.keywords))))
        self._defaults = {each.name: each.default for each in every if each.default is not each.empty}
        self._passing = Passing(self._declared, self.interface, self._defaults)
        self._keyword_only = tuple(each.name for each in every if each.kind is each.KEYWORD_ONLY)
        if raw and not len(every) == len(self._declared.positional) == 1:
            raise InvalidOption(f"Task {task!r} has raw=True, so it must take exactly one parameter.")
        self._read_annotations()

    @property
    def hints(self) -> Hints:
        self._refresh()
        return self._hints

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        """The data of a call, proven to decode to the same call. Raises InvalidArguments."""
        if self._awaits_names:
            self._refresh()
        named = dict(zip(self._positional, args))  # noqa: B905
        if kwargs:
            shape = (*map(type, args), *kwargs, *map(type, kwargs.values()))
            named.update(kwargs)
        else:
            shape = (*map(type, args),)
        try:
            if (shortcut := self._shortcuts.get(shape)) and (data := shortcut(named)):
                return data
        except (ValueError, RecursionError, OverflowError, msgspec.DecodeError):
            pass  # The full proof may find another form for it, and otherwise explains it.
        # Read before the proof. If another thread replaces the annotations meanwhile, this shortcut is dropped with
        # them.
        shortcuts = self._shortcuts
        data, interface = self._encode_call(args, kwargs)
        is_by_name = interface is self._likeliest and len(args) <= len(self._positional) and not self._raw
        is_new = shape not in shortcuts and len(shortcuts) < _MOST_SHORTCUTS
        if is_new and is_by_name and named.keys() <= self._types.keys():
            positional = self._positional_note(interface, len(args), named)
            shortcuts[shape] = Shortcut(named, self._types, self._arguments.decoder, positional).encode
        return data

    def encode_after_previous(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[bytes, str]:
        """Encodes a workflow step's call, whose first argument will be the previous step's result.

        Returns the data without that argument, and the name under which it belongs.
        """
        self._refresh()
        data, interface = self._encode_call((_PREVIOUS, *args), kwargs)
        return data, interface.positional[0] if interface.positional else str(interface.rest)

    def encode_data(self, value: Any) -> bytes:
        """Encodes data that is given whole, as to `send`. It may be plain JSON, or hold the annotated types."""
        self._refresh()
        data = None
        try:
            data, note = exact.prove(value, exact.PLAIN)
        except CodecError:
            pass
        else:
            # If the fast way decodes it, the JSON fits as it is. A _NamedCall means that it may need rewriting.
            if note is None and self._decode_whole and not isinstance(self.decode(data), _NamedCall):
                return data
        try:
            if data is None or note is not None:
                # Data that is part JSON text and part types cannot be proven by the annotations, but is still JSON.
                with suppress(*(() if data is None else (CodecError,))):
                    data = exact.encode(value, self._arguments)
            assert data is not None
            json, note = notes.detach(data)
            data = notes.attach(self._arguments.accept(json, note)[0], note)
        except CodecError as error:
            raise self._refused(error, data) from None
        self.decode(data)
        return data

    def decode(self, data: bytes) -> Call:
        """The call that the data stands for.

        Raises UnknownParameter if another version of the task might take the data, and otherwise InvalidArguments.
        """
        if self._awaits_names:
            self._refresh()
        if self._decode_whole is not None and data:
            try:
                if data[-1] != _END_OF_NOTES:
                    whole = self._decode_whole(data)
                    values = (whole,) if self._raw else astuple(whole)
                    return self._call_of(values) if self._keyword_only else (values, _NO_KEYWORDS)
                if not self._raw and (noted := self._decode_noted(data, self._decode_whole)):
                    return noted
            except (msgspec.DecodeError, ValueError, RecursionError, OverflowError):
                pass  # The general way may coerce a value in it, and otherwise explains it.
        try:
            data, note = notes.detach(data)
            decoded = self._arguments.accept(data, note)[1]
            without_notes = {self.names[0]: decoded} if self._raw else dict(decoded)
            restored = exact.with_note(decoded, note)
        except CodecError as error:
            raise self._refused(error, data) from None
        named = {self.names[0]: restored} if self._raw else restored
        if not isinstance(named, dict):
            raise self._invalid("the notes that follow its JSON do not fit it")
        try:
            call = _NamedCall(self._passing.call(named, None if note is None else note.positional))
        except KeyError as missing:
            raise self._invalid(f"Object missing required field `{missing.args[0]}`") from None
        call.named, call.without_notes = named, without_notes
        return call

    def _decode_noted(self, data: bytes, decode_whole: Callable[[bytes], Any]) -> Call | None:
        """The fast way to decode data with notes. Returns None unless each note is about a single argument."""
        data, note = notes.detach(data)
        if note is None or not note.fields or note != Note(fields=note.fields):
            return None
        values = decoded = astuple(decode_whole(data))
        for name, inner in note.fields.items():
            place = self.names.index(name)
            if (value := exact.with_note(values[place], inner)) is not values[place]:
                values = (*values[:place], value, *values[place + 1 :])
        if values is decoded:
            return self._call_of(values)
        call = _NamedCall(self._call_of(values))
        call.named, call.without_notes = dict(zip(self.names, values)), dict(zip(self.names, decoded))  # noqa: B905
        return call

    def _call_of(self, values: tuple[Any, ...]) -> Call:
        """The call that passes these values, one for each parameter."""
        if not self._keyword_only:
            return values, _NO_KEYWORDS
        count = len(self._declared.positional)
        return values[:count], dict(zip(self._keyword_only, values[count:]))  # noqa: B905

    def by_name(self, call: Call) -> dict[str, Any]:
        """The arguments of a decoded call, with the defaults of those that it leaves out."""
        if not isinstance(call, _NamedCall):
            return dict(zip(self.names, call[0], strict=False)) | dict(call[1])
        values = ({self._declared.rest: ()} if self._declared.rest else {}) | self._defaults | call.named
        return {name: values[name] for name in self.names if name in values} | values

    def value_at(self, call: Call, path: str) -> Any:
        """An argument of a decoded call, or the part of one that a dotted path names."""
        name, *steps = path.split(".")
        if isinstance(call, _NamedCall):
            # A path into an argument needs the notes, without which an unannotated object is only JSON.
            value = (self.by_name(call) | ({} if steps else call.without_notes)).get(name)
        else:
            value = call[1][name] if name in call[1] else call[0][self.names.index(name)]
        try:
            return keys.follow(value, steps) if steps else value
        except LookupError as error:
            raise MissingKey(f"The key {path!r} of {self._task} is not in its arguments: the {error}.") from None

    def after_previous(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """A call for `value_at` to read, whose first argument will be a workflow's previous result."""
        call = _NamedCall((args, kwargs))
        call.named, call.without_notes = dict(zip(self.interface.positional[1:], args, strict=False), **kwargs), {}
        return call

    def key_of(self, call: Call, path: str) -> bytes:
        """`value_at`, as bytes that are the same in every process for equal values."""
        value = self.value_at(call, path)
        try:
            return keys.encode(value)
        except TypeError:
            # Not everything can be sorted, and a default need not be JSON at all, since it never travels.
            return b"default" if value is self._defaults.get(path) else json_text.encode(value)

    def encode_result(self, value: Any) -> bytes:
        try:
            if type(value) in self._result.kept.types:
                return json_text.encode(value)
            self._refresh()
            try:
                return exact.encode(value, self._result, lenient=True)
            except CodecError:
                if not self._is_decorated:
                    raise
            # The annotation is the inner function's, and its decorator may return something else.
            data, note = exact.prove(value, exact.PLAIN, lenient=True)
            return notes.attach(data, replace(note or notes.NOTHING, unannotated=True))
        except CodecError as error:
            raise InvalidResult(f"The result of {self._task} cannot be stored: {error}.") from None

    def decode_result(self, data: bytes) -> Any:
        self._refresh()
        try:
            return exact.decode(data, self._result)
        except CodecError as error:
            raise InvalidResult(f"The stored result does not fit {self._task}: {error}.") from None

    def _refresh(self) -> None:
        if self._awaits_names and self._hints.is_outdated():
            self._read_annotations()

    def _read_annotations(self) -> None:
        found = Hints(self._function)
        self._types = readers.parameter_types(self.signature, found, self.names)
        # No caller can pass a database session, say, so a decorator must be the one that does.
        supplied = takewhile(lambda name: is_never_data(self._types[name]), self.interface.positional)
        self._likeliest = self.interface.without_first(len(set(supplied) & set(self.interface.perhaps_supplied)))
        self._positional = self._likeliest.positional
        if self._raw:
            self._arguments = Reader(found.usable.get(self.names[0], Any), is_unusable=self.names[0] in found.problems)
        else:
            self._arguments = readers.ArgumentsReader(
                self._types, readers.other_keywords_type(self.signature, found), found.problems
            )
        self._decode_whole = self._whole_decoder()
        returns = found.usable.get(RESULT, Any)
        self._result = Reader(returns)
        self._shortcuts: dict[tuple[object, ...], Callable[[dict[str, Any]], bytes | None]] = {}
        # This is set last, so that another thread either sees all of the above or reads the annotations again.
        self._hints, self._awaits_names = found, not found.is_final

    def _whole_decoder(self) -> Callable[[bytes], Any] | None:
        """A decoder that gives a value for every parameter in one step, or None if that could change the call."""
        if self._raw:
            return self._arguments.decoder.decode
        if self._declared.rest or self._declared.takes_any_keyword:
            return None
        if not self._is_decorated:
            # A plain function cannot tell how its arguments were passed, or whether its defaults were.
            return json_text.decoder(readers.struct_of(self._types, self._defaults)).decode
        if self.interface.positional == self.names and not self.interface.supplied_by_keyword:
            return json_text.decoder(readers.struct_of(self._types, {})).decode
        return None

    def _encode_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[bytes, Interface]:
        interface = self._likeliest
        try:
            return self._encode_for(interface, args, kwargs), interface
        except InvalidArguments:
            # A decorator whose source is unclear may pass arguments of its own first, so the caller's are tried further
            # along.
            absent = set(interface.perhaps_supplied).difference(interface.positional[: len(args)], kwargs)
            for count in range(1, len(absent) + 1):
                with suppress(InvalidArguments):
                    shifted = interface.without_first(count)
                    return self._encode_for(shifted, args, kwargs), shifted
            raise

    def _encode_for(self, interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        try:
            named = interface.bind(args, kwargs)
        except WrongCall as error:
            raise self.wrong_call(error) from None
        positional = self._positional_note(interface, len(args), named)
        if args and args[0] is _PREVIOUS:
            first = next(iter(named))
            if first == interface.rest:
                named[first] = named[first][1:]
            else:
                del named[first]
            if self._raw:
                return b"{}"
        try:
            value = (self._defaults | named).get(self.names[0]) if self._raw else named
            data, note = exact.prove(value, self._arguments)
            return notes.attach(data, replace(note or notes.NOTHING, positional=positional))
        except CodecError as error:
            raise self._invalid(error, self._why_unannotated(error)) from None

    def _positional_note(self, interface: Interface, count: int, named: Mapping[str, Any]) -> list[str] | None:
        return self._passing.note_for(interface, count, named) if self._is_decorated else None

    def wrong_call(self, error: WrongCall) -> InvalidArguments:
        if error.unknown in self._call_options:
            return self._invalid(error, f" Options go in using(), as in task.using({error.unknown}=...).delay(...).")
        return self._invalid(error, self.interface.suggestion(error.unknown) if error.unknown else "")

    def _refused(self, error: CodecError, data: bytes | None) -> InvalidArguments:
        reader = self._arguments
        if data and isinstance(reader, readers.ArgumentsReader) and (unknown := reader.unknown_names(data)):
            problem = f"Object contains unknown field `{unknown[0]}`"
            return UnknownParameter(*self._invalid(problem, self.interface.suggestion(unknown[0])).args)
        refusal = self._invalid(error, self._why_unannotated(error))
        return UnknownParameter(*refusal.args) if isinstance(error, UnknownField) else refusal

    def _why_unannotated(self, error: CodecError) -> str:
        if not isinstance(error, Difference):
            return ""
        name = self.names[0] if self._raw else error.path.replace("[", ".").partition(".")[2].partition(".")[0]
        problem = self._hints.problems.get(name)
        return f" The annotation of {name!r} cannot be used to restore it: {problem.rstrip('.')}." if problem else ""

    def _invalid(self, problem: object, hint: str = "") -> InvalidArguments:
        takes = ", ".join(map(str, self.signature.parameters.values()))
        return InvalidArguments(f"Invalid arguments for {self._task}({takes}): {problem}.{hint}")
