"""Makes a job's contents fit to send: secrets masked, and size bounded."""

from __future__ import annotations

import functools
import heapq
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

MASK = "********"

_SECRET_NAME = (
    r"passw(?:or)?d|passphrase|secret|credential|authorization|cookie|card_?number|session_?id|token(?!s|i[sz])"
    r"|(?:api|private|access|signing|encryption|session|licen[cs]e)_?key|(?:api|access|refresh|auth)_?tokens"
    r"|(?:^|_)(?:pwd|pass|auth|pin|otp|cvv|cvc|ssn|jwt|dsn)(?:$|_)"
)
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")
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

_MOST_SEARCHED = 20_000
_MOST_SECRETS = 200
_SHORTEST_SECRET, _LONGEST_SECRET = 4, 8000
_DEEPEST = 40


class Masker:
    """Knows which names look like secrets. `words` adds to them."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        given = [words] if isinstance(words, str) else words
        extra = [re.escape(snake) for word in given if (snake := _snake_case(word).strip("_"))]
        pattern = re.compile("|".join([_SECRET_NAME, *extra]))
        cached = functools.lru_cache(4096)(lambda name: bool(pattern.search(_snake_case(name))))
        self.is_secret: Callable[[str], bool] = lambda name: cached(name[:200])

    def for_data(self, data: Any = None) -> Mask:
        return Mask(self.is_secret, data)


class Mask:
    """Masks what belongs to one job. The secrets in `data` are also hidden wherever they are repeated."""

    def __init__(self, is_secret: Callable[[str], bool], data: Any) -> None:
        self._is_secret = is_secret
        self._secrets = sorted(self._find_secrets(data), key=len, reverse=True)
        self._margin = max(600, len(self._secrets[0]) if self._secrets else 0)
        self._room = 0
        #: Whether the latest `value` left something out.
        self.shortened = False

    def text(self, text: str, limit: int) -> str:
        # A secret that the cut would split is still whole within the margin.
        seen = text[: limit + self._margin]
        was_cut = len(seen) < len(text)
        for secret in self._secrets:
            seen = seen.replace(secret, MASK)
        seen = self._mask_labelled(_SECRET_SHAPES.sub(lambda it: (it["user"] or it["scheme"] or "") + MASK, seen))
        if was_cut:
            # Masking shortens the text, which must not bring the margin's own split end into view.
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
        for label in _LABEL.finditer(text):
            # "InvalidTokenError: why" is an error's line, and gives away nothing by its name.
            is_heading = label[0].rstrip().endswith(":") and label["name"].endswith(("Error", "Exception"))
            wanted = label.start() >= done and not is_heading and self._is_secret(label["name"])
            if wanted and (value := _LABELLED_VALUE.match(text, label.end())):
                parts += [text[done : label.end()], MASK]
                done = value.end()
        return "".join([*parts, text[done:]])

    def _find_secrets(self, data: Any) -> set[str]:
        """Small containers first, so that a huge argument cannot use up the search before its neighbours."""
        found: set[str] = set()
        left = _MOST_SEARCHED
        waiting: list[tuple[int, int, Any, bool]] = [(1, left, [data], False)]
        while waiting and left and len(found) < _MOST_SECRETS:
            _, _, container, inside_secret = heapq.heappop(waiting)
            for name, value in islice(_labelled(container), left):
                left -= 1
                secret = inside_secret or self._is_secret(name)
                if isinstance(value, dict | list):
                    heapq.heappush(waiting, (len(value), left, value, secret))
                elif secret and type(value) in (str, int) and len(found) < _MOST_SECRETS:
                    text = str(value)[:_LONGEST_SECRET]
                    # A service that refuses "Bearer x" quotes x alone.
                    text = text[scheme.end() :] if (scheme := _SCHEME.match(text)) else text
                    if len(text) >= _SHORTEST_SECRET:
                        found.update((text, repr(text)[1:-1], json.dumps(text)[1:-1]))
        return found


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


def _snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()
