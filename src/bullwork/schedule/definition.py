"""A schedule as a program gives it."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from bullwork.client.runtime import Runtime
from bullwork.client.serving import is_serving
from bullwork.errors import InvalidArguments, InvalidOption, did_you_mean
from bullwork.schedule.timing import Timing
from bullwork.support import checks
from bullwork.support.checks import Duration
from bullwork.workflow.parts import Flow, Signature
from bullwork.workflow.plan import Plan

log = logging.getLogger("bullwork")

_POLICIES = ("skip", "once", "all")
# Without a bound, missed="all" could answer a long outage with millions of jobs.
_DEFAULT_LATENESS_FOR_ALL = 86_400.0


class ScheduleKeywords(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    tz: str | tzinfo | None
    missed: Literal["skip", "once", "all"]
    max_lateness: Duration | None
    overlap: bool


class Definition(msgspec.Struct, frozen=True):
    """What is stored of a schedule. Workers whose definitions are equal share the firing of it."""

    timing: Timing
    missed: str
    max_lateness: float | None
    overlap: bool
    #: For a workflow, this is its first task.
    task: str
    #: None for a workflow.
    queue: str | None
    #: A digest of the call's arguments and options.
    digest: str


@dataclass(frozen=True)
class Schedule:
    name: str
    call: Signature[Any] | Flow[Any]
    definition: Definition


def checked(app: Runtime, name: str, call: object, options: Mapping[str, Any]) -> Schedule:
    name = checks.name("A schedule's name", name)
    try:
        return _checked(app, name, call, options)
    except (InvalidOption, InvalidArguments) as error:
        raise type(error)(f"Schedule {name!r}: {error}") from None


def declare(schedule: Schedule, declared: dict[str, Schedule], *, may_reach_worker: bool) -> Schedule:
    """`may_reach_worker` is whether a worker could learn of it even if a request or a job declares it."""
    name = schedule.name
    if name not in declared and is_serving():
        fix = "To make a schedule while the system runs, call app.save_schedule() with the same arguments."
        if not may_reach_worker:
            raise InvalidOption(f"Schedule {name!r} would never fire, since no worker runs this app.schedule(). {fix}")
        log.warning("Schedule %r fires only in workers that run this app.schedule() themselves. %s", name, fix)
    if declared.get(name, schedule).definition != schedule.definition:
        raise InvalidOption(f"There is already another schedule named {name!r}. Give each its own name.")
    declared[name] = schedule
    return schedule


def _checked(app: Runtime, name: str, call: object, options: Mapping[str, Any]) -> Schedule:
    checks.keywords("it", options, ScheduleKeywords.__annotations__)
    timing = Timing.checked(options.get("cron"), options.get("every"), options.get("tz"))
    missed = str(options.get("missed", "once")).strip().lower()
    if missed not in _POLICIES:
        hint = did_you_mean(missed, _POLICIES)
        raise InvalidOption(f"missed must be 'skip', 'once' or 'all', not {options['missed']!r}.{hint}")
    lateness = _DEFAULT_LATENESS_FOR_ALL if missed == "all" else None
    if options.get("max_lateness") is not None:
        lateness = checks.seconds("max_lateness", options["max_lateness"], positive=True)
    if not isinstance(call, Signature | Flow):
        raise InvalidOption(f"it needs a call such as task.s(...), or a workflow, not {call!r}.")
    if call.app is not app:
        raise InvalidOption("its call must be of this app's tasks.")
    if (call.task.call_options if isinstance(call, Signature) else call).connection is not None:
        raise InvalidOption("it outlives any transaction, so its call cannot have a connection. Remove connection=.")
    if isinstance(call, Signature):
        given = call.task.call_options
        is_for_one_job = bool(given.id or given.numbered or given.eta or given.expires_at)
        task, queue = call.task.name, call.task.route.queue
        call.task.route.messages([call.data()], [""])  # It raises if the arguments lack a key of the task.
        content: object = (_in_fixed_order(call.data()), given)
    else:
        plan = Plan(call)
        is_for_one_job = bool(call.id) or any(each.eta or each.options.expires_at for each in plan.calls.values())
        task, queue = plan.tasks[0], None
        content = {key: replace(node, data=_in_fixed_order(node.data)) for key, node in plan.nodes.items()}
    if is_for_one_job:
        raise InvalidOption(
            "id, numbered, eta and a fixed expiry each fit one job only. "
            "Remove them, or use countdown, or expires with a duration."
        )
    overlap = checks.flag("overlap", options.get("overlap", True))
    digest = hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest()[:16]
    return Schedule(name, call, Definition(timing, missed, lateness, overlap, task, queue, digest))


def _in_fixed_order(data: bytes) -> bytes:
    """Sorts the JSON's lists and keys. Each process writes a set in its own order, which must not count as an edit."""
    if data.startswith(b"["):
        items = msgspec.json.decode(data, type=list[Raw])
        return b"[%s]" % b",".join(sorted(_in_fixed_order(bytes(item)) for item in items))
    if data.startswith(b"{"):
        fields = msgspec.json.decode(data, type=dict[str, Raw])
        return msgspec.json.encode({name: Raw(_in_fixed_order(bytes(fields[name]))) for name in sorted(fields)})
    return data
