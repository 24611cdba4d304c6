"""Makes a job's contents fit to send: secrets masked, and size bounded."""

from __future__ import annotations

import heapq
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from bullwork.dashboard.secret_words import is_explanation, secret_names

MASK = "********"

# Each repeat here is bounded or cannot fail, so that no text makes the search slow.
_SECRET_SHAPES = re.compile(
    r"(?P<user>://[^\s:/@]{0,200}:)(?!\d{1,5}[/?#])[^\s\"']{1,300}(?=@)"
    r"|(?P<scheme>\b(?:Bearer|Basic) )(?=[a-z]{0,40}[A-Z0-9_.-])(?![A-Z][a-z]{0,40}\b)[\w.~+/=-]{8,}"
    r"|\beyJ[\w-]{8,500}\.[\w.-]{8,}"
    r"|\b(?:[sr]k_(?:live|test)_|sk-|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AKIA|AIza)[\w-]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z)"
)
_SCHEME = re.compile(r"(?i:bearer|basic|token|apikey|api-key|bot) +")
_LABEL = re.compile(
    r"(?<![\w-])(?P<name>(?P<flag>--)?[\w-]{2,64}+)\\?[\"']?\]?"
    r"(?:\s{0,3}(?:=>|[=:])\s{0,3}|(?(flag),? (?![\"']?--)|(?!)))"
)
_LABELLED_VALUE = re.compile(
    r"b?\"(?:[^\"\\\n]|\\.)*\"?|b?'(?:[^'\\\n]|\\.)*'?"
    r"|\\\".*?(?:\\\"|(?=\n)|\Z)"  # In JSON that is itself inside a string.
    r"|\[[^\]\n]*\]?|\{[^}\n]*\}?"
    rf"|(?:{_SCHEME.pattern})?(?:[^\s,;&)}}]+(?:; (?=[\w.-]{{1,64}}=))?)+"  # Cookies run on after a semicolon.
)
_REST_OF_LINE = re.compile(r"[^\n]+")
# One word in quotes, or a long one with both letters and digits that is not a date.
_QUOTED_SECRET = re.compile(
    r"(?<!\w)([\"'])[^\s\"']{4,300}\1(?!:)"
    r"|(?<![\w+/-])(?!\d{4}-\d\d-)(?=[\w+/-]*\d)(?=[\w+/-]*[A-Za-z])[\w+/-]{8,}=*"
)

_MOST_SEARCHED = 20_000
_MOST_SECRETS = 200
_SHORTEST_SECRET, _LONGEST_SECRET = 4, 8000
_DEEPEST = 40


