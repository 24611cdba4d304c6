"""Compiles what users build to the nodes of a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from msgspec.structs import replace

from bullwork.client.producer import Route
from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.workflow import result_types
from bullwork.workflow.arguments import ResultSlot
from bullwork.workflow.nodes import START, Allowance, Call, Node, Ranges


class Ends(NamedTuple):
    """The nodes at which a part starts, and the one that gives its result."""

    heads: list[str]
    tail: str
    #: The name of a task with store_result=False whose result is part of the tail's, if there is one.
    unstored: str | None
    sources: frozenset[result_types.Source]


class Plannable(Protocol):
    #: How many steps it has.
    size: int

    def add_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends: ...


@runtime_checkable
class Step(Protocol):
    task: BoundTask[..., Any]
    takes_previous: bool

    def data(self) -> bytes: ...
    def data_after_previous(self) -> tuple[bytes, ResultSlot]: ...
    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]: ...


class Plan:
    """The nodes of one workflow. Each part adds itself, by calling `add_step`, `add_chain` or `add_group`.

    Those take the part before, as `previous`, and the steps that cannot run unless this part succeeds, as `blocks`.
    """

    def __init__(self, flow: Plannable) -> None:
        self.nodes: dict[str, Node] = {}
        self.steps = self.joins = self.handlers = 0
        self.allows_failures = False
        # The handlers and the failure-allowing group around the part that is being added.
        self._on_error: tuple[str, ...] = ()
        self._allowance: Allowance | None = None
        self.calls: dict[BoundTask[..., Any], Call] = {}
        self._checked: set[object] = set()
        ends = flow.add_to(self, None, ())
        self.nodes[START] = Node(next=ends.heads)
        self.result, self.unstored = ends.tail, ends.unstored
        self.tasks = list(dict.fromkeys(call.task for call in self.calls.values()))

    def step_calls(self) -> list[tuple[str, bytes]]:
        """Each step's task, and the arguments that it was given."""
        return [(node.call.task, node.data) for node in self.nodes.values() if node.call]

    def add_step(self, signature: Step, previous: Ends | None, blocks: Ranges) -> Ends:
        key, task = str(self.steps), signature.task
        if task not in self.calls:
            self.calls[task] = call_of(task, task.route, "A workflow's step")
        node = self.nodes[key] = Node(
            self.calls[task], blocks=blocks, on_error=self._on_error, allowance=self._allowance
        )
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
            if task.options.fair_key or task.options.order_key:
                node.call = with_keys(self.calls[task], task.route, signature, node)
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

    def add_group(
        self, parts: Sequence[Plannable], previous: Ends | None, blocks: Ranges, *, allow_failures: bool
    ) -> Ends:
        key, members, heads, unstored = f"j{self.joins}", [], [], None
        self.joins += 1
        into = (key, len(parts))
        sources = {result_types.FAILURES} if allow_failures else set()
        around = self._allowance
        self.allows_failures |= allow_failures
        for part in parts:
            if allow_failures:
                self._allowance = Allowance(*into, True, "", len(blocks), len(self._on_error))
            elif around:
                self._allowance = Allowance(*into, False, "", around.outer_blocks, around.outer_handlers)
            ends = part.add_to(self, previous, blocks)
            if self._allowance:
                self._allowance.member = ends.tail
            self.nodes[ends.tail].into = into
            members.append(ends.tail)
            heads += ends.heads
            unstored = unstored or ends.unstored
            sources |= ends.sources
        self._allowance = around
        self.nodes[key] = Node(members=members, allowance=around)
        listed = frozenset(source._replace(depth=source.depth + 1) for source in sources)
        # The join of an empty group is complete as soon as it is reached.
        return Ends(heads or [key], key, unstored, listed)

    @contextmanager
    def handled_by(self, handlers: str, size: int) -> Iterator[None]:
        """Attaches these `on_error` handlers to the chain or group of `size` steps that is added inside the block."""
        key, around = f"e{self.handlers}", self._on_error
        self.nodes[key] = Node(data=handlers.encode(), blocks=((self.steps, self.steps + size),))
        self.handlers, self._on_error = self.handlers + 1, (*around, key)
        yield
        self._on_error = around


def call_of(task: BoundTask[..., Any], route: Route, role: str) -> Call:
    """`role` names the call in error messages."""
    given = task.call_options
    for option in ("id", "numbered", "dedupe_key"):
        if getattr(given, option):
            raise InvalidOption(
                f"{role} cannot use {option}= (here on {task.name}): each is a job of its own, with an id that it is "
                "given. Remove the option. To start a whole chain or group only once, give it using(id=...)."
            )
    if given.connection is not None:
        raise InvalidOption(
            f"{role} cannot use connection= (here on {task.name}), since a worker may enqueue it later. "
            "Give using(connection=...) to the whole workflow, or to the call that has the handler."
        )
    [sample] = route.messages([b""], [""])
    options = replace(sample.options, expires_at=given.expires_at)
    return Call(task.name, sample.queue, options, given.countdown, given.eta, given.expires_in)


def with_keys(call: Call, route: Route, step: Step | None, node: Node) -> Call:
    """Adds the fair key and the order key to a call now, since the process that enqueues it may not know its task."""
    if (task := route.keyed) is None or not call.options.key_rule:
        return call
    if node.result_slot is None:
        arguments, awaited = task.parameters.decode(node.data), ""
    else:
        arguments = task.parameters.after_previous(*(step.arguments() if step else ((), {})))
        awaited = node.result_slot.parameter or task.parameters.names[0]
    return replace(call, options=route.with_keys(call.options, arguments, awaited))
