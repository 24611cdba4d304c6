"""Messages and records as Bull's job hashes. Reading never raises on what another client stored."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from bullwork.brokers.redis.bull import javascript
from bullwork.brokers.redis.bull.options import (
    LONGEST_TIMEOUT,
    bull_backoff,
    read_bull_options,
    retention,
    write_bull_options,
)
from bullwork.brokers.redis.client.scripts import text
from bullwork.model.debounce import likeness
from bullwork.model.message import (
    NO_OPTIONS,
    ErrorInfo,
    FailedAttempt,
    Line,
    Message,
    Options,
    Reason,
    Record,
    State,
    Turn,
)
from bullwork.model.retry import Backoff
from bullwork.model.transitions import Delay, Finish, Hold, Outcome, Requeue

T = TypeVar("T")

FORMAT_VERSION = 1
UNNAMED = "__default__"
#: How many fields exchange.lua returns for each claimed job.
CLAIMED_FIELDS = 8
# The fields that claim.lua reads for every job, and those that it adds for a job that has run before, in its order.
_FIELDS = b"name data opts timestamp bw attemptsMade stalledCounter".split()
_PAST_FIELDS = b"bw:requeues bw:due stacktrace bw:attempts attempts backoff backoffDelay bw:wait".split()
# The fields `opts` and `bw` of a job without options.
_PLAIN = ("{}", f'{{"v":{FORMAT_VERSION}}}')
_OWN_VERSION = b'{"v":%d,' % FORMAT_VERSION


class _Version(msgspec.Struct):
    v: int


class _End(msgspec.Struct, omit_defaults=True):
    """The field `bw:end`: how a job came to be in `failed`."""

    type: str
    reason: Reason | None = None
    dead_letter: str | None = None
    traceback: str = ""
    #: True if `attemptsMade` counts the last attempt, which was not a retry.
    attempted: bool = False


class _Attempt(msgspec.Struct, array_like=True):
    """An item of `bw:attempts`. Node appends to `stacktrace` alone, so a checksum pairs the two."""

    checksum: int
    type: str
    message: str
    started_at: float | None
    finished_at: float | None
    worker: str | None


_encode = msgspec.json.Encoder().encode
_read_version = msgspec.json.Decoder(_Version).decode
_read_own = msgspec.json.Decoder(Options).decode
_read_line = msgspec.json.Decoder(Line).decode
_read_end = msgspec.json.Decoder(_End).decode
_read_attempts = msgspec.json.Decoder(list[_Attempt]).decode
_read_traces = msgspec.json.Decoder(list[str | None]).decode


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def marker(options: Options) -> str:
    """The field `bw`. It marks a job as ours, and holds the options that Bull's `opts` cannot say."""
    own = replace(
        options,
        max_retries=None,
        # `opts` has the nearest backoff that a Node worker knows, and the longest timeout that it can keep.
        backoff=options.backoff if options.backoff and options.backoff.kind == "exponential" else None,
        time_limit=options.time_limit if (options.time_limit or 0) * 1000 > LONGEST_TIMEOUT else None,
        priority=0,
        lifo=False,
        native=None,
        line=None,
    )
    fields = _json(own)[1:-1]
    # The line goes last, where holds.lua finds it without decoding the rest.
    line = f',"line":{line_name(options.line)}' if options.line else ""
    return f'{{"v":{FORMAT_VERSION}{fields and ","}{fields}{line}}}'


def line_name(line: Line) -> str:
    return _json(line)


