"""Checks on what users type: durations, counts, names and option keywords.

Each check returns the value in its normal form, or raises InvalidOption with a message that names the option.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import TypeAlias, TypeVar
from uuid import UUID

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.support import celery_names

Duration: TypeAlias = float | timedelta
Key: TypeAlias = str | int | UUID
T = TypeVar("T")

MAX_NAME_LENGTH = 200
MAX_DURATION = 100 * 365 * 86_400
DEAD_LETTER_QUEUE = "dead_letter"

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def seconds(option: str, value: object, *, positive: bool = False) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise InvalidOption(f"{option} must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 <= number <= MAX_DURATION or (positive and number == 0):
        lowest = "above 0" if positive else "0 or more"
        raise InvalidOption(f"{option} must be {lowest} and at most 100 years, not {value!r}.")
    return float(number)


def moment(option: str, value: object) -> float:
    if not isinstance(value, datetime):
        raise InvalidOption(f"{option} must be an aware datetime, not {value!r}.")
    if value.utcoffset() is None:
        raise InvalidOption(
            f"{option} is a naive datetime ({value.isoformat()}), which is a different moment on each "
            "machine. Give it a time zone, as in datetime.now(UTC) or value.astimezone()."
        )
    if not 1970 < value.year < 9999:
        raise InvalidOption(f"{option} must lie between the years 1971 and 9998, not in {value.year}.")
    return value.timestamp()


def count(option: str, value: object, *, least: int = 0, most: int = 1_000_000_000) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise InvalidOption(f"{option} must be a whole number from {least} to {most:,}, not {value!r}.")
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidOption(f"{option} must be True or False, not {value!r}.")
    return value


def name(what: str, value: object) -> str:
    """The name without the spaces around it."""
    if not isinstance(value, str) or not value.strip():
        raise InvalidOption(f"{what} must be a non-empty string, not {value!r}.")
    text = str.strip(value)
    if len(text) > MAX_NAME_LENGTH:
        raise InvalidOption(f"{what} is {len(text):,} characters long; the limit is {MAX_NAME_LENGTH}.")
    if _CONTROL.search(text):
        raise InvalidOption(f"{what} must not contain control characters: {text!r}.")
    return text


def key(what: str, value: object) -> str:
    """A name that may also be given as a number or a UUID."""
    return name(what, str(value) if isinstance(value, int | UUID) else value)


def queue_name(value: object) -> str:
    text = name("A queue name", value)
    if text == DEAD_LETTER_QUEUE:
        raise InvalidOption(
            f"The queue name {text!r} is reserved for dead letters. Choose another name; to see or rerun "
            "dead letters use app.dead_letters() and app.replay_dead_letters()."
        )
    if "@" in text or "," in text:
        raise InvalidOption(f"A queue name must not contain the reserved characters '@' or ',': {text!r}.")
    return text


def job_id(value: object) -> str:
    text = name("A job id", value)
    if text.isdecimal():
        raise InvalidOption(
            f"The id {text!r} is reserved: plain numbers belong to the queue's counter. "
            f"Add a prefix, as in 'order-{text}', or use numbered=True."
        )
    if '"' in text or "\\" in text:
        raise InvalidOption(f"A job id must not contain quotes or backslashes: {text!r}.")
    return text


def task_name(value: object) -> str:
    """Takes a task, or its name."""
    return name("A task name", value if isinstance(value, str) else getattr(value, "name", value))


def wanted_id(value: object) -> str:
    """An id to look for, as text. A job or a snapshot is refused, since its str() would quietly match nothing."""
    if hasattr(value, "id"):
        raise InvalidOption(f"Give the job's id, not the {type(value).__name__} itself.")
    return str(value).strip()


def several(what: str, value: Iterable[T]) -> Iterable[T]:
    """Refuses a string or a mapping. They can be iterated too, but not with the meaning that was intended."""
    if isinstance(value, str | bytes | Mapping) or not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
        raise InvalidOption(f"{what} must be a list or another iterable of items, not a {type(value).__name__}.")
    return value


def keywords(
    where: str, given: Iterable[str], known: Collection[str], hints: Mapping[str, str] = {}, celery: str = ""
) -> None:
    """Raises for a keyword that is not known, and suggests the nearest one.

    `hints` has the advice for options that belong elsewhere, for which the nearest name would mislead. `celery` is
    the place in the table of `celery_names` that applies.
    """
    for keyword in given:
        if keyword not in known:
            hint = hints.get(keyword) or celery_names.hint(celery, keyword) or did_you_mean(keyword, known)
            hint = hint or f" The options are: {', '.join(sorted(known))}."
            raise InvalidOption(f"{where} has no option {keyword!r}.{hint}")
