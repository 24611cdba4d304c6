"""The options of tasks and of calls, checked where they are given."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal, Protocol, Self, TypedDict, get_args

import msgspec

from bullwork.errors import InvalidOption, did_you_mean
from bullwork.model.keys import checked_key, checked_path
from bullwork.model.retry import DEFAULT_BACKOFF, Backoff
from bullwork.serialization import codec
from bullwork.support import checks
from bullwork.support.checks import Duration

#: The least urgent priority that every version of Bull orders correctly.
MAX_PRIORITY = 2**21

_RATE = re.compile(r"\s*(\d{1,9})\s*(?:/|per\s)\s*(\d{1,6}(?:\.\d+)?)?\s*([a-z]+)\s*")
_PERIODS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


class Rate(msgspec.Struct, frozen=True):
    starts: int
    period: float

    @classmethod
    def parse(cls, text: object) -> Self:
        match = _RATE.fullmatch(text.lower()) if isinstance(text, str) else None
        if match is None or match[3] not in _PERIODS or not int(match[1]) or not float(match[2] or 1):
            raise InvalidOption(
                f"rate_limit must be a count above 0 and a period, like '10/s', '100/min', '5/hour' or "
                f"'20/10s', not {text!r}."
            )
        return cls(int(match[1]), float(match[2] or 1) * _PERIODS[match[3]])


# Each keyword below is annotated with its check, which takes the keyword and the value, and returns what is kept.

_positive_seconds = partial(checks.seconds, positive=True)


def _expiry(key: str, value: Any) -> float:
    return checks.moment(key, value) if isinstance(value, datetime) else _positive_seconds(key, value)


def _priority(key: str, value: Any) -> int:
    return checks.count(f"{key} (1 is the most urgent)", value, least=1, most=MAX_PRIORITY)


def _aliases(key: str, value: Any) -> tuple[str, ...]:
    return tuple(checks.name("An alias", alias) for alias in _one_or_many(value))


def _backoff(key: str, value: Any) -> Backoff:
    if not isinstance(value, Backoff):
        raise InvalidOption(
            f"{key} must be Backoff.none(), Backoff.fixed(delay) or Backoff.exponential(delay), not {value!r}."
        )
    return value


def _exception_classes(key: str, value: Any) -> tuple[type[BaseException], ...]:
    kinds = _one_or_many(value)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidOption(f"{key} must be an exception class or a tuple of them, not {value!r}.")
    return kinds


class Enqueuable(Protocol):
    """A task, or a call of one."""

    @property
    def delay(self) -> Callable[..., object]: ...


def _handler(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return checks.name(key, value)
    if not hasattr(value, "delay"):
        raise InvalidOption(f"{key} takes a task, a task's name or a call such as cleanup.s(...), not {value!r}.")
    return value


def _executor(key: str, value: Any) -> str:
    executors = ("async", "thread", "process")
    if (executor := str(value).strip().lower()) not in executors:
        hint = did_you_mean(executor, executors)
        raise InvalidOption(f"{key} must be 'async', 'thread' or 'process', not {value!r}.{hint}")
    return executor


def _mapping(kind: type, key: str, value: Any) -> Any:
    try:
        mapping: Any = msgspec.convert(value, kind)
        codec.encode(mapping)
    except msgspec.ValidationError as error:
        raise InvalidOption(f"{key} must be a mapping with string keys: {error}.") from None
    except codec.CodecError as error:
        raise InvalidOption(f"{key} cannot be stored: {error}.") from None
    return mapping


def _one_or_many(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


class TaskKeywords(TypedDict, total=False):
    name: Annotated[str | None, checks.name]
    queue: Annotated[str | None, lambda _, value: checks.queue_name(value)]
    retries: Annotated[int, checks.count]
    retry_on: Annotated[type[BaseException] | Sequence[type[BaseException]], _exception_classes]
    backoff: Annotated[Backoff | None, _backoff]
    time_limit: Annotated[Duration | None, _positive_seconds]
    soft_time_limit: Annotated[Duration | None, _positive_seconds]
    rate_limit: Annotated[str | None, lambda _, value: Rate.parse(value)]
    max_concurrency: Annotated[int | None, partial(checks.count, least=1)]
    limit_key: Annotated[str | None, checked_path]
    limit_group: Annotated[str | None, checks.name]
    fair_key: Annotated[str | None, checked_path]
    order_key: Annotated[str | None, checked_path]
    executor: Annotated[Literal["async", "thread", "process"] | None, _executor]
    durable: Annotated[bool, checks.flag]
    store_result: Annotated[bool, checks.flag]
    raw: Annotated[bool, checks.flag]
    aliases: Annotated[Sequence[str], _aliases]
    on_error: Annotated[Enqueuable | str | None, _handler]


class CallKeywords(TypedDict, total=False):
    """The keywords of `using()`. A new one needs a line here and a field in `CallOptions`.

    If `Options` has a field of the same name, the value is stored with the job.
    """

    queue: Annotated[str | None, lambda _, value: checks.queue_name(value)]
    countdown: Annotated[Duration | None, checks.seconds]
    eta: Annotated[datetime | None, checks.moment]
    expires: Annotated[Duration | datetime | None, _expiry]
    priority: Annotated[int | None, _priority]
    lifo: Annotated[bool, checks.flag]
    id: Annotated[str | None, lambda _, value: checks.job_id(value)]
    numbered: Annotated[bool, checks.flag]
    dedupe_key: Annotated[str | None, checks.name]
    dedupe_window: Annotated[Duration | None, _positive_seconds]
    debounce: Annotated[Duration | None, _positive_seconds]
    debounce_max: Annotated[Duration | None, _positive_seconds]
    fair_key: Annotated[object, checked_key]
    order_key: Annotated[object, checked_key]
    retries: Annotated[int | None, checks.count]
    backoff: Annotated[Backoff | None, _backoff]
    time_limit: Annotated[Duration | None, _positive_seconds]
    headers: Annotated[Mapping[str, str] | None, partial(_mapping, dict[str, str])]
    bull: Annotated[Mapping[str, Any] | None, partial(_mapping, dict[str, Any])]
    #: It is checked at each call instead, when it is known whether it is open and whether the call is async.
    connection: Annotated[object, lambda _, value: value]


_TASK_CHECKS = {key: get_args(hint)[1] for key, hint in TaskKeywords.__annotations__.items()}
_CALL_CHECKS = {key: get_args(hint)[1] for key, hint in CallKeywords.__annotations__.items()}


def _checked(checks_by_key: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options as their checks return them. None is not checked, since it clears an option."""
    return {key: None if value is None else checks_by_key[key](key, value) for key, value in given.items()}


