"""Finds the times at which a cron expression matches, for schedules and for Bull's repeatable jobs.

cronsim finds the matching minutes on a wall clock that has no zone. Seconds and zones are added here, because cronsim
handles clock changes only for five fields, and only changes of a whole hour.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from itertools import islice
from typing import NamedTuple

ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}

_BEFORE_JANUARY = datetime.fromisoformat("2000-12-31 23:59")


class Fields(NamedTuple):
    second: str
    minute: str
    hour: str
    day: str
    month: str
    weekday: str

    @classmethod
    def of(cls, expression: str) -> Fields:
        """Raises ValueError."""
        fields = ALIASES.get(expression.strip().lower(), expression).split()
        if len(fields) not in (5, 6):
            raise ValueError("wrong number of fields: give 5, or 6 with seconds first")
        return cls(*["0", *fields][-6:])


class Cron:
    """A parsed expression. Raises ValueError for a bad one.

    If both the day and the weekday are anything but a bare `*`, a date matches if either of them does. With
    `shifts_gaps`, a time that a clock change skips is moved later by the length of the gap, as in Bull.
    """

    def __init__(self, fields: Fields, *, shifts_gaps: bool = False) -> None:
        self._shifts_gaps = shifts_gaps
        second, minute, hour, day, month, weekday = fields
        # Debian's cron, and so cronsim, would treat `*/2` like a bare `*` in that rule. A written-out range avoids
        # this.
        if "*" not in (day, weekday):
            day, weekday = day.replace("*", "1-31"), weekday.replace("*", "0-7")
        self._expression = f"{minute} {hour} {day} {month} {weekday}"
        self._is_time_of_day = not (minute.startswith("*") or hour.startswith("*"))
        _wall_times(self._expression, _BEFORE_JANUARY)
        try:
            self._seconds = sorted({each.minute for each in islice(_wall_times(f"{second} * * * *"), 60)})
        except ValueError:
            raise ValueError("bad second") from None

    def after(self, moment: int, zone: tzinfo | None) -> Iterator[int]:
        """The later matches in order, in milliseconds since the epoch. With no zone, the machine's own applies."""
        for minute in self._minutes(moment // 1000 - 60, zone):
            for second in self._seconds:
                if (match := (minute + second) * 1000) > moment:
                    yield (moment := match)

    def _minutes(self, start: int, zone: tzinfo | None) -> Iterator[int]:
        """The matching minutes in order, in seconds since the epoch. The first few may be from before `start`.

        An expression with a fixed time of day matches once on the day of a clock change: in the first pass through a
        repeated hour, or just after a gap. Any other expression matches whenever the wall clock shows it.
        """
        wall = datetime.fromtimestamp(start, zone).replace(tzinfo=None)
        # During the first pass through a repeated hour, earlier wall times will come again, so the search starts
        # earlier.
        wall -= timedelta(seconds=_readings(wall, zone)[1] - start)
        later: deque[int] = deque()
        for match in _wall_times(self._expression, wall):
            first, second = _readings(match, zone)
            while first > second and self._is_time_of_day and not self._shifts_gaps:
                match += timedelta(minutes=1)
                first, second = _readings(match, zone)
            if first > second:
                if self._shifts_gaps:
                    later.append(first)
                continue
            while later and later[0] < first:
                yield later.popleft()
            yield first
            if first < second and not self._is_time_of_day:
                later.append(second)
        yield from later


def allows_every_day(*, day: str = "*", weekday: str = "*") -> bool:
    """Whether these fields match every day. Raises ValueError if one of them is bad."""
    january = islice(_wall_times(f"0 0 {day} * {weekday}"), 31)
    return [each.day for each in january] == list(range(1, 32))


def _wall_times(expression: str, after: datetime = _BEFORE_JANUARY) -> Iterator[datetime]:
    from cronsim import CronSim, CronSimError

    try:
        return CronSim(expression, after)
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None


def _readings(wall: datetime, zone: tzinfo | None) -> tuple[int, int]:
    """The two moments at which the wall clock shows this time, as in PEP 495.

    They are usually equal. The first is earlier if the time is repeated, and later if a clock change skips it.
    """
    first, second = (int(wall.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    return first, second