def add_run(first: Message) -> dict[str, Any]:
    """A run for adding.lua, which has the fields that a series of similar jobs share. It lacks their ids and data."""
    options, timestamp = first.options, int(first.enqueued_at * 1000)
    delay = max(milliseconds(first.eta) - timestamp, 1) if first.eta else 0
    opts, own = _PLAIN if not delay and options == NO_OPTIONS else (write_bull_options(options, delay), marker(options))
    fields = [
        "name", first.task, "opts", opts, "timestamp", str(timestamp),
        "delay", str(delay), "priority", str(options.priority),
    ]  # fmt: skip
    run = {"fields": fields, "markers": [own], "priority": options.priority, "lifo": options.lifo}
    if delay:
        run["due"] = timestamp + delay
    if options.fair_key is not None:
        fields += ["bw:fair", options.fair_key]
        run["fair_key"] = options.fair_key
    if options.order_key is not None:
        fields += ["bw:order", options.order_key]
        run["order_key"] = options.order_key
    if options.key_rule:
        run["key_rule"] = options.key_rule
    debounce = options.native.get("debounce", {}) if options.native else {}
    if key := options.dedupe_key or debounce.get("id"):
        fields += ["deid", key]
        run.update(dedupe_key=key, dedupe_ttl=debounce.get("ttl", False))
        if options.dedupe_window:
            fields += ["bw:until", str(timestamp + milliseconds(options.dedupe_window))]
        if options.debounce_max:
            fields += ["bw:like", like := likeness(first.task, options)]
            run["debounce"] = like, milliseconds(options.debounce_max), opts
    return run


def other_outcome(base: str, outcome: Outcome) -> dict[str, Any]:
    """For exchange.lua: an outcome that is not stored in bulk."""
    message, state = outcome.message, outcome.state
    options = message.options
    packed: dict[str, Any] = {"base": base, "id": message.id, "token": message.token, "fields": []}
    if isinstance(outcome, Finish) and state is State.SUCCESS:
        value = outcome.value.decode()
        keep = {"keep_count": 0} if options.discard else retention(options, "removeOnComplete")
        ending = {"set": "completed", "text": value, "fields": ["returnvalue", value], **keep}
        return packed | {"ending": ending | {"follow_up": options.follow_up is not None}}
    attempted = bool(state is State.FAILURE and message.history and message.history[-1].error is outcome.error)
    packed["fields"] = _counters(message, attempted)
    if isinstance(outcome, Finish):
        ending = failed_ending(state, outcome.error, outcome.reason, outcome.dead_letter, attempted=attempted)
        ending.update(retention(options, "removeOnFail"), follow_up=options.follow_up is not None)
        return packed | {"ending": ending}
    if isinstance(outcome, Requeue):
        return packed | {"delay": 0, "front": outcome.front}
    assert isinstance(outcome, Delay)
    if outcome.seen is not None:
        packed["seen"] = outcome.seen
    return packed | {"delay": milliseconds(outcome.delay), "retry": state is State.RETRY, "front": False}


def hold_terms(hold: Hold) -> tuple[object, ...]:
    """For holds.lua."""
    message, old_place = hold.message, hold.old_place
    delay = hold.delay is not None and milliseconds(hold.delay)
    place = old_place is not None and str(old_place)
    # Counters are left out if they are all 0, since a job that has `attemptsMade` takes longer to claim.
    has_past = message.retries or message.requeues or message.history or message.wait is not None
    counters = _counters(message) if has_past else ()
    options = message.options
    has_keys = options.fair_key is not None or options.order_key is not None
    return hold.rule, hold.spacing * 1000, delay, place, options.expires_at or False, counters, has_keys


def read_turn(held: bytes, is_last: int) -> Turn:
    place, _, name = held.partition(b" ")
    return Turn(_read_line(name), int(place), bool(is_last))


def _counters(message: Message, attempted: bool = False) -> list[str]:
    # A durable wait resets the count of requeues, so 0 must be written then too.
    requeues = ["bw:requeues", str(message.requeues)] if message.requeues or message.wait else []
    wait = [] if message.wait is None else ["bw:wait", message.wait]
    return ["attemptsMade", str(message.retries + attempted), *_history_fields(message), *requeues, *wait]


