"""Encodes calls that are like one that has passed the full proof, with only the checks that are still needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import astuple

from bullwork.serialization import json_text, notes
from bullwork.serialization.compare import Comparison
from bullwork.serialization.notes import Note
from bullwork.serialization.quick_proof import QuickProof


class Shortcut:
    """For calls with the same keywords and the same types of arguments as the sample. They bind as it did."""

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
        proofs = {name: QuickProof(annotations[name]) for name in sample}
        self._unproven = [(name, proof) for name, proof in proofs.items() if type(sample[name]) not in proof.types]
        #: Gives None, or raises, for a call that needs the full proof, which can also explain a refusal.
        self.encode: Callable[[dict[str, Any]], bytes | None] = (
            self._checked if self._unproven or self._notes else json_text.encode
        )

    def _checked(self, named: dict[str, Any]) -> bytes | None:
        data = json_text.encode(named)
        for name, proof in self._unproven:
            if not (proof.with_null if data.find(b"null") >= 0 else proof.without_null)(named[name]):
                return self._compared(named, data)
        return data + self._notes

    def _compared(self, named: dict[str, Any], data: bytes) -> bytes | None:
        arrived = astuple(self._decode(data))
        comparison, fields = Comparison(json_text.AS_OUTPUT, lenient=False), {}
        for name, _ in self._unproven:
            if note := comparison.note(named[name], arrived[self._places[name]]):
                fields[name] = note
        if comparison.has_replaced:
            return None
        return notes.attach(data, Note(fields=fields, positional=self._positional)) if fields else data + self._notes