class Masker:
    """Knows which names look like secrets. `words` adds to them."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.is_secret = secret_names([words] if isinstance(words, str) else words)

    def for_data(self, data: Any = None, more_secrets: set[str] | None = None) -> Mask:
        return Mask(self.is_secret, self.secrets_in(data).union(more_secrets or ()))

    def secrets_in(self, data: Any) -> set[str]:
        """Small containers first, so that a huge argument cannot use up the search before its neighbours."""
        found: set[str] = set()
        left = _MOST_SEARCHED
        waiting: list[tuple[int, int, Any, bool]] = [(1, left, [data], False)]
        while waiting and left and len(found) < _MOST_SECRETS:
            _, _, container, inside_secret = heapq.heappop(waiting)
            for name, value in islice(_labelled(container), left):
                left -= 1
                secret = inside_secret or self.is_secret(name)
                if isinstance(value, dict | list):
                    heapq.heappush(waiting, (len(value), left, value, secret))
                elif secret and type(value) in (str, int) and len(found) < _MOST_SECRETS:
                    text = str(value)[:_LONGEST_SECRET]
                    # A service that refuses "Bearer x" quotes x alone.
                    text = text[scheme.end() :] if (scheme := _SCHEME.match(text)) else text
                    if len(text) >= _SHORTEST_SECRET:
                        found.update((text, repr(text)[1:-1], json.dumps(text)[1:-1]))
        return found


class Mask:
    """Masks what belongs to one job. Its `secrets` are also hidden wherever they are repeated."""

    def __init__(self, is_secret: Callable[[str], bool], secrets: set[str]) -> None:
        self._is_secret = is_secret
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._margin = max(600, len(self._secrets[0]) if self._secrets else 0)
        self._room = 0
        #: Whether the latest `value` left something out.
        self.shortened = False

    def text(self, text: str, limit: int) -> str:
        # Read a margin past the limit, so that a secret that crosses the limit is still recognised.
        seen = text[: limit + self._margin]
        was_cut = len(seen) < len(text)
        for secret in self._secrets:
            seen = seen.replace(secret, MASK)
        seen = self._mask_labelled(_SECRET_SHAPES.sub(lambda it: (it["user"] or it["scheme"] or "") + MASK, seen))
        if was_cut:
            # Masking can shorten the text. The margin must stay hidden, since it may end in half of a secret.
            limit = max(min(limit, len(seen) - self._margin), 0)
        if was_cut or len(seen) > limit:
            self.shortened = True
            seen = seen[:limit] + "…"
        return seen.encode("utf-8", "replace").decode()

    def value(self, value: Any, room: int) -> Any:
        """A copy of plain JSON values, of about `room` characters at most."""
        self._room, self.shortened = room, False
        return self._copy(value, 0)

    def _copy(self, value: Any, depth: int) -> Any:
        self._room -= 4
        if isinstance(value, bytes):
            value = value[: 4 * (max(self._room, 0) + _LONGEST_SECRET)].decode("utf-8", "backslashreplace")
        if isinstance(value, str):
            # One long string leaves room for what follows it.
            shown = self.text(value, max(self._room // 2, 40))
            self._room -= len(shown)
            return shown
        if not isinstance(value, dict | list):
            return MASK if str(value) in self._secrets else value
        if depth == _DEEPEST:
            self.shortened = True
            return "…"
        if isinstance(value, dict):
            members: dict[str, Any] = {}
            for index, (key, (label, item)) in enumerate(zip(value, _labelled(value), strict=True)):
                if self._room <= 0:
                    return {**members, "…": self._more(len(value) - index)}
                name = self.text(str(key), 200)
                self._room -= len(name)
                members[name] = MASK if self._hides(label, item) else self._copy(item, depth + 1)
            return members
        items: list[Any] = []
        for label, item in _labelled(value):
            if self._room <= 0:
                return [*items, f"… {self._more(len(value) - len(items))}"]
            items.append(MASK if self._hides(label, item) else self._copy(item, depth + 1))
        return items

    def _more(self, count: int) -> str:
        self.shortened = True
        return f"{count:,} more"

    def _hides(self, name: str, value: Any) -> bool:
        return not (value is None or isinstance(value, bool)) and self._is_secret(name)

    def _mask_labelled(self, text: str) -> str:
        """Masks the value in `password=x`, `"token": "x"` and the like."""
        parts, done = [], 0
        for start, end in sorted(self._labelled_values(text)):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def _labelled_values(self, text: str) -> Iterator[tuple[int, int]]:
        done = explained = 0
        for label in _LABEL.finditer(text):
            name, start = label["name"], label.end()
            if label.start() < done or not self._is_secret(name):
                continue
            is_heading = label[0].rstrip() == f"{name}:"
            # A phrase is made of plain words, so only its line's end shows where it stops.
            is_phrase = is_heading and name.lower().endswith("phrase")
            if is_heading and not is_phrase and (name.endswith(("Error", "Exception")) or is_explanation(text, start)):
                # "InvalidTokenError: why" and "Invalid token: expired" are sentences, which may yet quote the secret.
                if start >= explained and (sentence := _REST_OF_LINE.match(text, start)):
                    explained = sentence.end()
                    yield from (found.span() for found in _QUOTED_SECRET.finditer(text, start, explained))
            elif value := (_REST_OF_LINE if is_phrase else _LABELLED_VALUE).match(text, start):
                done = value.end()
                yield value.span()


def _labelled(container: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
    """Each value with its name, which may stand beside it: {"name": n, "value": v}, [n, v] or [..., "--n", v]."""
    if isinstance(container, dict):
        beside = container.get("name", container.get("key"))
        for key, value in container.items():
            yield beside if key == "value" and isinstance(beside, str) else key, value
    else:
        before = None
        for value in container:
            is_name = isinstance(before, str) and "=" not in before and (len(container) == 2 or before[:2] == "--")
            yield str(before) if is_name else "", value
            before = value