def failed_ending(
    state: State,
    error: ErrorInfo | None,
    reason: Reason | None,
    dead_letter: str | None = None,
    *,
    attempted: bool = False,
) -> dict[str, Any]:
    error = error or ErrorInfo("Error", "")
    end = _End(error.type, reason, dead_letter, "" if attempted else error.traceback, attempted)
    ending = {
        "set": "failed",
        "text": error.message,
        "fields": ["failedReason", error.message, "bw:end", _json(end)],
    }
    if dead_letter is None:
        ending["index"] = "bw:revoked" if state is State.REVOKED else "bw:dropped"
    return ending


def _history_fields(message: Message) -> list[str]:
    if not message.history:
        return []
    limit = message.options.native and message.options.native.get("stackTraceLimit")
    history = message.history[-limit:] if isinstance(limit, int) and limit > 0 else message.history
    traces, attempts = [], []
    for each in history:
        error = each.error
        traces.append(error.traceback)
        checksum = _checksum(error.traceback)
        attempts.append(_Attempt(checksum, error.type, error.message, each.started_at, each.finished_at, each.worker))
    return ["failedReason", error.message, "stacktrace", _json(traces), "bw:attempts", _json(attempts)]


@functools.lru_cache(maxsize=256)
def read_options(opts: bytes | None, marker: bytes | None) -> tuple[Options, float]:
    """The options, and the delay that the job was added with."""
    try:
        options, delay = read_bull_options(opts or b"{}", ours=marker is not None)
        if marker is None:
            return options, delay
        if not marker.startswith(_OWN_VERSION) and (version := _read_version(marker).v) > FORMAT_VERSION:
            return Options(fault=f"it is in format {version}, from a newer bullwork. Upgrade, then replay it"), 0
        own = _read_own(marker)
    except (ValueError, OverflowError, RecursionError) as error:
        return Options(fault=f"its stored options cannot be read: {error}"), 0
    return replace(
        own,
        max_retries=options.max_retries,
        backoff=own.backoff or options.backoff,
        time_limit=own.time_limit or options.time_limit,
        priority=options.priority,
        lifo=options.lifo,
        native=options.native,
    ), delay


def read_message(queue: str, id: bytes, job: Sequence[Any], token: str) -> Message:
    """From the fields that exchange.lua returns for a claim."""
    options, delay = read_options(job[2], job[4])
    enqueued_at = _seconds(job[3])
    name = job[0].decode("utf-8", "replace") if job[0] else UNNAMED
    data = b"{}" if job[1] is None else job[1] if job[4] else javascript.well_formed(job[1])
    try:
        message = Message(id.decode(), name, queue, data, enqueued_at, options, token)
    except UnicodeDecodeError:
        # Such an id could be put in no event, limit or workflow.
        message = Message(
            text(id), name, queue, data, enqueued_at, replace(options, fault="its id is not UTF-8"), token
        )
    if delay:
        message.eta = enqueued_at + delay
    if job[7]:
        requeues, due, traces, attempts, old_attempts, old_backoff, old_delay, wait, revoked = job[7]
        message.wait = None if wait is None else wait.decode("utf-8", "replace")
        message.retries, message.redeliveries = int(_number(job[5])), int(_number(job[6]))
        message.requeues, message.revoked = int(_number(requeues)), bool(revoked)
        message.eta = _number(due) / 1000 or message.eta
        if traces:
            message.history = _read_history(traces, attempts)
        if old_attempts or old_backoff:
            message.options = _with_old_fields(options, old_attempts, old_backoff, old_delay)
    return message


