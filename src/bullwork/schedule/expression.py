"""Reads the cron expression of a schedule."""

from __future__ import annotations

import functools
import re

from bullwork.support.cron import Cron, Fields, allows_every_day

_RANGE = re.compile(r"([0-9a-z]+)-([0-9a-z]+)(?:/(0*[1-9][0-9]*))?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_FULL_NAMES = re.compile(
    r"\b(january|february|march|april|june|july|august|september|october|november|december"
    r"|sunday|monday|tuesday|wednesday|thursday|friday|saturday)\b",
    re.IGNORECASE,
)
#: For each field, the values that it cycles through and their names.
_CYCLES = (
    (range(60), ()),
    (range(60), ()),
    (range(24), ()),
    (range(1, 32), ()),
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)


def tidied(expression: str) -> str:
    """Shortens names to three letters, and removes spaces around commas, which would split a field in two."""
    return _FULL_NAMES.sub(lambda name: name[0][:3], re.sub(r" ?, ?", ",", expression))


def check_steps(expression: str) -> None:
    """Raises ValueError for a step that its field is too short for: `*/90` as minutes would run every hour."""
    for field, (values, _) in zip(Fields.of(expression), _CYCLES, strict=True):
        if any(int(step) > len(values) for step in re.findall(r"/([0-9]+)", field)):
            raise ValueError(f"a step in {field!r} cannot be above {len(values)}, so use every= for this interval")


@functools.lru_cache(maxsize=1024)
def read(expression: str) -> Cron:
    """Raises ValueError."""
    fields = Fields._make(
        ",".join(_unwrapped(term, *cycle) for term in field.split(","))
        for field, cycle in zip(Fields.of(expression), _CYCLES, strict=True)
    )
    # `*/1` says no more than `*`.
    if fields.day.startswith("*") and allows_every_day(day=fields.day):
        fields = fields._replace(day="*")
    if fields.weekday.startswith("*") and allows_every_day(weekday=fields.weekday):
        fields = fields._replace(weekday="*")
    return Cron(fields)


def _unwrapped(term: str, values: range, names: tuple[str, ...]) -> str:
    """Turns a range that wraps around, such as `23-6`, into a list. Anything else is left for cronsim to judge."""
    if (match := _RANGE.fullmatch(term.lower())) is None:
        return term
    numbers = dict(zip(names, values, strict=False))
    first, last = (int(end) if end.isdigit() else numbers.get(end, -1) for end in match.group(1, 2))
    # Sunday is 7 as well as 0.
    highest = 7 if names is _WEEKDAYS else values[-1]
    if not values[0] <= last < first <= highest:
        return term
    wrapped = [*range(first, values.stop), *range(values.start, last + 1)]
    return ",".join(map(str, wrapped[:: int(match[3] or 1)]))
