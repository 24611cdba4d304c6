"""How long a failed job waits, and the exceptions with which a handler steers its job."""

from __future__ import annotations

import random
from typing import Literal

import msgspec

from bullwork.errors import BullworkError
from bullwork.support import checks
from bullwork.support.checks import Duration


class Retry(BullworkError):
    """Raise in a handler to try the job again, spending one retry. `countdown` replaces the backoff."""

    # On the class too, for subclasses with an `__init__` of their own.
    countdown: float | None = None

    def __init__(self, countdown: Duration | None = None) -> None:
        super().__init__(countdown)
        self.countdown = None if countdown is None else checks.seconds("countdown", countdown)

    def __str__(self) -> str:
        return "the handler asked for a retry"


class Reject(BullworkError):
    """Raise in a handler to drop the job, or with `requeue=True` to put it back without spending a retry."""

    requeue = False

    def __init__(self, requeue: bool = False) -> None:
        super().__init__(requeue)
        self.requeue = checks.flag("requeue", requeue)

    def __str__(self) -> str:
        return "the handler rejected the job"


class Backoff(msgspec.Struct, frozen=True, omit_defaults=True):
    """The wait before each retry. Build one with `none`, `fixed` or `exponential`."""

    kind: Literal["fixed", "exponential"]
    delay: float
    cap: float = 600.0
    jitter: bool = True

    @classmethod
    def none(cls) -> Backoff:
        """Retries at once."""
        return cls("fixed", 0.0)

    @classmethod
    def fixed(cls, delay: Duration) -> Backoff:
        """Waits for `delay` before each retry."""
        return cls("fixed", checks.seconds("delay", delay))

    @classmethod
    def exponential(cls, delay: Duration, cap: Duration = 600, jitter: bool = True) -> Backoff:
        """Waits `delay`, then twice as long each time, up to `cap`. Jitter takes up to half off."""
        first, longest = checks.seconds("delay", delay), checks.seconds("cap", cap)
        return cls("exponential", first, longest, checks.flag("jitter", jitter))

    def before(self, retry: int) -> float:
        """Seconds to wait before the given retry, counted from 1."""
        if self.kind == "fixed":
            return self.delay
        wait = min(2.0 ** min(retry, 64) / 2 * self.delay, self.cap)
        return wait * random.uniform(0.5, 1) if self.jitter else wait


DEFAULT_BACKOFF = Backoff.exponential(1)
