"""Keeps a job in the worker for a moment, if quick jobs in this worker have all the permits of its key.

The store would refuse the job, and going through a line takes longer than those jobs do. So the job *stands by*: it
asks when one of them ends, in the same call that returns that job's permit. This only delays requests, and never
changes their order within a key. The store still decides each start.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

import msgspec

from bullwork.limits.permit import Permit
from bullwork.limits.rules import Limit

# Jobs stand by only if the latest job of their task took less than this.
_QUICK = 0.005
# A job that stands by takes up a slot. So a key's jobs may stand by only for this long, and only this many for each of
# its permits. Both limits start anew when the key has no job left in this worker. A longer backlog goes to its line,
# where other keys can pass it.
_LONGEST = 0.02
_MOST = 8


class _Key(msgspec.Struct, gc=False):
    """This worker's jobs under one limit and key."""

    #: The first job's line. A job of another line does not stand by, since it may be more urgent.
    line: str
    #: How many more may stand by.
    allowance: int
    standing_by: list[Permit]
    #: How many are asking or running. While any stand by, this equals `max_concurrency`.
    ahead: int = 0

    def close(self) -> list[Permit]:
        permits, self.standing_by, self.allowance = self.standing_by, [], 0
        self.ahead += len(permits)
        return permits


class Standby:
    def __init__(self, ask: Callable[[list[Permit]], None]) -> None:
        self._ask = ask
        self._keys: dict[tuple[Limit, str], _Key] = {}
        self._is_quick: dict[Limit, bool] = {}

    def admit(self, permits: list[Permit]) -> None:
        """Passes each permit to `ask`, now or soon. The caller must call `leave` for each afterwards."""
        asking, kept = [], []
        for permit in permits:
            limit, request = permit.limit, permit.request
            if most := limit.rule.concurrency:
                if (key := self._keys.get((limit, permit.key))) is None:
                    allowance = _MOST * most if self._is_quick.get(limit) else 0
                    key = self._keys[limit, permit.key] = _Key(request.line, allowance, [])
                if request.has_turn or request.line != key.line or not key.allowance:
                    asking += key.close()
                elif key.ahead >= most:
                    key.allowance -= 1
                    key.standing_by.append(permit)
                    kept.append(key)
                    continue
                key.ahead += 1
            asking.append(permit)
        self._ask(asking)
        if kept:
            asyncio.get_running_loop().call_later(_LONGEST, self._time_out, kept)

    def leave(self, permit: Permit) -> None:
        """The run has ended, or will not start. The next of its key asks in its place."""
        limit, started_at = permit.limit, permit.run.started_at
        if not limit.rule.concurrency:
            return
        if started_at:
            self._is_quick[limit] = time.time() - started_at < _QUICK
        key = self._keys[limit, permit.key]
        if key.standing_by:
            self._ask([key.standing_by.pop(0)])
        elif key.ahead > 1:
            key.ahead -= 1
        else:
            del self._keys[limit, permit.key]

    def close(self, limit: Limit, key: str) -> list[Permit]:
        """Returns the permits that are standing by, for the caller to request, and lets no others stand by."""
        found = self._keys.get((limit, key))
        return found.close() if found else []

    def _time_out(self, keys: list[_Key]) -> None:
        self._ask([permit for key in keys for permit in key.close()])
