"""Time for deadlines."""

import time


def monotonic() -> float:
    """Like `time.monotonic`, but it keeps running when a user's test freezes time, so that a wait still ends."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)
