"""Bull's repeatable jobs: a chain in which whoever claims one occurrence adds the next, under a fixed id."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from bullwork.brokers.redis.bull import javascript, layout
from bullwork.brokers.redis.bull.cron import next_match
from bullwork.brokers.redis.bull.options import write_bull_options
from bullwork.brokers.redis.client.scripts import text
from bullwork.errors import InvalidOption
from bullwork.model.message import Message, Options

log = logging.getLogger("bullwork.worker")

_MADE_BY_PRODUCER = re.compile("[0-9a-f]{29}")
_LATEST = 2**48


def first_occurrence(messages: Sequence[Message]) -> dict[str, Any]:
    """For repeat.lua: starts the schedule that a call with Bull's `repeat` describes."""
    message, now = messages[0], int(messages[0].enqueued_at * 1000)
    options = message.options
    if len(messages) > 1:
        raise InvalidOption("Bull's repeat starts one schedule, so it cannot be used for several jobs at once.")
    if message.eta or options.expires_at or options.follow_up:
        raise InvalidOption(
            "A job with Bull's repeat cannot have countdown, eta or expires, or be part of a workflow. "
            "Use the repeat's startDate and endDate."
        )
    opts = msgspec.json.decode(write_bull_options(options, 0))
    repeat = opts["repeat"]
    repeat |= {name: _moment(repeat[name]) for name in ("startDate", "endDate") if name in repeat}
    if not _MADE_BY_PRODUCER.fullmatch(message.id):
        repeat["jobId"] = message.id
    key = repeat["key"] = _key(message.task, repeat)
    # An occurrence that Node adds inherits `opts` alone, and its result must expire like the others.
    opts["bullwork"] = layout.FORMAT_VERSION
    stem = f"repeat:{_md5(message.task + repeat.get('jobId', '') + ':' + _md5(key))}:"
    occurrence = _occurrence(message.task, message.data, opts, stem, now, now)
    if occurrence is None:
        raise InvalidOption("This repeat would never run: it has no time left before its endDate.")
    return occurrence


def next_occurrence(message: Message, stored: Sequence[Any], store_time: float) -> dict[str, Any] | None:
    """For repeat.lua: what follows a claimed job, given its fields as exchange.lua returns them."""
    try:
        opts = msgspec.json.decode(javascript.well_formed(stored[2] or b"{}"))
        if not opts.get("repeat"):
            return None
        stem, _, own_time = message.id.rpartition(":")
        now, previous = int(store_time * 1000), max(int(opts.get("prevMillis") or own_time), 0)
        occurrence = _occurrence(message.task, stored[1] or b"{}", opts, stem + ":", max(now, previous), now)
    except (ValueError, TypeError, AttributeError, KeyError, ArithmeticError, RecursionError) as error:
        log.error("The schedule of %s %s ends here, as its repeat cannot be read: %s.", message.task, message.id, error)
        return None
    return occurrence and occurrence | {"previous": previous, "again": bool(message.retries or message.requeues)}


def _occurrence(name: str, data: bytes, opts: dict[str, Any], stem: str, after: int, now: int) -> dict[str, Any] | None:
    repeat = opts["repeat"]
    count, due = int(repeat.get("count") or 0) + 1, _next_time(repeat, after, now)
    if due is None or (repeat.get("limit") is not None and count > float(repeat["limit"])):
        return None
    if not after < due < _LATEST:
        raise ValueError("its next time is out of range")
    id, delay = f"{stem}{due}", max(due - now, 0)
    opts = opts | {
        "repeat": repeat | {"count": count},
        "jobId": id,
        "delay": delay,
        "timestamp": now,
        "prevMillis": due,
    }
    fields = [
        "name", name, "data", text(data), "opts", msgspec.json.encode(opts).decode(), "timestamp", str(now),
        "delay", str(delay), "priority", str(opts.get("priority") or 0),
    ]  # fmt: skip
    if "bullwork" in opts:
        fields += ["bw", layout.marker(Options())]
    return {"key": str(repeat.get("key") or _key(name, repeat)), "stem": stem, "id": id, "due": due, "fields": fields}


def _next_time(repeat: dict[str, Any], after: int, now: int) -> int | None:
    end = _moment(repeat.get("endDate"))
    if end and now > end:
        return None
    if every := float(repeat.get("every") or 0):
        return int((after // every + 1) * every)
    due = next_match(repeat["cron"], repeat.get("tz"), max(after, _moment(repeat.get("startDate"))))
    return None if due and end and due > end else due


def _key(name: str, repeat: dict[str, Any]) -> str:
    timing = f"{repeat.get('tz') or ''}:{repeat['cron']}" if repeat.get("cron") else repeat["every"]
    return f"{name}:{repeat.get('jobId') or ''}:{_moment(repeat.get('endDate')) or ''}:{timing}"


def _moment(value: Any) -> int:
    """A date as Node stores it, in milliseconds; 0 for none."""
    if not isinstance(value, str):
        return int(value or 0)
    moment = datetime.fromisoformat(value)
    # JavaScript reads a bare date as UTC, and a time without an offset as local.
    return round((moment.replace(tzinfo=UTC) if len(value) == 10 else moment).timestamp() * 1000)


def _md5(content: str) -> str:
    return hashlib.md5(content.encode(), usedforsecurity=False).hexdigest()
