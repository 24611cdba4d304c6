"""Writes a pydantic model so that validation reads it back, which its own dump does not always allow."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import Any, Literal, get_origin

_SCALARS = frozenset({str, int, float, bool, type(None)})
_SCALAR_ANNOTATIONS = tuple(_SCALARS)  # An annotation need not be hashable.
NO_DEFAULT = object()


def drop_unset(value: Any, dumped: Any) -> None:
    """Removes from a value's dump the unset fields that a reader would fill in the same, so that they stay unset."""
    kind: Any = type(value)
    if (fields := _fields_to_visit(kind)) is not None:
        if fields and fields[0][0] == "root" and is_root(kind):
            drop_unset(value.root, dumped)
        elif fields and type(dumped) is dict:
            state, given = value.__dict__, value.__pydantic_fields_set__
            for name, key, default in fields:
                if name not in given and _is_default(state.get(name), default):
                    dumped.pop(key, None)
                elif type(dumped.get(key)) not in _SCALARS:
                    drop_unset(state.get(name), dumped[key])
    elif type(dumped) is list and isinstance(value, (list, tuple)):
        for item, dumped_item in zip(value, dumped):  # noqa: B905
            if type(dumped_item) not in _SCALARS:
                drop_unset(item, dumped_item)
    elif type(dumped) is dict and isinstance(value, dict):
        drop_unset(list(value.values()), list(dumped.values()))


def as_input(model: Any) -> Any:
    """The model's fields, under the names that validation reads. Serializers and their aliases are not used."""
    if is_root(type(model)):
        return model.root
    data: dict[str, Any] = {}
    state, given = vars(model), model.model_fields_set
    for name, field in type(model).model_fields.items():
        if name in state and (name in given or not _is_default(state[name], constant_default(field))):
            _put(data, _path(type(model), name), state[name])
    return data | (model.model_extra or {})


def from_input(kind: Any, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The reverse of `as_input`. Returns the fields by name, and the extras."""
    if is_root(kind):
        return {"root": data}, {}
    fields, paths = {}, {name: _path(kind, name) for name in kind.model_fields}
    for name, path in paths.items():
        with suppress(LookupError):
            fields[name] = reduce(getitem, path, data)
    taken = {path[0] for path in paths.values()}
    return fields, {name: value for name, value in dict(data).items() if name not in taken}


def field_now_named(model: Any, name: str) -> str | None:
    """The present name of the field or extra that the sender called `name`, or None if it is gone.

    A renamed field is found if it has kept its old name as an alias.
    """
    fields = type(model).model_fields
    if name in fields or name in (model.model_extra or ()):
        return name
    for new_name, field in fields.items():
        if name in getattr(field.validation_alias, "choices", [field.validation_alias]):
            return str(new_name)
    return None


def is_root(kind: type) -> bool:
    from pydantic import RootModel

    return issubclass(kind, RootModel)


@lru_cache(maxsize=1024)
def _fields_to_visit(kind: Any) -> list[tuple[str, str, Any]] | None:
    """The name, the key in a dump and the default of each field that may be dropped, or may hold another model.

    Returns None for a class that is not a model.
    """
    if not hasattr(kind, "model_construct"):
        return None
    return [
        (name, field.serialization_alias or name, constant_default(field))
        for name, field in kind.model_fields.items()
        if not (field.is_required() and field.annotation in _SCALAR_ANNOTATIONS)
    ]


def constant_default(field: Any) -> Any:
    """The default that any reader would give the field, or NO_DEFAULT if the field must always be written.

    Most factories make a new value each time, and a literal may be the tag that says which class this is.
    """
    if field.default_factory in (list, dict, set):
        return field.default_factory()
    is_constant = not (field.is_required() or field.default_factory or get_origin(field.annotation) is Literal)
    return field.default if is_constant else NO_DEFAULT


def _is_default(value: Any, default: Any) -> bool:
    """Being unset is not enough to tell, since an unset field can have been changed in place."""
    return value is default or (value == default) is True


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
