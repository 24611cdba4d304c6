"""Rebuilds a pydantic model whose validators refuse their own output, such as one that splits text into a list.

The sender's instance has been validated once, which is all that the direct call does. Only a note can ask for this,
and only for the classes that it names, so data from `send` or from Node is always validated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import msgspec

from bullwork.serialization import model_input, objects, pydantic_types

_may_skip: ContextVar[Callable[[str], bool] | None] = ContextVar("may_skip", default=None)


@contextmanager
def allowing(paths: list[str] | None) -> Iterator[list[str]]:
    """Inside this block, the classes at `paths` are built without validation if they fail it. None allows any class.

    It yields a list, which is filled with the paths of the classes for which that happened.
    """
    used: list[str] = []

    def may_skip(path: str) -> bool:
        if (paths is None or path in paths) and path not in used:
            used.append(path)
        return path in used

    token = _may_skip.set(may_skip)
    try:
        yield used
    finally:
        _may_skip.reset(token)


def validated(kind: Any, value: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """An instance of the model from plain JSON. `convert` does the same for any annotation."""
    try:
        return kind.model_validate_json(msgspec.json.encode(value))
    except Exception as error:  # Validators are users' code.
        may_skip = _may_skip.get()
        if may_skip is None or not may_skip(objects.class_path(kind)):
            if isinstance(error, ValueError | TypeError | RecursionError):
                raise
            raise ValueError(f"validating it raised {type(error).__name__}: {error}") from error
    if not hasattr(kind, "model_construct"):
        # It may be a pydantic dataclass, which is written by its fields' names and not by their aliases.
        return kind.model_validate_json(msgspec.json.encode(value), by_name=True)
    fields, extras = model_input.from_input(kind, value)
    for name, field in kind.model_fields.items():
        if field.is_required() and name not in fields:
            raise ValueError(f"{kind.__name__} lacks the required field {name!r}")
    for name, each in fields.items():
        # The sender compares the outcome, so a field that stays plain JSON is either put right or refused.
        with suppress(ValueError, TypeError, NameError, msgspec.DecodeError):
            fields[name] = convert(each, pydantic_types.adapted(kind.model_fields[name].annotation))
    model = kind.model_construct(*fields.values()) if model_input.is_root(kind) else kind.model_construct(**extras)
    vars(model).update(fields)
    model.model_fields_set.update(fields)
    return model
