"""When a cron expression next matches, as Bull reads it."""

from __future__ import annotations

from datetime import datetime
from zoneinfo import ZoneInfo

_ALIASES = {
    "@yearly": "0 0 1 1 *", "@monthly": "0 0 1 * *", "@weekly": "0 0 * * 0", "@daily": "0 0 * * *",
    "@hourly": "0 * * * *",
}  # fmt: skip


def next_match(expression: str, zone: str | None, after: int) -> int | None:
    """In milliseconds. Without a zone the machine's own applies, as in Node. Raises ValueError."""
    from cronsim import CronSim, CronSimError

    fields = _ALIASES.get(expression.strip().lower(), expression).replace("?", "*").split()
    if len(fields) not in (5, 6):
        raise ValueError("a cron expression has 5 fields, or 6 with seconds first")
    try:
        start = datetime.fromtimestamp(after // 1000 - 60, ZoneInfo(zone) if zone else None)
    except (KeyError, OSError):
        raise ValueError(f"there is no time zone {zone!r}") from None
    try:
        seconds = sorted(CronSim(" ".join(fields), start).seconds)
        # Seconds are added apart: only with five fields does cronsim fire once across a clock change.
        minutes = CronSim(" ".join(fields[-5:]), start)
    except CronSimError as error:
        raise ValueError(str(error).lower()) from None
    # For Bull either day field may match, unless one of them allows every day. `*/2` does not.
    minutes.day_and = minutes.days >= set(range(1, 32)) or minutes.weekdays >= set(range(7))
    times = ((int(minute.timestamp()) + second) * 1000 for minute in minutes for second in seconds)
    return next((time for time in times if time > after), None)
