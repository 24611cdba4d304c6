"""What workflows are built from. Building does no I/O, and a part can be used any number of times."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from bullwork.client import connections
from bullwork.client.job import Job
from bullwork.client.runtime import Runtime
from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments, InvalidOption
from bullwork.model.context import recording_journal
from bullwork.model.failure import Failure
from bullwork.model.options import CallKeywords
from bullwork.support import celery_names, checks
from bullwork.support.bridge import run_blocking
from bullwork.workflow import handlers, store
from bullwork.workflow.arguments import ResultSlot, after_previous
from bullwork.workflow.handle import EmptyWorkflow, Workflow
from bullwork.workflow.in_transaction import start_in
from bullwork.workflow.nodes import Ranges
from bullwork.workflow.plan import Ends, Plan
from bullwork.workflow.starting import start

R = TypeVar("R", covariant=True)
T = TypeVar("T")

MAX_STEPS = 1_000_000
MAX_NESTING = 64


@celery_names.explain_attributes("workflow part")
class Part(Generic[R]):
    """A call, a chain or a group, whose result is an R."""

    __slots__ = ()
    #: None if the part has no steps.
    app: Runtime | None
    size = 1
    depth = 0

    def __or__(self, following: Part[T]) -> Flow[T]:
        return Chain((self, following))

    def on_error(self, handler: Signature[Any] | BoundTask[..., Any]) -> Self:
        """The same part, with a job to enqueue if it does not succeed. That job's first argument is a `Failure`."""
        raise NotImplementedError

    def add_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        raise NotImplementedError


class Signature(Part[R]):
    """A call of a task to run later, as `task.s(...)` and `task.si(...)` return it."""

    __slots__ = ("_after_previous", "_args", "_complete", "_kwargs", "app", "takes_previous", "task")
    app: Runtime

    def __init__(
        self, task: BoundTask[..., R], args: Sequence[Any], kwargs: Mapping[str, Any], *, takes_previous: bool
    ) -> None:
        self.task, self.app, self.takes_previous = task, task.app, takes_previous
        self._args, self._kwargs = args, kwargs
        self._complete: bytes | None = None
        self._after_previous: tuple[bytes, ResultSlot] | None = None
        # It is not known yet whether a previous result will come first, so the arguments may fit either way. Both
        # forms are encoded now, so that changing an argument afterwards does not change the call.
        parameters, given = task.parameters, len(args) + len(kwargs)
        has_room, problems = given < len(parameters.names), []
        # Building the error for a call that plainly lacks an argument would cost more than all the rest.
        if not (takes_previous and given < len(parameters.interface.required)):
            try:
                self._complete = self.data()
            except InvalidArguments as error:
                problems.append(error)
        if takes_previous and (problems or has_room or parameters.interface.rest):
            try:
                self._after_previous = self.data_after_previous()
            except InvalidArguments as error:
                problems.append(error)
        if not (self._complete or self._after_previous):
            raise problems[-1 if has_room else 0]

    def __repr__(self) -> str:
        shown = [*map(reprlib.repr, self._args), *(f"{k}={reprlib.repr(v)}" for k, v in self._kwargs.items())]
        return f"{self.task.name}.{'s' if self.takes_previous else 'si'}({', '.join(shown)})"

    def using(self, **options: Unpack[CallKeywords]) -> Self:
        """The same call, with these options."""
        call = copy.copy(self)
        call.task = self.task.using(**options)
        return call

    def on_error(self, handler: Signature[Any] | BoundTask[..., Any]) -> Self:
        """Returns the same call, with a job to enqueue if it does not succeed."""
        call, options = self.using(), self.task.call_options
        call.task.call_options = replace(options, on_error=handlers.with_given(options.on_error, self.app, handler))
        return call

    def delay(self) -> Job[R]:
        """Enqueues the call on its own, as an ordinary job."""
        return run_blocking(self.adelay())

    async def adelay(self) -> Job[R]:
        return (await self.task.route.enqueue((self.data(),)))[0]

    def add_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        return plan.add_step(self, previous, blocks)

    def data(self) -> bytes:
        """The job's data when no result comes before the arguments."""
        return self._complete or self.task.parameters.encode(self._args, self._kwargs)

    def data_after_previous(self) -> tuple[bytes, ResultSlot]:
        return self._after_previous or after_previous(self.task, self._args, self._kwargs)

    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return self._args, self._kwargs


class FlowKeywords(TypedDict, total=False):
    #: An id of your own. While the workflow is stored, starting it again under that id changes nothing.
    id: str | None
    #: The connection or session in whose transaction it starts.
    connection: object


