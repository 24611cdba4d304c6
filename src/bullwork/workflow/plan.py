"""Compiles parts to a plain graph, in the form in which it is stored.

Steps are numbered in the order they were written, so all that follows a step is a few ranges of numbers.
A node's key is a step's number, `j<number>` for the join that ends a group, or `start`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.model.message import Message, Options
from bullwork.workflow import result_types
from bullwork.workflow.arguments import Opening
from bullwork.workflow.parts import Chain, Flow, Part, Signature

START = "start"

Ranges = tuple[tuple[int, int], ...]


class Call(msgspec.Struct, frozen=True, array_like=True):
    """All that is needed to make a step's job, in a process that has never heard of its task."""

    task: str
    queue: str
    options: Options
    countdown: float | None
    eta: float | None
    expires_in: float | None

    def options_at(self, now: float, workflow: str, inherited: Mapping[str, str]) -> Options:
        return replace(
            self.options,
            follow_up=workflow,
            # The job must outlast its run: its id is what stops a second release.
            discard=False,
            headers={**inherited, **(self.options.headers or {})} or None,
            expires_at=self.options.expires_at if self.expires_in is None else now + self.expires_in,
        )

    def message(self, id: str, data: bytes, now: float, options: Options) -> Message:
        eta = now + self.countdown if self.countdown else self.eta
        return Message(id, self.task, self.queue, data, now, options, "", eta if eta and eta > now else None)


class Node(msgspec.Struct, array_like=True, gc=False):
    """A node leads to `next` or `into`; the one that has neither gives the workflow's result."""

    call: Call | None = None
    data: bytes = b""
    opening: Opening | None = None
    #: The steps that cannot run unless this one succeeds.
    blocks: Ranges = ()
    #: Of a join.
    members: list[str] | None = None
    #: What starts with this node's result.
    next: list[str] | None = None
    #: The join that this node is a member of, and how many members that has.
    into: tuple[str, int] | None = None

    def passed_on(self, message: Message) -> dict[str, str]:
        """The headers of this step's job that are not the step's own."""
        own = (self.call.options.headers if self.call else None) or {}
        return {name: value for name, value in (message.options.headers or {}).items() if name not in own}


class _Ends(NamedTuple):
    heads: list[str]
    tail: str
    #: A task whose result is part of the tail's, but is not stored.
    unstored: str | None
    sources: frozenset[result_types.Source]


class Plan:
    def __init__(self, flow: Flow[Any]) -> None:
        self.nodes: dict[str, Node] = {}
        self.steps = self.joins = 0
        self.calls: dict[BoundTask[..., Any], Call] = {}
        self._checked: set[object] = set()
        ends = self._add(flow, None, ())
        self.nodes[START] = Node(next=ends.heads)
        self.result, self.unstored = ends.tail, ends.unstored
        self.queues = {call.queue for call in self.calls.values()}
        self.tasks = list(dict.fromkeys(call.task for call in self.calls.values()))

    def _add(self, part: Part[Any], previous: _Ends | None, blocks: Ranges) -> _Ends:
        if isinstance(part, Signature):
            return self._add_step(part, previous, blocks)
        assert isinstance(part, Flow)
        return (self._add_chain if isinstance(part, Chain) else self._add_group)(part, previous, blocks)

    def _add_step(self, signature: Signature[Any], previous: _Ends | None, blocks: Ranges) -> _Ends:
        key, task = str(self.steps), signature.task
        if task not in self.calls:
            self.calls[task] = _call_of(task)
        node = self.nodes[key] = Node(self.calls[task], blocks=blocks)
        try:
            if previous is None or not signature.takes_previous:
                node.data = signature.data()
            elif previous.unstored:
                raise InvalidArguments(
                    f"It takes the result of {previous.unstored}, which has store_result=False. "
                    "Remove that option, or use .si(...)."
                )
            else:
                node.data, node.opening = signature.data_after_previous()
                if (pair := (previous.sources, task.function)) not in self._checked:
                    result_types.check(previous.sources, task)
                    self._checked.add(pair)
        except InvalidArguments as error:
            raise InvalidArguments(f"Nothing was started: see step {key}, {signature!r}. {error}") from None
        self.steps += 1
        source = result_types.Source(task.name, task.function)
        return _Ends([key], key, None if task.options.store_result else task.name, frozenset([source]))

    def _add_chain(self, chain: Flow[Any], previous: _Ends | None, blocks: Ranges) -> _Ends:
        end, heads = self.steps + chain.size, None
        for part in chain.parts:
            following = self.steps + part.size
            ends = self._add(part, previous, (*blocks, (following, end)) if following < end else blocks)
            if heads is None or previous is None:
                heads = ends.heads
            else:
                self.nodes[previous.tail].next = ends.heads
            previous = ends
        assert heads is not None and previous is not None
        return previous._replace(heads=heads)

    def _add_group(self, group: Flow[Any], previous: _Ends | None, blocks: Ranges) -> _Ends:
        key, members, heads, unstored = f"j{self.joins}", [], [], None
        self.joins += 1
        into = (key, len(group.parts))
        sources: set[result_types.Source] = set()
        for part in group.parts:
            ends = self._add(part, previous, blocks)
            self.nodes[ends.tail].into = into
            members.append(ends.tail)
            heads += ends.heads
            unstored = unstored or ends.unstored
            sources |= ends.sources
        self.nodes[key] = Node(members=members)
        listed = frozenset(source._replace(depth=source.depth + 1) for source in sources)
        # The join of an empty group is complete as soon as it is reached.
        return _Ends(heads or [key], key, unstored, listed)


def _call_of(task: BoundTask[..., Any]) -> Call:
    given = task.call_options
    for option in ("id", "numbered", "dedupe_key"):
        if getattr(given, option):
            raise InvalidOption(
                f"A workflow's step cannot use {option}= (here on {task.name}): each step is a job of its own, "
                "with an id that the workflow gives it. Remove the option."
            )
    [sample] = task.route.messages([b""], [""])
    options = replace(sample.options, expires_at=given.expires_at)
    return Call(task.name, sample.queue, options, given.countdown, given.eta, given.expires_in)
