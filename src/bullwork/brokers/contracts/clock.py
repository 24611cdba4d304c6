"""The store's clock, which every process agrees on, as seen from this process."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable

_MEASURE_EVERY = 30.0
# A measurement is repeated if it took longer than this, or if the wall clock has since jumped by more than this.
_PRECISION = 0.05


class Validity:
    """Whether a measurement of another clock against this machine's still holds."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        self._until = -math.inf
        #: The wall clock minus the monotonic one. It moves when the clock is set, or the machine was suspended.
        self._boot_time = 0.0

    def renew(self) -> None:
        self._until, self._boot_time = time.monotonic() + self._lifetime, time.time() - time.monotonic()

    def has_lapsed(self) -> bool:
        elapsed = time.monotonic()
        return elapsed > self._until or abs(time.time() - elapsed - self._boot_time) > _PRECISION


class StoreClock:
    """Tracks the offset of the store's clock from this machine's. Without `read`, they are the same clock."""

    def __init__(self, read: Callable[[], Awaitable[float]] | None = None) -> None:
        self._read = read
        self._offset = 0.0
        self._validity = Validity(_MEASURE_EVERY)

    def estimate(self) -> float:
        """The store's time, by the latest measurement. Does no I/O."""
        return time.time() + self._offset

    async def now(self) -> float:
        """The store's time. It asks the store unless it has done so lately."""
        if self._read is not None and self._validity.has_lapsed():
            # The first call may have had to connect.
            if await self._measure(self._read) > _PRECISION:
                await self._measure(self._read)
            self._validity.renew()
        return self.estimate()

    async def _measure(self, read: Callable[[], Awaitable[float]]) -> float:
        """Returns how long it took."""
        asked_at, theirs, answered_at = time.time(), await read(), time.time()
        # The store read its clock at some moment of the call. Taking the earliest never shortens a countdown.
        self._offset = 0.0 if asked_at <= theirs <= answered_at else theirs - asked_at
        return answered_at - asked_at
