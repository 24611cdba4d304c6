"""Bull's `opts`, read and written."""

from __future__ import annotations

import functools
import time
from datetime import datetime
from typing import Annotated, Any

import msgspec

from bullwork.brokers.redis.bull import javascript
from bullwork.brokers.redis.bull.cron import next_match
from bullwork.errors import InvalidOption, did_you_mean
from bullwork.model.message import Options
from bullwork.model.retry import Backoff
from bullwork.support.checks import MAX_DURATION

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**50)]
_Moment = Annotated[int, msgspec.Meta(ge=1, le=2**46)] | Annotated[datetime, msgspec.Meta(tz=True)]
_Milliseconds = Annotated[int, msgspec.Meta(ge=1, le=2**41)]

#: Node's timers fire at once when given more.
LONGEST_TIMEOUT = 2**31 - 1


class _BullExponential(Backoff, frozen=True):
    """Bull's formula, which the jobs that it added keep: 1, 3, 7 and 15 times the delay, and so on."""

    def before(self, retry: int) -> float:
        return min((2.0 ** min(retry, 64) - 1) * self.delay, self.cap)


class _Keep(msgspec.Struct, forbid_unknown_fields=True):
    count: _Count = 0
    age: _Count = 0


class _Debounce(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    ttl: _Positive = 1


class _Repeat(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    every: _Milliseconds = 0
    cron: Annotated[str, msgspec.Meta(min_length=1, max_length=1000)] = ""
    tz: str = ""
    start_date: _Moment = 0
    end_date: _Moment = 0
    limit: _Positive = 0

    def __post_init__(self) -> None:
        if bool(self.every) == bool(self.cron):
            raise ValueError("it needs either every (milliseconds) or cron")
        if self.every and (self.tz or self.start_date):
            raise ValueError("Bull applies tz and startDate to cron only")
        if self.cron and next_match(self.cron, self.tz, int(time.time() * 1000)) is None:
            raise ValueError("no date matches its cron")


class _Limiter(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    max: _Positive
    duration: _Milliseconds
    group_key: str = ""


# What `using(bull=...)` accepts. None is never valid: Bull's scripts stop halfway on a null.
_NATIVE: dict[str, Any] = {
    "removeOnComplete": bool | _Count | _Keep,
    "removeOnFail": bool | _Count | _Keep,
    "stackTraceLimit": _Positive,
    "debounce": _Debounce,
    "repeat": _Repeat,
}
_OWN_NAMES = {
    "attempts": "retries", "backoff": "backoff", "delay": "countdown", "jobId": "id", "lifo": "lifo",
    "priority": "priority", "timeout": "time_limit",
}  # fmt: skip


def check_native(options: Options) -> None:
    for key, value in (options.native or {}).items():
        if key in _OWN_NAMES:
            raise InvalidOption(f"For Bull's {key!r}, use bullwork's own option {_OWN_NAMES[key]}=.")
        if key not in _NATIVE:
            hint = did_you_mean(key, _NATIVE) or f" It takes: {', '.join(_NATIVE)}."
            raise InvalidOption(f"bull= has no option {key!r}.{hint}")
        try:
            msgspec.convert(value, _NATIVE[key])
        except msgspec.ValidationError as error:
            raise InvalidOption(f"Bull's option {key} cannot be {value!r}: {error}.") from None
    if options.dedupe_key and "debounce" in (options.native or {}):
        raise InvalidOption("Give dedupe_key or Bull's debounce, not both.")
    if "repeat" in (options.native or {}) and (options.dedupe_key or "debounce" in (options.native or {})):
        raise InvalidOption("Bull's repeat already keeps one job for each time. Drop dedupe_key or debounce.")


def read_limiter(given: object) -> dict[str, Any]:
    """A worker's `bull_limiter`, for limiter.lua."""
    try:
        limiter = msgspec.convert(given, _Limiter)
    except msgspec.ValidationError as error:
        raise InvalidOption(
            f"bull_limiter cannot be {given!r}: {error}. Give it what Node's workers have, such as "
            "{'max': 10, 'duration': 1000}, with the duration in milliseconds."
        ) from None
    return {"max": limiter.max, "duration": limiter.duration, "grouped": bool(limiter.group_key)}


def write_bull_options(options: Options, delay: int) -> str:
    """The text is kept short, since a field of over 64 bytes more than doubles the memory that a job takes."""
    opts: dict[str, Any] = dict(options.native or {})
    if options.max_retries is not None:
        opts["attempts"] = options.max_retries + 1
    if options.backoff is not None:
        kind = "fixed" if options.backoff.kind == "fixed" else "exponential"
        opts["backoff"] = {"type": kind, "delay": round(options.backoff.delay * 1000)}
    if options.time_limit is not None:
        opts["timeout"] = min(max(round(options.time_limit * 1000), 1), LONGEST_TIMEOUT)
    if options.priority:
        opts["priority"] = options.priority
    if options.lifo:
        opts["lifo"] = True
    if options.discard:
        opts["removeOnComplete"] = True
    if delay:
        opts["delay"] = delay
    return msgspec.json.encode(opts).decode()


@functools.lru_cache(maxsize=256)
def read_bull_options(stored: bytes, *, ours: bool) -> tuple[Options, float]:
    """The options, and the delay in seconds. Raises ValueError if they are not a JSON object."""
    opts = msgspec.json.decode(javascript.well_formed(stored), type=dict[str, Any] | None) or {}
    # Our own jobs leave what they do not mention to their task; Bull's get one try and no backoff.
    attempts, backoff = opts.get("attempts"), opts.get("backoff")
    options = Options(
        max_retries=None if ours and attempts is None else max(int(_amount(attempts)) - 1, 0),
        backoff=None if ours and backoff is None else _read_backoff(backoff),
        time_limit=_amount(opts.get("timeout")) / 1000 or None,
        priority=int(_amount(opts.get("priority"))),
        lifo=bool(opts.get("lifo")),
        native={key: opts[key] for key in _NATIVE if opts.get(key) not in (None, False) or _is_zero(opts, key)} or None,
    )
    return options, _amount(opts.get("delay")) / 1000


def retention(options: Options, key: str) -> dict[str, float]:
    """`removeOnComplete` or `removeOnFail` as the keep_count and keep_age of ending.lua."""
    rule = (options.native or {}).get(key, False)
    if isinstance(rule, bool):
        return {"keep_count": 0} if rule else {}
    rule = rule if isinstance(rule, dict) else {"count": rule}
    limits = {f"keep_{name}": rule.get(name) for name in ("count", "age")}
    return {name: int(limit) for name, limit in limits.items() if _is_number(limit) and 0 <= limit < 2**40}  # type: ignore[arg-type,operator]


def is_deleted_on_finish(options: Options) -> bool:
    """Whether Bull's options have the job deleted in the step that finishes it."""
    return any(0 in retention(options, key).values() for key in ("removeOnComplete", "removeOnFail"))


def _read_backoff(backoff: object) -> Backoff | None:
    """None for a type that names a function in Node's workers. The task's own backoff stands in for it."""
    if not isinstance(backoff, dict):
        return Backoff("fixed", _amount(backoff) / 1000)
    if backoff.get("type") not in ("fixed", "exponential"):
        return None
    return bull_backoff(backoff["type"], _amount(backoff.get("delay")))


def bull_backoff(kind: str, milliseconds: float) -> Backoff:
    delay = milliseconds / 1000
    return Backoff("fixed", delay) if kind == "fixed" else _BullExponential("exponential", delay, MAX_DURATION, False)


def _is_zero(opts: dict[str, Any], key: str) -> bool:
    return _is_number(opts.get(key)) and opts[key] == 0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _amount(value: Any) -> float:
    """A number as JavaScript would take it, or 0."""
    try:
        number = float(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0
    return min(number, 2**50) if number > 0 else 0
