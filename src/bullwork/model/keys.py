"""Fair keys and order keys: where a task finds them in a call, and how they are written as text."""

from __future__ import annotations

import enum
import hashlib
import re
from typing import Any, NamedTuple, Self

from bullwork.errors import InvalidOption
from bullwork.serialization import keys

_PATH = re.compile(r"\w+(\.[\w-]+)*")
_LONGEST = 200
#: Stands in a `KeyRule` in place of a path, for a key that was given with `using()`.
GIVEN = "="


class KeyRule(NamedTuple):
    """Where a job's keys came from: the paths into its arguments, and its task. A path is empty if there is no key."""

    fair: str
    order: str
    task: str

    def __str__(self) -> str:
        return "|".join(self)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*[*text.split("|", 2), "", ""][:3])


def checked_path(option: str, value: object) -> str:
    if not (isinstance(value, str) and _PATH.fullmatch(value.strip())):
        raise InvalidOption(
            f"On a task, {option} names a parameter or a path into one, as in 'customer' or 'hook.tenant', "
            f"not {value!r}. To give the key itself, use task.using(...) for a call."
        )
    return value.strip()


def checked_key(option: str, value: object) -> str | None:
    try:
        return key_text(value)
    except (TypeError, ValueError):
        raise InvalidOption(f"{option} must be a plain value, such as a string or a number, not {value!r}.") from None


def key_text(value: Any) -> str | None:
    """The text under which a key is stored. Long or unprintable text is replaced by its start and a digest.

    It is the same in every process for equal values, and for a value and its text, such as 17 and "17".
    """
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None:
        return None
    if isinstance(value, str):
        text = str.__str__(value)
    else:
        text = str(value) if type(value) is int else keys.encode(value).decode().strip('"')
    if len(text) <= _LONGEST and text.isprintable():
        return text
    return f"{ascii(text[:20])[1:-1]}#{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()}"
