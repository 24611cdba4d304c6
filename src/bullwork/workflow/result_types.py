"""Refuses a workflow in which a result would silently reach the next step as another type.

A result travels as JSON, and only the annotation of the parameter that takes it can restore its type. So only a missing
annotation is refused. Any other mismatch is what the user asked for, or fails the step with its own message.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from msgspec import inspect as types

from bullwork.client.task import BoundTask
from bullwork.errors import InvalidArguments
from bullwork.model.failure import Failure
from bullwork.serialization import tagged
from bullwork.serialization.hints import RESULT, Hints

_SCALARS = (types.NoneType, types.BoolType, types.IntType, types.FloatType, types.StrType, types.LiteralType)


class Source(NamedTuple):
    """A task whose results are part of a node's."""

    task: str
    function: Callable[..., Any]
    #: How many groups' lists are around them.
    depth: int = 0


#: Stands for the failures that a group allows, or that a handler is given.
FAILURES = Source("", Failure)

#: Results that are known to fit a parameter. Reading the annotations again would be a third of a small start.
_fitting: set[tuple[Source, Hints, str]] = set()
_MOST_KEPT = 1024


def check(sources: Iterable[Source], task: BoundTask[..., Any]) -> None:
    interface = task.parameters.interface
    parameter = interface.positional[0] if interface.positional else str(interface.rest)
    hints = task.parameters.hints
    unchecked = [source for source in sources if (source, hints, parameter) not in _fitting]
    for source in sorted(unchecked, key=lambda each: (each.task, each.depth)):
        if source.function is Failure:
            if not _takes_failure(types.type_info(hints.usable.get(parameter, Any)), source.depth):
                wanted = f"{'list[' * source.depth}{'... | ' if source.depth else ''}Failure{']' * source.depth}"
                raise InvalidArguments(
                    f"{task.name} may be given a Failure, which its parameter {parameter!r} does not take. "
                    f"Annotate it as in `{parameter}: {wanted}`, or use .si(...)."
                )
            continue
        its_hints = Hints(source.function)
        returns, sent = its_hints.declared.get(RESULT, Any), _described(its_hints, RESULT)
        for _ in range(source.depth):
            sent = types.ListType(sent)
        if _is_changed(sent, _described(hints, parameter)):
            wanted = f"{'list[' * source.depth}{inspect.formatannotation(returns)}{']' * source.depth}"
            raise InvalidArguments(
                f"The result of {source.task} would reach {task.name} as plain JSON, and so not arrive equal. "
                f"Annotate its parameter {parameter!r} with the exact type, as in `{parameter}: {wanted}`, "
                "or use .si(...)."
                + (
                    f" Its annotation cannot be used: {hints.problems[parameter]}."
                    if parameter in hints.problems
                    else ""
                )
            )
        # An annotation may name something that is not defined yet, and the answer can then change. If that is so for
        # the receiving task, it gets new `Hints` and therefore a new key.
        if its_hints.is_final:
            if len(_fitting) >= _MOST_KEPT:
                _fitting.clear()
            _fitting.add((source, hints, parameter))


def _described(hints: Hints, name: str) -> types.Type:
    annotation = hints.declared.get(name, Any)
    try:
        # By way of get_type_hints, which strips Annotated at every level.
        return types.type_info(get_type_hints(SimpleNamespace(__annotations__={name: annotation}), {})[name])
    except TypeError:  # Only pydantic understands it, as with a union of its models.
        return types.type_info(hints.usable[name])


def _takes_failure(taken: types.Type, depth: int) -> bool:
    match taken:
        case types.Metadata():
            return _takes_failure(taken.type, depth)
        case types.UnionType():
            return any(_takes_failure(each, depth) for each in taken.types)
        case types.CollectionType() if depth:
            return _takes_failure(taken.item_type, depth - 1)
        case types.TupleType() if depth:
            return any(_takes_failure(each, depth - 1) for each in taken.item_types)
        case types.StructType() | types.CustomType() if tagged.takes(taken.cls, Failure):
            return not depth or isinstance(taken, types.CustomType)
    return _is_any(taken) or isinstance(taken, types.RawType)


def _is_changed(sent: types.Type, taken: types.Type) -> bool:
    if isinstance(sent, types.UnionType):
        return any(_is_changed(each, taken) for each in sent.types)
    if isinstance(taken, types.UnionType):
        return any(_is_changed(sent, each) for each in taken.types)
    if _is_any(taken):
        return not _is_plain(sent)
    if isinstance(sent, types.CollectionType) and isinstance(taken, types.CollectionType):
        return _is_changed(sent.item_type, taken.item_type)
    if isinstance(sent, types.TupleType) and isinstance(taken, types.CollectionType):
        return any(_is_changed(each, taken.item_type) for each in sent.item_types)
    if isinstance(sent, types.TupleType) and isinstance(taken, types.TupleType):
        return any(_is_changed(*pair) for pair in zip(sent.item_types, taken.item_types, strict=False))
    if isinstance(sent, types.DictType) and isinstance(taken, types.DictType):
        keys_become_text = _is_any(taken.key_type) and not _is_text(sent.key_type)
        return keys_become_text or _is_changed(sent.value_type, taken.value_type)
    if isinstance(sent, types.TypedDictType) and isinstance(taken, types.DictType):
        return _is_any(taken.value_type) and not _is_plain(sent)
    return False


def _is_plain(sent: types.Type, seen: frozenset[int] = frozenset()) -> bool:
    """Whether the values of this type equal what their JSON decodes to."""
    if isinstance(sent, types.UnionType):
        return all(_is_plain(each, seen) for each in sent.types)
    if isinstance(sent, types.ListType):
        return _is_plain(sent.item_type, seen)
    if isinstance(sent, types.DictType):
        return _is_text(sent.key_type) and _is_plain(sent.value_type, seen)
    if isinstance(sent, types.TypedDictType):
        # It may contain itself.
        return id(sent) in seen or all(_is_plain(field.type, seen | {id(sent)}) for field in sent.fields)
    if isinstance(sent, types.EnumType):
        return issubclass(sent.cls, str | int)
    return _is_any(sent) or isinstance(sent, (*_SCALARS, types.RawType))


def _is_text(key: types.Type) -> bool:
    if isinstance(key, types.LiteralType):
        return all(isinstance(value, str) for value in key.values)
    return (
        _is_any(key) or isinstance(key, types.StrType) or (isinstance(key, types.EnumType) and issubclass(key.cls, str))
    )


def _is_any(kind: types.Type) -> bool:
    return isinstance(kind, types.AnyType) or (isinstance(kind, types.CustomType) and kind.cls is object)
