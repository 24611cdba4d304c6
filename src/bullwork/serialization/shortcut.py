"""The fast way to encode a call that is like an earlier one. Whatever it declines gets the full proof."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import astuple

from bullwork.serialization import json_text, notes
from bullwork.serialization.compare import Comparison
from bullwork.serialization.kept import Kept
from bullwork.serialization.notes import Note


class Shortcut:
    """For calls with the same keywords and types of arguments as a sample that was proven. They bind as it did."""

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
        self._tests = [
            (name, kept[name].tests.get(type(value)))
            for name, value in sample.items()
            if type(value) not in kept[name].types
        ]
        #: Gives None, or raises, for a call that needs the full proof, which can also explain a refusal.
        self.encode: Callable[[dict[str, Any]], bytes | None] = json_text.encode
        if self._tests or self._notes:
            self.encode = self._tested

    def _tested(self, named: dict[str, Any]) -> bytes | None:
        for name, test in self._tests:
            if not (test and test(named[name])):
                return self._compared(named)
        return json_text.encode(named) + self._notes

    def _compared(self, named: dict[str, Any]) -> bytes | None:
        data = json_text.encode(named, json_text.WITHOUT_UNSET)
        arrived = astuple(self._decode(data))
        comparison, fields = Comparison(json_text.WITHOUT_UNSET, lenient=False), {}
        for name, _ in self._tests:
            if note := comparison.note(named[name], arrived[self._places[name]]):
                fields[name] = note
        if comparison.has_replaced:
            return None
        return notes.attach(data, Note(fields=fields, positional=self._positional)) if fields else data + self._notes
