"""The fast way to encode a call that is like an earlier one. Whatever it declines gets the full proof."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import astuple

from bullwork.serialization import json_text, notes, simple_models
from bullwork.serialization.compare import Comparison
from bullwork.serialization.kept import Kept
from bullwork.serialization.notes import Note


class Shortcut:
    """Encodes calls that have the same keywords and types of arguments as a sample call, which has been proven.

    Their arguments bind to the parameters as the sample's did, so only their values need checking.
    """

    def __init__(
        self,
        sample: Mapping[str, Any],
        annotations: Mapping[str, Any],
        decoder: msgspec.json.Decoder[Any],
        positional: list[str] | None,
    ) -> None:
        self._decode = decoder.decode
        self._positional = positional
        self._notes = notes.attach(b"", Note(positional=positional))
        self._places = {name: index for index, name in enumerate(annotations)}
        kept = {name: Kept.under(annotations[name]) for name in sample}
        #: For each argument whose type alone does not show that it is kept: its name, a test, and a converter.
        self._checks = [
            (name, kept[name].tests.get(type(value)), simple_models.converter(annotations[name], is_result=False))
            for name, value in sample.items()
            if type(value) not in kept[name].types
        ]
        #: Returns None, or raises, for a call that needs the full proof, which can also explain a refusal.
        self.encode: Callable[[dict[str, Any]], bytes | None] = json_text.encode
        if self._checks or self._notes:
            self.encode = self._checked

    def _checked(self, named: dict[str, Any]) -> bytes | None:
        converted, fields = named, {}
        for name, test, convert in self._checks:
            if convert is not None:
                try:
                    value, note = convert(named[name])
                except simple_models.Declined:
                    return self._compared(named)
                converted = {**converted, name: value}
                if note is not None:
                    fields[name] = note
            elif not (test and test(named[name])):
                return self._compared(named)
        data = json_text.encode(converted)
        return notes.attach(data, Note(fields=fields, positional=self._positional)) if fields else data + self._notes

    def _compared(self, named: dict[str, Any]) -> bytes | None:
        data = json_text.encode(named, json_text.WITHOUT_UNSET)
        arrived = astuple(self._decode(data))
        comparison, fields = Comparison(json_text.WITHOUT_UNSET, lenient=False), {}
        for name, _, _ in self._checks:
            if note := comparison.note(named[name], arrived[self._places[name]]):
                fields[name] = note
        if comparison.has_replaced:
            return None
        return notes.attach(data, Note(fields=fields, positional=self._positional)) if fields else data + self._notes
