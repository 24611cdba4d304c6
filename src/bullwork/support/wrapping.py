"""Enters users' context managers without letting them suppress an error.

One that hid a failure would make a job look done, or an enqueue look stored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class NonSuppressing:
    """Wraps a context manager and ignores what its exit returns. With `async with`, it may be sync or async."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> None:
        self._manager.__enter__()

    def __exit__(self, *error: object) -> None:
        self._manager.__exit__(*error)

    async def __aenter__(self) -> None:
        if is_async(self._manager):
            await self._manager.__aenter__()
        else:
            self._manager.__enter__()

    async def __aexit__(self, *error: object) -> None:
        if is_async(self._manager):
            await self._manager.__aexit__(*error)
        else:
            self._manager.__exit__(*error)


@contextmanager
def entered(managers: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(NonSuppressing(manager))
        yield


def is_async(manager: object) -> bool:
    return hasattr(manager, "__aenter__")