def read_record(queue: str, stored: Sequence[Any]) -> Record:
    """From what read_job in states.lua returns."""
    id, state_name, pairs, due, is_dead = stored
    field, state = dict(zip(pairs[::2], pairs[1::2], strict=True)).get, State(state_name.decode())
    token, _, stalls = text(field(b"bw:by", b"")).partition("#")
    # parts/lease.lua explains `bw:by`. If our last claim no longer owns a started job, then Node has taken it.
    if state is State.STARTED and (token.startswith("-") or stalls != text(field(b"stalledCounter", b""))):
        token = ""
    is_revoked = state is State.STARTED and field(b"bw:revoke") == field(b"retriedOn", b"0")
    message = read_message(
        queue, id, [*map(field, _FIELDS), [*map(field, _PAST_FIELDS), is_revoked]], token.lstrip("-")
    )
    if due:
        message.eta = _number(due) / 1000 or None
    record = Record(message, state, progress=field(b"progress"))
    record.started_at = _number(field(b"processedOn")) / 1000 or None
    if state.is_final:
        record.finished_at = _number(field(b"finishedOn")) / 1000 or None
    if state is State.SUCCESS:
        value = field(b"returnvalue")
        record.value = b"null" if value in (None, b"", b"undefined") else javascript.well_formed(value)
    elif state.is_final:
        latest = message.history[-1].error if message.history else ErrorInfo("Error", "")
        text_of_error = field(b"failedReason", b"").decode("utf-8", "replace")
        # If Bull has retried the job and failed it again, `bw:end` describes the earlier ending.
        ours = _lenient(field(b"bw:end"), _read_end) if field(b"bw:ended", b"") == field(b"finishedOn") else None
        end = ours or _ended_by_node(latest, text_of_error, message.retries)
        traceback = latest.traceback if end.attempted else end.traceback
        record.error = ErrorInfo(end.type, text_of_error, traceback)
        record.reason = end.reason
        record.dead_letter = (end.dead_letter or "dead_letter") if is_dead else None
        message.retries = max(message.retries - end.attempted, 0)
    return record


def _ended_by_node(latest: ErrorInfo, failed_reason: str, failures: int) -> _End:
    if failed_reason == "job stalled more than allowable limit":
        return _End("TooManyRedeliveries", Reason.TOO_MANY_REDELIVERIES)
    return _End(latest.type, Reason.RETRIES_EXHAUSTED if failures > 1 else Reason.ERROR, attempted=failures > 0)


def _read_history(traces: bytes | None, attempts: bytes | None) -> tuple[FailedAttempt, ...]:
    ours = _lenient(attempts, _read_attempts) or []
    history: list[FailedAttempt] = []
    for trace in _lenient(traces, _read_traces) or ():
        trace = trace or ""
        checksum = _checksum(trace)
        for index, own in enumerate(ours):
            if own.checksum == checksum:
                del ours[index]
                error = ErrorInfo(own.type, own.message, trace)
                history.append(FailedAttempt(error, own.started_at, own.finished_at, own.worker))
                break
        else:
            # A JavaScript stack starts "TypeError: message".
            kind, colon, message = trace.partition("\n    at ")[0].partition(": ")
            named = colon and kind.isidentifier()
            history.append(FailedAttempt(ErrorInfo(kind if named else "Error", message or kind, trace)))
    return tuple(history)


def _with_old_fields(options: Options, attempts: bytes | None, kind: bytes | None, delay: bytes | None) -> Options:
    """Bull before 3, and its ports, keep attempts and backoff in fields of their own."""
    backoff = options.backoff
    if kind and kind in (b"fixed", b"exponential") and backoff == Backoff.none():
        backoff = bull_backoff(kind.decode(), _number(delay))
    return replace(options, max_retries=options.max_retries or max(int(_number(attempts)) - 1, 0), backoff=backoff)


def _number(field: bytes | None) -> float:
    if not field:
        return 0
    try:
        number = float(field)
    except ValueError:
        return 0
    return number if 0 < number < 1e19 else 0


@functools.lru_cache(maxsize=16)
def _seconds(timestamp: bytes | None) -> float:
    """Cached, since neighbouring jobs in a queue often have the same timestamp."""
    return _number(timestamp) / 1000


def _lenient(field: bytes | None, read: Callable[[bytes], T]) -> T | None:
    try:
        return read(javascript.well_formed(field)) if field else None
    except (ValueError, RecursionError):
        return None


def _checksum(trace: str) -> int:
    return zlib.crc32(trace.encode())


def _json(value: object) -> str:
    return _encode(value).decode()
