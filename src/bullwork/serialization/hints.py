"""Finds out which of a function's annotations can be used for decoding. Any other counts as no annotation."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Iterable
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, get_args, get_origin

from msgspec import inspect as types

from bullwork.serialization import json_text, pydantic_types, tagged

RESULT = "return"


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, which since Python 3.14 raises for an annotation that names something undefined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


class Hints:
    """A function's annotations, by parameter name and under RESULT. One that is unusable does not affect the others."""

    def __init__(self, function: Callable[..., Any]) -> None:
        signature, inner = signature_of(function), inspect.unwrap(function)
        #: The usable annotations, as they were written and in the form that the decoder takes.
        self.declared: dict[str, Any] = {}
        self.usable: dict[str, Any] = {}
        #: Why each of the others cannot be used.
        self.problems: dict[str, str] = {}
        self._globals = getattr(inner, "__globals__", {})
        self._locals = {each.__name__: each for each in getattr(inner, "__type_params__", ())}
        self._awaited: list[dict[str, Any]] = []
        written = {name: each.annotation for name, each in signature.parameters.items()}
        for name, annotation in (written | {RESULT: signature.return_annotation}).items():
            if annotation is not signature.empty:
                self._add(name, annotation)
        self._names_seen = sum(map(len, self._awaited))
        self.is_final = not self._awaited

    def is_outdated(self) -> bool:
        """True if a name that was missing may have been defined since."""
        return sum(map(len, self._awaited)) != self._names_seen

    def _add(self, name: str, annotation: Any) -> None:
        declared = None
        try:
            holder = SimpleNamespace(__annotations__={name: annotation})
            declared = typing.get_type_hints(holder, self._globals, self._locals, include_extras=True)[name]
            declared = type(None) if declared in (typing.NoReturn, typing.Never) else declared
            usable = _usable(declared)
        except Exception as error:  # An annotation is any expression, and pydantic and msgspec run users' code too.
            self.problems[name] = "it refers to itself" if isinstance(error, RecursionError) else str(error)
            if isinstance(error, NameError | AttributeError):
                # The name may be defined later. An AttributeError comes from a module that is still being imported.
                modules = [getattr(error, "obj", None), *_modules_of(declared)]
                self._awaited += [self._globals, *(vars(each) for each in modules if isinstance(each, ModuleType))]
        else:
            self.declared[name], self.usable[name] = declared, usable


def _modules_of(annotation: Any) -> list[Any]:
    """A missing name may be in the annotations of a class, which are looked up in that class's module."""
    own = [sys.modules.get(annotation.__module__)] if isinstance(annotation, type) else []
    return own + [module for part in get_args(annotation) for module in _modules_of(part)]


def _usable(annotation: Any) -> Any:
    if _is_unpack(annotation):
        [packed] = get_args(annotation)
        return typing.Unpack[_usable(packed)]
    _require_concrete(annotation, ())
    annotation = pydantic_types.adapted(tagged.adapted(annotation))
    json_text.decoder(annotation)
    types.type_info(annotation)
    return annotation


def is_never_data(annotation: Any) -> bool:
    """True for a class such as a connection, no instance of which can be stored."""
    kind = getattr(types.type_info(annotation), "cls", None)
    return isinstance(kind, type) and _is_custom(annotation) and not json_text.can_decode(kind)


def unpacked(annotation: Any) -> Any | None:
    """The type of the whole of `*args` or `**kwargs`, if the annotation gives that and not the type of each."""
    return get_args(annotation)[0] if _is_unpack(annotation) else None


def _is_unpack(annotation: Any) -> bool:
    # By name, for typing_extensions' own.
    return repr(get_origin(annotation)).endswith(".Unpack")


def _require_concrete(annotation: Any, aliases: tuple[Any, ...]) -> None:
    """Raises TypeError for an annotation that msgspec would accept, but for which it would refuse every value."""
    origin, parts = get_origin(annotation), get_args(annotation)
    kind = origin or annotation
    if origin is Literal:
        return
    if isinstance(annotation, ForwardRef | str) or any(kind is alias for alias in aliases):
        raise TypeError("it refers to itself")
    if type(kind).__name__ == "TypeAliasType":
        _require_concrete(kind.__value__, (*aliases, kind))
    elif isinstance(annotation, TypeVar):
        for bound in filter(None, (annotation.__bound__, *annotation.__constraints__)):
            _require_concrete(bound, aliases)
    elif hasattr(annotation, "__supertype__"):
        _require_concrete(annotation.__supertype__, aliases)
    elif origin is not Annotated and _is_abstract(annotation, kind):
        raise TypeError(f"{inspect.formatannotation(kind)} does not say which class to make")
    for part in parts[:1] if origin is Annotated else parts:
        if part is not ...:
            _require_concrete(part, aliases)


def _is_abstract(annotation: Any, kind: Any) -> bool:
    if not isinstance(kind, type):
        # Such as LiteralString, Self and TypeGuard[...].
        return type(kind).__module__.startswith("typing") and kind is not typing.Union and _is_custom(annotation)
    if (kind.__module__, kind.__name__) == ("pydantic.main", "BaseModel"):
        return True
    if kind is Iterable or hasattr(kind, "__get_pydantic_core_schema__"):
        return False
    # By name, for typing_extensions' own.
    is_protocol = any(base.__name__ == "Protocol" for base in kind.__bases__)
    is_interface = is_protocol or inspect.isabstract(kind) or kind.__module__ == "numbers"
    return is_interface and _is_custom(kind)


def _is_custom(annotation: Any) -> bool:
    return isinstance(types.type_info(annotation), types.CustomType)
