"""`on_error` handlers, in the form in which a job or a workflow carries them, so that any process can enqueue them."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from bullwork.client.producer import Route
from bullwork.client.runtime import Runtime
from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments, InvalidOption, did_you_mean
from bullwork.model.message import Message
from bullwork.workflow import result_types
from bullwork.workflow.arguments import ResultSlot, after_previous
from bullwork.workflow.nodes import Node
from bullwork.workflow.plan import Step, call_of, with_keys

# The limit is low because each job carries its handlers, and on RabbitMQ they go in a message's header.
_MOST_BYTES = 32 * 1024


class Handlers(msgspec.Struct, frozen=True, omit_defaults=True):
    v: int
    #: From `part.on_error()`.
    given: tuple[Node, ...] = ()
    #: From the task's `on_error` option. None if the sender knew of none, and whoever ends the job then adds it.
    own: tuple[Node, ...] | None = None


_NONE = Handlers(v=1)


@lru_cache(maxsize=256)
def read(text: str | None) -> Handlers:
    return msgspec.json.decode(text, type=Handlers) if text else _NONE


def with_given(text: str | None, app: Runtime | None, handler: object) -> str:
    """Adds a handler to those that a part has."""
    before = read(text)
    return _written(replace(before, given=(*before.given, _node_of(app, handler, ()))))


def with_own(text: str | None, task: BoundTask[..., Any], handled: Sequence[str] = ()) -> str | None:
    """Adds the task's own handler. `handled` names the tasks whose failures lead here, so that a cycle can be cut."""
    if task.options.on_error is None or (before := read(text)).own is not None:
        return text
    handled = (*handled, task.name)
    is_circle = checked(task.app, task.options.on_error)[0].name in handled
    return _written(replace(before, own=() if is_circle else (_node_of(task.app, task.options.on_error, handled),)))


def not_carried(app: Runtime, message: Message) -> str | None:
    """The handler of the job's task, if the job came without it: from Node, by name, or before a deploy added it."""
    task = app.tasks.get(message.task)
    if not isinstance(task, BoundTask) or task.options.on_error is None:
        return None
    try:
        return with_own(None, task) if read(message.options.on_error).own is None else None
    except msgspec.DecodeError:
        return with_own(None, task)


def checked(app: Runtime | None, handler: object) -> tuple[BoundTask[..., Any], bytes, ResultSlot | None]:
    """The handler's task, its data, and where in that the failure goes."""
    if isinstance(handler, str) and app is not None:
        if handler not in app.tasks:
            app.import_tasks()
        if handler not in app.tasks:
            raise InvalidOption(f"on_error names no task of this app: {handler!r}.{did_you_mean(handler, app.tasks)}")
        handler = app.tasks[handler]
    if not isinstance(handler, BoundTask | Step):
        raise InvalidOption(
            f"on_error takes a task, or one call such as cleanup.s(...), not {reprlib.repr(handler)}. "
            "To run a workflow, start it from that task."
        )
    task = handler if isinstance(handler, BoundTask) else handler.task
    if task.app is not (app or task.app):
        raise InvalidOption(f"on_error takes a task of the same App, but {task.name} has another.")
    if isinstance(handler, Step) and not handler.takes_previous:
        return task, handler.data(), None
    try:
        data, slot = after_previous(task, (), {}) if isinstance(handler, BoundTask) else handler.data_after_previous()
        result_types.check([result_types.FAILURES], task)
    except InvalidArguments as error:
        raise InvalidArguments(f"An on_error handler is given a Failure as the previous result. {error}") from None
    return task, data, slot


def _node_of(app: Runtime | None, handler: object, handled: Sequence[str]) -> Node:
    task, data, slot = checked(app, handler)
    options = replace(task.call_options, on_error=with_own(task.call_options.on_error, task, handled))
    route, node = Route(task.app, task.name, task, options), Node(None, data, slot)
    step = handler if isinstance(handler, Step) else None
    node.call = with_keys(call_of(task, route, "An on_error handler"), route, step, node)
    return node


def _written(handlers: Handlers) -> str:
    if len(text := msgspec.json.encode(handlers)) > _MOST_BYTES:
        raise InvalidArguments("The on_error handlers of one call or part take over 32 KiB. Give them references.")
    return text.decode()
