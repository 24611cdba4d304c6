"""Enters an app's lifespan, in any of the forms that users may give it."""

from __future__ import annotations

import inspect
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from bullwork.client.runtime import Runtime
from bullwork.errors import InvalidOption
from bullwork.serialization.hints import signature_of


def enter_lifespan(app: Runtime) -> AbstractAsyncContextManager[Any]:
    lifespan: Any = app.lifespan or nullcontext()
    if not hasattr(type(lifespan), "__aenter__"):
        lifespan = lifespan(app) if signature_of(lifespan).parameters else lifespan()
    if not hasattr(type(lifespan), "__aenter__"):
        if inspect.iscoroutine(lifespan):
            lifespan.close()
        raise InvalidOption(
            f"lifespan returned a {type(lifespan).__name__}, not an async context manager. "
            "Write it as an `async def` that yields, under @contextlib.asynccontextmanager."
        )
    manager: AbstractAsyncContextManager[Any] = lifespan
    return manager
