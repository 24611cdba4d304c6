"""`@task` and `@step`, which declare on the project's app without naming it."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from bullwork.integrations.django.app import app_for_declaring
from bullwork.integrations.django.on_commit import AsyncDjangoTask, SyncDjangoTask
from bullwork.model.options import TaskKeywords

if TYPE_CHECKING:
    from bullwork.app import _StepDecorator
    from bullwork.durable import AsyncStep, StepKeywords, SyncStep

P = ParamSpec("P")
R = TypeVar("R")


class _TaskDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncDjangoTask[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /) -> SyncDjangoTask[P, R]: ...


@overload
def task(function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncDjangoTask[P, R]: ...  # type: ignore[overload-overlap]
@overload
def task(function: Callable[P, R], /) -> SyncDjangoTask[P, R]: ...
@overload
def task(name: str, /, *, backend: str = ..., **options: Unpack[TaskKeywords]) -> _TaskDecorator: ...
@overload
def task(*, backend: str = ..., **options: Unpack[TaskKeywords]) -> _TaskDecorator: ...
def task(function: Any = None, /, *, backend: str = "default", **options: Any) -> Any:
    """`@app.task` on the project's app. `backend` is an alias of the `TASKS` setting."""
    return app_for_declaring(backend).task(function, **options)


@overload
def step(function: Callable[P, Coroutine[Any, Any, R]], /) -> AsyncStep[P, R]: ...  # type: ignore[overload-overlap]
@overload
def step(function: Callable[P, R], /) -> SyncStep[P, R]: ...
@overload
def step(name: str, /, *, backend: str = ..., **options: Unpack[StepKeywords]) -> _StepDecorator: ...
@overload
def step(*, backend: str = ..., **options: Unpack[StepKeywords]) -> _StepDecorator: ...
def step(function: Any = None, /, *, backend: str = "default", **options: Any) -> Any:
    """`@app.step` on the project's app. `backend` is an alias of the `TASKS` setting."""
    return app_for_declaring(backend).step(function, **options)
