"""Compiles what users build to the nodes of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.workflow import result_types
from bullwork.workflow.arguments import ResultSlot
from bullwork.workflow.nodes import START, Call, Node, Ranges


class Ends(NamedTuple):
    """The nodes at which a part starts, and the one that gives its result."""

    heads: list[str]
    tail: str
    #: A task whose result is part of the tail's, but is not stored.
    unstored: str | None
    sources: frozenset[result_types.Source]


class Plannable(Protocol):
    #: How many steps it has.
    size: int

    def add_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends: ...


class Step(Protocol):
    task: BoundTask[..., Any]
    takes_previous: bool

    def data(self) -> bytes: ...
    def data_after_previous(self) -> tuple[bytes, ResultSlot]: ...


class Plan:
    def __init__(self, flow: Plannable) -> None:
        self.nodes: dict[str, Node] = {}
        self.steps = self.joins = 0
        self.calls: dict[BoundTask[..., Any], Call] = {}
        self._checked: set[object] = set()
        ends = flow.add_to(self, None, ())
        self.nodes[START] = Node(next=ends.heads)
        self.result, self.unstored = ends.tail, ends.unstored
        self.tasks = list(dict.fromkeys(call.task for call in self.calls.values()))

    def add_step(self, signature: Step, previous: Ends | None, blocks: Ranges) -> Ends:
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
                node.data, node.result_slot = signature.data_after_previous()
                if (pair := (previous.sources, task.function)) not in self._checked:
                    result_types.check(previous.sources, task)
                    self._checked.add(pair)
        except InvalidArguments as error:
            raise InvalidArguments(f"Nothing was started: see step {key}, {signature!r}. {error}") from None
        self.steps += 1
        source = result_types.Source(task.name, task.function)
        return Ends([key], key, None if task.options.store_result else task.name, frozenset([source]))

    def add_chain(self, parts: Sequence[Plannable], previous: Ends | None, blocks: Ranges) -> Ends:
        end, heads = self.steps + sum(part.size for part in parts), None
        for part in parts:
            following = self.steps + part.size
            ends = part.add_to(self, previous, (*blocks, (following, end)) if following < end else blocks)
            if heads is None or previous is None:
                heads = ends.heads
            else:
                self.nodes[previous.tail].next = ends.heads
            previous = ends
        assert heads is not None and previous is not None
        return previous._replace(heads=heads)

    def add_group(self, parts: Sequence[Plannable], previous: Ends | None, blocks: Ranges) -> Ends:
        key, members, heads, unstored = f"j{self.joins}", [], [], None
        self.joins += 1
        into = (key, len(parts))
        sources: set[result_types.Source] = set()
        for part in parts:
            ends = part.add_to(self, previous, blocks)
            self.nodes[ends.tail].into = into
            members.append(ends.tail)
            heads += ends.heads
            unstored = unstored or ends.unstored
            sources |= ends.sources
        self.nodes[key] = Node(members=members)
        listed = frozenset(source._replace(depth=source.depth + 1) for source in sources)
        # The join of an empty group is complete as soon as it is reached.
        return Ends(heads or [key], key, unstored, listed)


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
