"""A workflow's graph, in the form in which it is stored.

Steps are numbered in the order they were written, so all that follows a step is a few ranges of numbers.
A node's key is a step's number, `j<number>` for the join that ends a group, or `start`.
A chain or a group that has `on_error` has a node `e<number>`, whose `data` is its handlers and `blocks` its steps.
"""

from __future__ import annotations

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from bullwork.model.message import Message, Options
from bullwork.workflow.arguments import ResultSlot

START = "start"

Ranges = tuple[tuple[int, int], ...]


class Call(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """All that is needed to make a step's job, in a process that has never heard of its task."""

    task: str
    queue: str
    options: Options
    countdown: float | None
    eta: float | None
    expires_in: float | None

    def options_at(self, now: float, workflow: str | None, inherited: Mapping[str, str]) -> Options:
        return replace(
            self.options,
            follow_up=workflow or self.options.follow_up,
            # The job must be kept after it has run, since its id is what stops the step from being released twice.
            discard=False,
            headers={**inherited, **(self.options.headers or {})} if inherited else self.options.headers or None,
            expires_at=self.options.expires_at if self.expires_in is None else now + self.expires_in,
        )

    def message(self, id: str, data: bytes, now: float, options: Options) -> Message:
        eta = now + self.countdown if self.countdown else self.eta
        return Message(id, self.task, self.queue, data, now, options, "", eta if eta and eta > now else None)


class Allowance(msgspec.Struct, array_like=True, gc=False):
    """Where a node's failure goes, at any depth inside a group that allows failures."""

    #: These describe the innermost group around the node: its join, its size, and whether it allows failures itself.
    join: str
    size: int
    is_allowed_there: bool
    #: The last node of the member that has this node. The failure takes the place of its result.
    member: str
    #: How many of the node's `blocks` and `on_error` lie outside the group that allows the failure.
    outer_blocks: int
    outer_handlers: int


class Node(msgspec.Struct, array_like=True, gc=False):
    """A node leads to `next` or `into`; the one that has neither gives the workflow's result."""

    call: Call | None = None
    data: bytes = b""
    result_slot: ResultSlot | None = None
    #: The steps that cannot run unless this one succeeds.
    blocks: Ranges = ()
    #: For a join, the last node of each member.
    members: list[str] | None = None
    #: The nodes that start with this node's result.
    next: list[str] | None = None
    #: The join that this node is a member of, and how many members that has.
    into: tuple[str, int] | None = None
    #: The nodes of the parts around this step that have handlers, outermost first.
    on_error: tuple[str, ...] = ()
    allowance: Allowance | None = None

    def data_with(self, previous: bytes) -> bytes:
        """The data of this step's job. Raises CodecError if it would be past a limit."""
        return self.result_slot.fill(self.data, previous) if self.result_slot else self.data

    def passed_on(self, message: Message) -> dict[str, str]:
        """The headers that this step's job inherited or got from middleware, which later steps carry too."""
        own = (self.call.options.headers if self.call else None) or {}
        return {name: value for name, value in (message.options.headers or {}).items() if name not in own}
