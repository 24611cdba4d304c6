"""Runs the event loop of a process that is there only to run jobs."""

from __future__ import annotations

import asyncio
import gc
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("bullwork.worker")

# The garbage collector's first threshold. At Python's default of 700, it examines a batch of jobs several times while
# the batch is still in use.
_YOUNG_OBJECTS = 20_000


def new_event_loop() -> asyncio.AbstractEventLoop:
    """A loop of uvloop's where that is installed, and otherwise one of asyncio's."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def collect_garbage_less_often() -> None:
    """Call it in a process that does nothing but run jobs, once its app is imported."""
    gc.freeze()
    if 0 < gc.get_threshold()[0] < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS)


def run_main(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but a SystemExit in one task does not stop the loop. See `run_until`."""
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        loop = runner.get_loop()
        asyncio.set_event_loop(loop)
        return run_until(loop.create_task(main))


def run_until(future: asyncio.Future[T]) -> T:
    """Runs the future's loop in this thread until the future is done, and returns its result.

    asyncio stops the whole loop when any task raises SystemExit or KeyboardInterrupt. Here that ends only the task that
    raised it.
    """
    loop, has_ended = future.get_loop(), False

    def end(_: object) -> None:
        nonlocal has_ended
        has_ended = True
        loop.stop()

    future.add_done_callback(end)
    while not has_ended:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            log.debug("A task or callback raised %r. The loop carries on.", error)
    return future.result()
