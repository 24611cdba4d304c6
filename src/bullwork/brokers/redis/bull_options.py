"""Bull's `opts`, read and written."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.message import Options
from bullwork.retry import Backoff

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**50)]


class _Keep(msgspec.Struct, forbid_unknown_fields=True):
    count: _Count = 0
    age: _Count = 0


class _Debounce(msgspec.Struct, forbid_unknown_fields=True):
    id: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    ttl: _Positive = 1


# What `using(bull=...)` accepts. None is never valid: Bull's scripts stop halfway on a null.
_NATIVE: dict[str, Any] = {
    "removeOnComplete": bool | int | _Keep,
    "removeOnFail": bool | int | _Keep,
    "stackTraceLimit": _Positive,
    "debounce": _Debounce,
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


def write_bull_options(options: Options, delay: int) -> str:
    """As short as it can be: a field over 64 bytes more than doubles what the job takes in Redis."""
    opts: dict[str, Any] = dict(options.native or {})
    if options.max_retries is not None:
        opts["attempts"] = options.max_retries + 1
    if options.backoff is not None:
        kind = "fixed" if options.backoff.kind == "fixed" else "exponential"
        opts["backoff"] = {"type": kind, "delay": round(options.backoff.delay * 1000)}
    if options.time_limit is not None:
        opts["timeout"] = max(round(options.time_limit * 1000), 1)
    if options.priority:
        opts["priority"] = options.priority
    if options.lifo:
        opts["lifo"] = True
    if options.discard:
        opts["removeOnComplete"] = True
    if delay:
        opts["delay"] = delay
    return msgspec.json.encode(opts).decode()


def read_bull_options(stored: bytes, *, ours: bool) -> tuple[Options, float]:
    """The options, and the delay in seconds. Raises ValueError if they are not a JSON object."""
    opts = msgspec.json.decode(stored, type=dict[str, Any] | None) or {}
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


def _read_backoff(backoff: object) -> Backoff:
    if not isinstance(backoff, dict):
        return Backoff("fixed", _amount(backoff) / 1000)
    kind = "cumulative" if backoff.get("type") == "exponential" else "fixed"
    return Backoff(kind, _amount(backoff.get("delay")) / 1000)  # type: ignore[arg-type]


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
