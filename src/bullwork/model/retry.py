"""How long a failed job waits, and the exceptions with which a handler decides what becomes of its job."""

from __future__ import annotations

import random
from typing import Literal

import msgspec

from bullwork.errors import BullworkError
from bullwork.support import checks
from bullwork.support.checks import Duration


class Retry(BullworkError):
    """Raise this in a handler to have the job tried again, which uses one of its retries.

    `countdown` is how long to wait first, in place of the task's backoff. If no retry is left, the job fails.
    """

    # On the class too, for subclasses with an `__init__` of their own.
    countdown: float | None = None

    def __init__(self, countdown: Duration | None = None) -> None:
        super().__init__(countdown)
        self.countdown = None if countdown is None else checks.seconds("countdown", countdown)

    def __str__(self) -> str:
        return "the handler asked for a retry"


class Reject(BullworkError):
    """Raise this in a handler to drop the job, which then ends as `revoked`.

    With `requeue=True`, the job goes back to its queue instead, without using a retry.
    """

    requeue = False

    def __init__(self, requeue: bool = False) -> None:
        super().__init__(requeue)
        self.requeue = checks.flag("requeue", requeue)

    def __str__(self) -> str:
        return "the handler rejected the job"


class Backoff(msgspec.Struct, frozen=True, omit_defaults=True):
    """How long to wait before each retry. Make one with `none`, `fixed` or `exponential`.

    Each of those raises InvalidOption for a duration that is negative or is not a number or a timedelta.
    """

    kind: Literal["fixed", "exponential"]
    delay: float
    cap: float = 600.0
    jitter: bool = True

    @classmethod
    def none(cls) -> Backoff:
        """Returns a backoff that retries at once."""
        return cls("fixed", 0.0)

    @classmethod
    def fixed(cls, delay: Duration) -> Backoff:
        """Returns a backoff that waits for `delay` before each retry."""
        return cls("fixed", checks.seconds("delay", delay))

    @classmethod
    def exponential(cls, delay: Duration, cap: Duration = 600, jitter: bool = True) -> Backoff:
        """Returns a backoff that waits for `delay` first, and then twice as long each time, up to `cap`.

        With `jitter`, each wait is shortened at random by up to half, so that jobs which failed together do not all
        retry together.
        """
        first, longest = checks.seconds("delay", delay), checks.seconds("cap", cap)
        return cls("exponential", first, longest, checks.flag("jitter", jitter))

    def before(self, retry: int) -> float:
        """Seconds to wait before the given retry, counted from 1."""
        if self.kind == "fixed":
            return self.delay
        wait = min(2.0 ** min(retry, 64) / 2 * self.delay, self.cap)
        return wait * random.uniform(0.5, 1) if self.jitter else wait


DEFAULT_BACKOFF = Backoff.exponential(1)
