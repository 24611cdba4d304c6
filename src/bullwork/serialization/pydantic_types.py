"""Hands pydantic the annotations that only it understands: its constraints, its types, and unions of its models."""

from __future__ import annotations

import sys
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from bullwork.serialization.objects import is_model


class StandIn(type):
    """The metaclass of a class that replaces an annotation, and decodes its values through `model_validate_json`.

    msgspec checks that a decoded value is an instance of the class, so every value counts as one.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def adapted(annotation: Any) -> Any:
    """The annotation, or a stand-in that validates through pydantic. Raises TypeError if pydantic cannot."""
    pydantic = sys.modules.get("pydantic")
    if not (pydantic and hasattr(pydantic, "TypeAdapter") and _needs_pydantic(annotation)):
        return annotation
    try:
        return StandIn("Validated", (), {"model_validate_json": pydantic.TypeAdapter(annotation).validate_json})
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None


def _needs_pydantic(annotation: Any) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        homes = {type(note).__module__.partition(".")[0] for note in parts[1:]}
        return bool(homes & {"pydantic", "annotated_types"}) or _needs_pydantic(parts[0])
    if origin in (Union, UnionType) and len(parts) - (NoneType in parts) > 1 and any(map(is_model, parts)):
        return True
    if parts:
        return any(map(_needs_pydantic, parts))
    is_pydantics = hasattr(annotation, "__get_pydantic_core_schema__") or hasattr(annotation, "__pydantic_validator__")
    return is_pydantics and not is_model(annotation)
