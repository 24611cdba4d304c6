"""Types of option values that click lacks."""

from __future__ import annotations

import re
from datetime import datetime

import click

_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS = {
    name: size
    for size, names in (
        (0.001, "ms"),
        (1, " s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
    )
    for name in names.split(" ")
}


def seconds(text: str) -> float:
    match = _DURATION.fullmatch(text.strip().lower())
    if match is None or match[2] not in _SECONDS:
        raise click.BadParameter(
            f"{text!r} is not a duration. Write seconds, or a number and a unit: 90, 1.5m, 2h, 1d."
        )
    return float(match[1]) * _SECONDS[match[2]]


def moment(text: str) -> datetime:
    try:
        value = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time. Write one like 2030-01-31T09:00+01:00.") from None
    if value.utcoffset() is None:
        raise click.BadParameter(
            f"{text!r} has no time zone. Add Z or an offset, as in {value.astimezone().isoformat()}."
        )
    return value


def seconds_or_moment(text: str) -> float | datetime:
    return moment(text) if re.match(r"\s*(\d{4}-|\d{8}[Tt])", text) else seconds(text)
