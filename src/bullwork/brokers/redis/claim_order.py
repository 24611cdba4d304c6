"""Keeps two claims that are in flight at once in the order in which Redis served them."""

from __future__ import annotations

import asyncio
import math

from bullwork.support.bridge import wait_for_event

# Claimed jobs are never held back for longer than this to keep their order.
_PATIENCE = 0.1


class PendingClaim:
    """A claim that is in flight.

    Redis may serve claims in another order than they were sent, if one has to connect first. It also sends the replies
    of claims that it served together in reverse. So each reply carries the time at which Redis served it.
    """

    def __init__(self, earlier: PendingClaim | None) -> None:
        self._earlier = earlier
        self._later: PendingClaim | None = None
        self._served_at = math.inf
        self._over = asyncio.Event()
        if earlier is not None:
            earlier._later = self

    async def wait(self, served_at: int) -> None:
        """Returns at once in the usual case, where the earlier claim is over and the later is unanswered."""
        self._served_at = served_at
        earlier, later = self._earlier, self._later
        if earlier is not None and not earlier._over.is_set():
            await wait_for_event(earlier._over, _PATIENCE)
        elif later is not None and later._served_at < served_at:
            self._over.set()
            await wait_for_event(later._over, _PATIENCE)

    def end(self) -> None:
        self._over.set()
        self._earlier = self._later = None
