"""Sums up many error messages in a few lines, such as "returned {402, 503} for order {100…599}"."""

from __future__ import annotations

import heapq
import re

import msgspec

# A word with a digit or an @ in it: a number, an id or an address.
_VARYING = re.compile(r"(?<![\w.@+-])(?=[\w.+-]*[\d@])([\w.@+-]*\w)")
_LONGEST = 200
_MOST_FORMS = 1000
_MOST_LISTED = 6


class MessageRange(msgspec.Struct, frozen=True):
    """Messages whose first lines differ only in numbers, ids and addresses. Braces hold what differs."""

    text: str
    count: int


class MessageRanges:
    def __init__(self) -> None:
        #: By the text between the words that vary.
        self._forms: dict[tuple[str, ...], _Form] = {}

    def add(self, message: str) -> None:
        line = message.strip().partition("\n")[0]
        parts = _VARYING.split(line if len(line) <= _LONGEST else line[:_LONGEST] + "…")
        if (form := self._forms.get(fixed := tuple(parts[::2]))) is None:
            if len(self._forms) == _MOST_FORMS:
                return
            form = self._forms[fixed] = _Form(parts[1::2])
        form.count += 1
        for values, word in zip(form.places, parts[1::2], strict=True):
            values.add(word)

    def commonest(self, limit: int) -> list[MessageRange]:
        forms = heapq.nsmallest(limit, self._forms.items(), key=lambda each: (-each[1].count, each[0]))
        return [
            MessageRange(
                "".join(f"{text}{values}" for text, values in zip(fixed, [*form.places, ""], strict=True)), form.count
            )
            for fixed, form in forms
        ]


class _Form:
    def __init__(self, words: list[str]) -> None:
        self.count = 0
        self.places = [_Values(word) for word in words]


class _Values:
    """The words at one place in a form: all of them while they are few, and then the least and the greatest."""

    def __init__(self, first: str) -> None:
        self._few = {first}
        self._least = self._greatest = _in_order(first)

    def add(self, word: str) -> None:
        if len(self._few) <= _MOST_LISTED:
            self._few.add(word)
        if (place := _in_order(word)) < self._least:
            self._least = place
        elif place > self._greatest:
            self._greatest = place

    def __str__(self) -> str:
        if len(self._few) > _MOST_LISTED:
            return f"{{{self._least[1]}…{self._greatest[1]}}}"
        listed = ", ".join(sorted(self._few, key=_in_order))
        return listed if len(self._few) == 1 else f"{{{listed}}}"


def _in_order(word: str) -> tuple[int, str]:
    """Shorter first, which puts whole numbers in order."""
    return len(word), word