class Flow(Part[R]):
    """A chain or a group, ready to be started or to be part of another."""

    #: These two are set by `using`.
    id: str | None = None
    connection: object = None
    _handlers: str | None = None

    def __init__(self, parts: Iterable[object]) -> None:
        self.parts: list[Part[Any]] = []
        self.app, self.size, self.depth = None, 0, 1
        for part in parts:
            if not isinstance(part, Part):
                raise _not_a_part(part)
            if part.app is not None and part.app is not (self.app or part.app):
                raise InvalidOption(f"All of a workflow's tasks must belong to one App, but {part!r} has another.")
            if isinstance(part, Flow) and part.id is not None:
                raise InvalidOption(f"id={part.id!r} names a whole workflow. Give it to the outermost chain or group.")
            if isinstance(part, Flow) and part.connection is not None:
                raise InvalidOption("connection= is for a whole workflow. Give it to the outermost chain or group.")
            self.app = self.app or part.app
            self.size += part.size
            self._add(part)
            if max(self.size, len(self.parts)) > MAX_STEPS:
                raise InvalidOption(f"A workflow can have at most {MAX_STEPS:,} steps. Give each step more to do.")
        if self.depth > MAX_NESTING:
            raise InvalidOption(f"Chains and groups can be nested at most {MAX_NESTING} levels deep.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} of {self.size:,} steps>"

    def using(self, **options: Unpack[FlowKeywords]) -> Self:
        """The same workflow, with these options for its start."""
        checks.keywords("A workflow's using()", options, FlowKeywords.__annotations__, celery="call option")
        flow, id = copy.copy(self), options.get("id", self.id)
        flow.connection = options.get("connection", self.connection)
        flow.id = None if id is None else checks.name("A workflow's id", checks.wanted_id(id))
        if flow.id and flow.id.startswith(store.PREFIXES):
            raise InvalidOption(f"A workflow's id cannot start as generated ones do, with {flow.id[:4]!r}.")
        return flow

    def on_error(self, handler: Signature[Any] | BoundTask[..., Any]) -> Self:
        """Returns the same workflow, with a job to enqueue if it does not succeed."""
        flow = copy.copy(self)
        flow._handlers = handlers.with_given(self._handlers, self.app, handler)
        return flow

    def delay(self) -> Workflow[R]:
        """Starts the workflow. When this returns, all of it is stored."""
        return run_blocking(self.adelay())

    async def adelay(self) -> Workflow[R]:
        if self.app is None:
            return EmptyWorkflow(_result_of_empty(self))
        plan = Plan(self)
        if transaction := await connections.join(self.app, self.connection):
            return await start_in(transaction, self.app, plan, self.id)
        if journal := recording_journal():
            starting = partial(self._start_once, self.app, plan)
            [id] = await journal.enqueue_once(plan.tasks[0], plan.step_calls(), starting)
            return Workflow(self.app, id)
        return await start(self.app, plan, name=self.id)

    async def _start_once(self, app: Runtime, plan: Plan, seed: str) -> list[str]:
        return [(await start(app, plan, store.new_id(app, seed), name=self.id, is_users_call=True)).id]

    def add_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        with plan.handled_by(self._handlers, self.size) if self._handlers else nullcontext():
            return self._add_parts_to(plan, previous, blocks)

    def _add_parts_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        raise NotImplementedError

    def _add(self, part: Part[Any]) -> None:
        self.parts.append(part)
        self.depth = max(self.depth, part.depth + 1)


class Chain(Flow[R]):
    def _add_parts_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        return plan.add_chain(self.parts, previous, blocks)

    def _add(self, part: Part[Any]) -> None:
        # Nested chains are flattened, so that a chain that is grown in a loop does not pass the limit on nesting.
        if isinstance(part, Chain) and not part._handlers:
            self.parts += part.parts
            self.depth = max(self.depth, part.depth)
        else:
            super()._add(part)


class Group(Flow[R]):
    def __init__(self, parts: Iterable[object], *, allow_failures: bool = False) -> None:
        self._allow_failures = checks.flag("allow_failures", allow_failures)
        super().__init__(parts)

    def _add_parts_to(self, plan: Plan, previous: Ends | None, blocks: Ranges) -> Ends:
        return plan.add_group(self.parts, previous, blocks, allow_failures=self._allow_failures)


@overload
def chain(parts: Iterable[Part[T]], /) -> Flow[T]: ...
@overload
def chain(*parts: *tuple[*tuple[Part[Any], ...], Part[T]]) -> Flow[T]: ...
def chain(*parts: Any) -> Flow[Any]:  # type: ignore[misc]
    """Runs the parts one after another, each with the result of the one before. Its result is the last one's."""
    flow: Flow[Any] = Chain(_spread(parts))
    if not flow.parts:
        raise InvalidOption("A chain needs at least one part.")
    return flow


@overload
def group(parts: Iterable[Part[T]], /, *, allow_failures: Literal[False] = False) -> Flow[list[T]]: ...
@overload
def group(*parts: Part[T], allow_failures: Literal[False] = False) -> Flow[list[T]]: ...
@overload
def group(parts: Iterable[Part[T]], /, *, allow_failures: bool) -> Flow[list[T | Failure]]: ...
@overload
def group(*parts: Part[T], allow_failures: bool) -> Flow[list[T | Failure]]: ...
def group(*parts: Any, allow_failures: bool = False) -> Flow[Any]:
    """Runs the parts side by side. Its result is the list of theirs, in the order given.

    With `allow_failures`, a part that does not succeed gives a `Failure` in its place, and the workflow goes on.
    """
    return Group(_spread(parts), allow_failures=allow_failures)


def chord(parts: Iterable[Part[Any]] | Flow[list[Any]], callback: Part[T]) -> Flow[T]:
    """Runs the parts side by side, and then the callback with the list of their results."""
    return Chain((parts if isinstance(parts, Group) else Group(_spread((parts,))), callback))


def _result_of_empty(flow: Any) -> list[Any]:
    return list(map(_result_of_empty, flow.parts)) if isinstance(flow, Group) else _result_of_empty(flow.parts[-1])


def _spread(given: Sequence[object]) -> Iterable[object]:
    if len(given) == 1 and isinstance(given[0], Iterable) and not isinstance(given[0], str | bytes):
        return given[0]
    return given


def _not_a_part(value: object) -> InvalidOption:
    if isinstance(value, BoundTask):
        fix = f"Write {value.function.__name__}.s(...)."
    elif isinstance(value, list | tuple):
        fix = "Wrap a list of calls in group(...)."
    else:
        fix = "Write task.s(...) where you would call task(...) or task.delay(...)."
    return InvalidOption(f"A workflow is made of calls, chains and groups, not {reprlib.repr(value)}. {fix}")
