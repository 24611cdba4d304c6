"""When a cron expression next matches, as Bull reads it."""

from __future__ import annotations

import errno
import functools
from zoneinfo import ZoneInfo

from bullwork.support.cron import Cron, Fields, allows_every_day


def next_match(expression: str, zone: str | None, after: int) -> int | None:
    """In milliseconds. Without a zone the machine's own applies, as in Node. Raises ValueError."""
    try:
        tz = ZoneInfo(zone) if zone else None
    except (KeyError, OSError) as error:
        # A lack of file descriptors is temporary, and must not end the schedule.
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise ValueError(f"there is no time zone {zone!r}") from None
    return next(_read(expression).after(after, tz), None)


@functools.lru_cache(maxsize=256)
def _read(expression: str) -> Cron:
    if expression.strip().lower() in ("@midnight", "@annually"):
        raise ValueError("Bull does not know this alias. Use @daily or @yearly")
    fields = Fields.of(expression.replace("?", "*"))
    # Bull treats a day field that allows every day as `*`, however it is written.
    if allows_every_day(day=fields.day):
        fields = fields._replace(day="*")
    if allows_every_day(weekday=fields.weekday):
        fields = fields._replace(weekday="*")
    return Cron(fields, shifts_gaps=True)
