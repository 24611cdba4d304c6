"""A schedule's call, in a form that can be stored, and that a process can enqueue without knowing its tasks."""

from __future__ import annotations

from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from bullwork.model.options import CallOptions
from bullwork.workflow import nodes
from bullwork.workflow.parts import Flow, Signature
from bullwork.workflow.plan import Ends, Plan

#: The limit is low because the encoded call is part of an entry that each tick rewrites.
MAX_BYTES = 64 * 1024


class JobCall(msgspec.Struct, tag="job"):
    data: bytes
    #: The options from `using`. A process that knows the task applies them over the task's current options.
    given: CallOptions
    #: For a process that does not know the task, this is the job as the code that stored it would have made it.
    as_stored: nodes.Call


class FlowCall(msgspec.Struct, tag="flow"):
    """The parts of a `Plan` that a start needs. It adds itself to a new `Plan` as a single part."""

    nodes: dict[str, nodes.Node]
    steps: int
    joins: int
    handlers: int
    allows_failures: bool
    result: str
    unstored: str | None
    tasks: list[str]

    @property
    def size(self) -> int:
        return self.steps

    def plan(self) -> Plan:
        plan = Plan(self)  # type: ignore[arg-type]
        plan.tasks = self.tasks
        return plan

    def add_to(self, plan: Plan, previous: Ends | None, blocks: object) -> Ends:
        plan.nodes.update(self.nodes)
        plan.steps, plan.joins, plan.handlers = self.steps, self.joins, self.handlers
        plan.allows_failures = self.allows_failures
        return Ends(self.nodes[nodes.START].next or [], self.result, self.unstored, frozenset())


Call: TypeAlias = JobCall | FlowCall

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Call).decode


def call_of(part: Signature[Any] | Flow[Any]) -> Call:
    if isinstance(part, Flow):
        plan = Plan(part)
        return FlowCall(
            plan.nodes, plan.steps, plan.joins, plan.handlers, plan.allows_failures, plan.result, plan.unstored,
            plan.tasks,
        )  # fmt: skip
    given = part.task.call_options
    [sample] = part.task.route.messages([part.data()], [""])
    options, countdown = replace(sample.options, expires_at=None), given.countdown or given.debounce
    return JobCall(
        sample.data, given, nodes.Call(sample.task, sample.queue, options, countdown, None, given.expires_in)
    )
