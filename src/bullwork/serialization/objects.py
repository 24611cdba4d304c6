"""Reads and sets the state of dataclasses, attrs classes, msgspec structs and pydantic models."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from enum import Enum
from functools import cache, cached_property, lru_cache
from typing import Any

import msgspec

from bullwork.support.modules import importable_name

_SCRIPTS = ("__main__", "__mp_main__")


def is_model(value: Any) -> bool:
    """True for a pydantic model, and for its class."""
    return hasattr(value, "model_validate_json")


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def _field_names(kind: Any) -> tuple[str, ...] | None:
    """The names of the fields. None unless the class is a dataclass, an attrs class, a struct or a model."""
    if issubclass(kind, Enum):  # It may also be a dataclass.
        return None
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if is_model(kind):
        return tuple(getattr(kind, "model_fields", ()))
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


field_names: Callable[[Any], tuple[str, ...] | None] = lru_cache(maxsize=1024)(_field_names)


def state(value: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The object's fields, which have these names, and its extras, private attributes and other attributes.

    Cached properties are left out, since the object can work them out again.
    """
    found: dict[str, Any] = getattr(value, "__dict__", {})
    if tuple(found) != names:
        found = {name: each for name, each in found.items() if not _is_cached(getattr(type(value), name, None))}
        found |= {name: getattr(value, name) for name in names if hasattr(value, name)}
    if getattr(value, "__pydantic_extra__", None) or getattr(value, "__pydantic_private__", None):
        return found | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return found


def can_gain(value: Any, name: str) -> bool:
    """Whether a note may add this attribute to the object. Doing so must not call a setter or hide a method."""
    on_class = inspect.getattr_static(type(value), name, None)
    return not name.startswith("__") and (inspect.ismemberdescriptor(on_class) or not hasattr(on_class, "__get__"))


def set_attribute(value: Any, name: str, new: Any) -> None:
    """Sets an attribute, even on a frozen object, without running any validator."""
    is_field = name in (field_names(type(value)) or ())
    if is_field and isinstance(value, msgspec.Struct):
        msgspec.structs.force_setattr(value, name, new)
    elif not is_field and is_model(value) and name in value.__private_attributes__:
        value.__pydantic_private__[name] = new
    elif not is_field and is_model(value) and value.model_extra is not None:
        value.model_extra[name] = new
    else:
        object.__setattr__(value, name, new)


def unparameterized(kind: type) -> type:
    """`Page` for `Page[int]`. Pydantic makes a class for the latter, but counts the instances of both as equal."""
    return getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind


def subclass_named(base: type, name: str) -> type | None:
    """Looks only in the base's own module, which every process that knows the base has loaded."""
    found = loaded_class(f"{base.__module__}:{name}")
    return found if found is not None and issubclass(found, base) else None


def class_path(kind: type) -> str:
    """The class as `module:name`. This is the same whether its module runs as a script or is imported."""
    module = _script_name(kind.__module__) if kind.__module__ in _SCRIPTS else kind.__module__
    return f"{module}:{kind.__qualname__}"


def loaded_class(path: str) -> type | None:
    """The class at a `class_path`, or None if it is not loaded.

    This imports nothing and runs no module's `__getattr__`, so a job's data cannot choose what code is loaded.
    """
    module, _, qualified = path.partition(":")
    found: Any = sys.modules.get(module)
    if found is None and module == _script_name("__main__"):
        found = sys.modules["__main__"]
    for name in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if issubclass(type(found), type) else None


@cache
def _script_name(module: str) -> str:
    return importable_name(module)


def _is_cached(attribute: object) -> bool:
    # By name as well, for Django's and other libraries' own.
    return isinstance(attribute, cached_property) or type(attribute).__name__ == "cached_property"
