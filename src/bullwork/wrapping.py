"""Enters users' context managers without letting them swallow an error.

A wrapper that hid a failure would make a job look done, or an enqueue look stored.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def entered(managers: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            manager.__enter__()
            stack.push(partial(_leave, manager))
        yield


@asynccontextmanager
async def aentered(managers: Iterable[Any]) -> AsyncIterator[None]:
    """Takes sync and async managers alike."""
    async with AsyncExitStack() as stack:
        for manager in managers:
            if is_async(manager):
                await manager.__aenter__()
                stack.push_async_exit(partial(_aleave, manager))
            else:
                manager.__enter__()
                stack.push(partial(_leave, manager))
        yield


def is_async(manager: object) -> bool:
    return hasattr(manager, "__aenter__")


def _leave(manager: Any, *error: Any) -> None:
    manager.__exit__(*error)


async def _aleave(manager: Any, *error: Any) -> None:
    await manager.__aexit__(*error)
