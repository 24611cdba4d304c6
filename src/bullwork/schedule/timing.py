"""When a schedule ticks. Moments are whole milliseconds since the epoch, so every worker finds the same."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from datetime import UTC, tzinfo
from itertools import count
from zoneinfo import ZoneInfo, available_timezones

import msgspec

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.schedule import expression
from bullwork.support import checks
from bullwork.support.cron import ALIASES

_SHORTEST_INTERVAL = 0.01


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    cron: str | None = None
    tz: str | None = None
    #: Milliseconds.
    every: int | None = None

    @classmethod
    def checked(cls, cron: object, every: object, tz: object) -> Timing:
        if (cron is None) == (every is None):
            raise InvalidOption("Give either cron= or every=, as in cron='0 3 * * *' or every=60.")
        if every is None:
            return cls._checked_cron(cron, tz)
        if tz is not None:
            raise InvalidOption("tz has no effect on every=, which counts real time. For a local time use cron=.")
        if (seconds := checks.seconds("every", every, positive=True)) < _SHORTEST_INTERVAL:
            raise InvalidOption(f"every must be at least {_SHORTEST_INTERVAL} seconds, not {every!r}.")
        return cls(every=round(seconds * 1000))

    @classmethod
    def _checked_cron(cls, cron: object, tz: object) -> Timing:
        text = checks.name("cron", " ".join(cron.split()) if isinstance(cron, str) else cron)
        zone = _checked_zone(tz)
        try:
            timing = cls(_normalized(text), zone)
            # The search is cached, so saving the schedule does not make it again.
            first = timing.next_after(int(time.time() * 1000))
        except ValueError as error:
            raise InvalidOption(
                f"cron={cron!r} is not valid: {error}. The fields are minute (0-59), hour (0-23), "
                "day-of-month (1-31), month (1-12) and day-of-week (0-7), as in '30 3 * * mon-fri'."
            ) from None
        if first is None:
            raise InvalidOption(f"cron={cron!r} never matches: check its day-of-month, month and day-of-week.")
        return timing

    def after(self, moment: int) -> Iterator[int]:
        """The ticks later than the moment, in order."""
        if self.every is not None:
            return count((moment // self.every + 1) * self.every, self.every)
        if self.cron is None or self.tz is None:
            raise ValueError("it has neither cron nor every")
        return expression.read(self.cron).after(moment, _zone(self.tz))

    def next_after(self, moment: int) -> int | None:
        return next(self.after(moment)) if self.every is not None else _next_match(self, moment // 1000)

    def between(self, start: int, end: int) -> Iterator[int]:
        """The ticks later than `start`, up to and including `end`."""
        while (tick := self.next_after(start)) is not None and tick <= end:
            yield (start := tick)

    def latest(self, start: int, end: int) -> int | None:
        """The last of `between`. It looks back in growing steps, so a long outage costs little."""
        span = self.every or 60_000
        while (tick := max(self.between(max(start, end - span), end), default=None)) is None and end - span > start:
            span *= 4
        return tick


@functools.lru_cache(maxsize=4096)
def _next_match(timing: Timing, second: int) -> int | None:
    """Cached, since the search is most of a tick's cost, and schedules that are due together often share a timing."""
    return next(timing.after(second * 1000), None)


def _zone(name: str) -> tzinfo:
    # UTC works on a machine without a zone database too.
    return UTC if name == "UTC" else ZoneInfo(name)


@functools.lru_cache(maxsize=1024)
def _normalized(text: str) -> str:
    """The expression as it is stored. Raises ValueError for a wrong number of fields or a step that is too long."""
    text = expression.tidied(ALIASES.get(text.lower(), text))
    expression.check_steps(text)
    return text


def _checked_zone(tz: object) -> str:
    if tz is None or tz is UTC:
        return "UTC"
    if not isinstance(name := tz.key if isinstance(tz, ZoneInfo) else tz, str):
        raise InvalidOption(f"tz must be an IANA zone such as 'Europe/Berlin', by name or as a ZoneInfo, not {tz!r}.")
    name = checks.name("tz", name)
    try:
        _zone(name)
    except (KeyError, ValueError, OSError):
        zones = {zone.lower(): zone for zone in available_timezones() | {"UTC"}}
        if (known := zones.get(name.lower().replace(" ", "_"))) is not None:
            return known
        hint = did_you_mean(name, zones.values()) if len(zones) > 1 else " Install tzdata: no zones were found."
        raise InvalidOption(f"tz={tz!r} is not an IANA zone such as 'Europe/Berlin'.{hint}") from None
    return name
