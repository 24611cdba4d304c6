"""Time for deadlines."""

import time


def monotonic() -> float:
    """As `time.monotonic`, but it runs on when a user's test freezes time, so that a wait still ends."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)
