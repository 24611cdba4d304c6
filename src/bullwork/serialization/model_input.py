"""Writes a pydantic model as the input that would make it, for models whose own output does not."""

from __future__ import annotations

from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Literal, get_origin


def as_input(model: Any) -> Any:
    """Each field under the name that validation reads. Serializers, their aliases and exclusions play no part."""
    if is_root(type(model)):
        return model.root
    data: dict[str, Any] = {}
    for name, field in type(model).model_fields.items():
        if name in vars(model) and not _can_be_left_out(model, name, field):
            _put(data, _path(type(model), name), vars(model)[name])
    return data | (model.model_extra or {})


def from_input(kind: Any, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields, by name, and the extras of what `as_input` wrote."""
    if is_root(kind):
        return {"root": data}, {}
    fields, paths = {}, {name: _path(kind, name) for name in kind.model_fields}
    for name, path in paths.items():
        with suppress(LookupError):
            fields[name] = reduce(getitem, path, data)
    taken = {path[0] for path in paths.values()}
    return fields, {name: value for name, value in dict(data).items() if name not in taken}


def is_root(kind: type) -> bool:
    from pydantic import RootModel

    return issubclass(kind, RootModel)


def _can_be_left_out(model: Any, name: str, field: Any) -> bool:
    """A default need not be valid input. But a factory's value is the sender's own, and a literal may be a tag."""
    is_default = name not in model.model_fields_set and (vars(model)[name] == field.default) is True
    return is_default and get_origin(field.annotation) is not Literal


def _path(kind: Any, name: str) -> list[Any]:
    alias = kind.model_config.get("validate_by_alias", True) and kind.model_fields[name].validation_alias
    alias = getattr(alias, "choices", [alias])[0]
    return [alias] if isinstance(alias, str) else list(getattr(alias, "path", [name]))


def _put(container: Any, path: list[Any], value: Any) -> None:
    step, *further = path
    if isinstance(container, list):
        container += [None] * (max(step + 1, -step) - len(container))
    if not further:
        container[step] = value
        return
    inner = container[step] if isinstance(container, list) else container.get(step)
    # A copy, since it may be the value of another field.
    container[step] = list(inner or ()) if isinstance(further[0], int) else dict(inner or ())
    _put(container[step], further, value)