_FOR_CALLS = {key: f" Give it for a call, as in task.using({key}=...)." for key in CallKeywords.__annotations__}
_FOR_TASKS = {key: f" Give it to the task, as in @app.task({key}=...)." for key in TaskKeywords.__annotations__}


class TaskOptions(msgspec.Struct, frozen=True):
    name: str | None = None
    queue: str | None = None
    retries: int = 0
    retry_on: tuple[type[BaseException], ...] = (Exception,)
    backoff: Backoff = DEFAULT_BACKOFF
    time_limit: float | None = None
    soft_time_limit: float | None = None
    rate_limit: Rate | None = None
    max_concurrency: int | None = None
    limit_key: str | None = None
    limit_group: str | None = None
    fair_key: str | None = None
    order_key: str | None = None
    executor: str | None = None
    durable: bool = False
    store_result: bool = True
    raw: bool = False
    aliases: tuple[str, ...] = ()
    on_error: object = None

    @classmethod
    def checked(cls, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """The given options over the app's defaults. None clears a default."""
        checks.keywords("@app.task", given, TaskKeywords.__annotations__, _FOR_CALLS, celery="task option")
        merged = _checked(_TASK_CHECKS, {**(defaults or {}), **given})
        options = cls(**{key: value for key, value in merged.items() if value is not None})
        if options.soft_time_limit and options.time_limit and options.soft_time_limit >= options.time_limit:
            if "soft_time_limit" not in given:
                # The soft limit is only the app's default, and the task's own time_limit comes first, so it is dropped.
                return cls.checked({**given, "soft_time_limit": None}, defaults)
            source = "" if "time_limit" in given else f" The app's task_defaults set that to {options.time_limit:g} s."
            raise InvalidOption(f"soft_time_limit must be shorter than time_limit, or it is never reached.{source}")
        if (options.limit_key or options.limit_group) and not options.is_limited:
            option = "limit_key" if options.limit_key else "limit_group"
            raise InvalidOption(f"{option} needs a limit to apply to: add rate_limit or max_concurrency.")
        return options

    @property
    def is_limited(self) -> bool:
        return self.rate_limit is not None or self.max_concurrency is not None


def checked_task_defaults(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidOption(f"task_defaults must be a dict of task options, such as {{'retries': 3}}, not {given!r}.")
    checks.keywords("task_defaults", given, TaskKeywords.__annotations__, celery="task option")
    for key in ("name", "aliases"):
        if key in given:
            raise InvalidOption(
                f"task_defaults cannot hold {key}, since no two tasks can share one. Give it to the task."
            )
    if TaskOptions.checked(given).executor in ("async", "thread"):
        raise InvalidOption(
            "task_defaults takes only executor='process'. Any other follows from whether a task is async."
        )
    return dict(given)


class CallOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    queue: str | None = None
    countdown: float | None = None
    eta: float | None = None
    expires_in: float | None = None
    expires_at: float | None = None
    priority: int | None = None
    lifo: bool | None = None
    id: str | None = None
    numbered: bool | None = None
    dedupe_key: str | None = None
    dedupe_window: float | None = None
    debounce: float | None = None
    debounce_max: float | None = None
    fair_key: str | None = None
    order_key: str | None = None
    retries: int | None = None
    backoff: Backoff | None = None
    time_limit: float | None = None
    headers: dict[str, str] | None = None
    bull: dict[str, Any] | None = None
    connection: object = None
    #: Set by a signature's `on_error`, and not by a keyword.
    on_error: str | None = None

    def updated(self, where: str, given: Mapping[str, Any]) -> Self:
        """These options, with the given ones checked and replacing them. None clears an option.

        `where` names the call in error messages.
        """
        checks.keywords(where, given, CallKeywords.__annotations__, _FOR_TASKS, celery="call option")
        changes = _checked(_CALL_CHECKS, given)
        if "expires" in changes:
            expires, absolute = changes.pop("expires"), isinstance(given["expires"], datetime)
            changes.update(expires_at=expires if absolute else None, expires_in=None if absolute else expires)
        for one, other in (("countdown", "eta"), ("id", "numbered")):
            if one not in given and other not in given:
                continue
            chosen = [key for key in (one, other) if given.get(key) is not None and given[key] is not False]
            if len(chosen) == 2:
                raise InvalidOption(f"Give {one} or {other}, not both.")
            if chosen:
                changes[other if chosen == [one] else one] = None
        options = msgspec.structs.replace(self, **changes)
        if options.dedupe_window is not None and options.dedupe_key is None:
            raise InvalidOption("dedupe_window needs a dedupe_key.")
        if options.debounce or options.debounce_max:
            options._check_debounce()
        return options

    def _check_debounce(self) -> None:
        if self.debounce is None:
            raise InvalidOption("debounce_max needs debounce, the time to wait after each call.")
        if self.dedupe_key is None:
            raise InvalidOption("debounce needs a dedupe_key, which says which calls belong together.")
        if self.debounce_max is not None and self.debounce_max < self.debounce:
            raise InvalidOption(
                f"debounce_max ({self.debounce_max:g} s) must be at least debounce ({self.debounce:g} s)."
            )
        for given, name, reason in (
            (self.countdown or self.eta, "countdown or eta", "debounce sets the start itself"),
            (self.expires_in or self.expires_at, "expires", "the latest call could then go without a run"),
            (self.id, "id", "a call made once that job has started needs another"),
            (self.dedupe_window, "dedupe_window", "a call made once the job has started is never dropped"),
        ):
            if given:
                raise InvalidOption(f"debounce cannot go with {name}, since {reason}. Remove one of them.")
