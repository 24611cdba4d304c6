"""Wait for a condition, so that no test has to guess how long something takes."""

import asyncio
import inspect
import time


def until(condition, timeout=30, *, message=None, interval=0.02):
    """Return the first true value of `condition()`. `message` is text, or a function giving it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise _gave_up(condition, timeout, value, message)
        time.sleep(interval)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("until() got an async condition: use `await auntil(...)`")
    return value


async def auntil(condition, timeout=30, *, message=None, interval=0.02):
    """Like `until`, without blocking the event loop. The condition may be sync or async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise _gave_up(condition, timeout, value, message)
        await asyncio.sleep(interval)


def _gave_up(condition, timeout, value, message):
    # Not TimeoutError: a test that expects one from the product must not pass on this.
    if callable(message):
        message = message()
    if message is None:
        try:
            message = inspect.getsource(condition).strip()
        except (OSError, TypeError):
            message = repr(condition)
    return AssertionError(f"Still {value!r} after {timeout} s of waiting for: {message}")
