"""Values as text for a terminal. Whatever a job holds is shown, and never acts on the terminal."""

from __future__ import annotations

import re
from datetime import datetime

# Controls, line and paragraph separators, the marks that reorder text, and what UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def printable(text: str, *, lines: bool = False) -> str:
    """The text with each control character spelt out as an escape. `lines` keeps line breaks."""
    if lines:
        return "\n".join(map(printable, text.replace("\r\n", "\n").split("\n")))
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escaped_json(text: str) -> str:
    """Equal JSON, without the unsafe characters that JSON allows inside a string."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def excerpt(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def duration(seconds: float, units: int = 2) -> str:
    """The largest units, as in `3m 20s`."""
    left, parts = max(0, int(seconds)), list[str]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return " ".join(filter(None, parts[:units])) or "0s"


def relative(moment: datetime | None, units: int = 2) -> str:
    if moment is None:
        return ""
    ahead = (moment - datetime.now(moment.tzinfo)).total_seconds()
    return f"in {duration(ahead, units)}" if ahead >= 1 else f"{duration(-ahead, units)} ago"


def local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z} ({relative(moment)})"
