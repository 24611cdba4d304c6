"""Lets a transport's consumer take more messages than it has free slots, when many in a row start no job.

Otherwise a worker with few slots would take very long to get past them.
"""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.brokers.contracts import MAX_BATCH
from bullwork.model.message import Message

# A shorter run is not worth taking jobs that the worker may have to give back.
_LONG_RUN = 16
_MOST_BYTES = 8 * 1024 * 1024


class PrefetchGrowth:
    def __init__(self) -> None:
        self._run = 0
        self._extra = 0

    def widened(self, room: int) -> int:
        """How many messages to take for that many slots."""
        return min(room + self._extra, MAX_BATCH)

    def note(self, skipped: Sequence[Message], *, found_job: bool) -> None:
        self._run = self._run + len(skipped) if skipped and not found_job else 0
        self._extra = 0
        if self._run >= _LONG_RUN:
            size = sum(len(message.data) for message in skipped)
            self._extra = min(self._run, _MOST_BYTES * len(skipped) // (size + 1))
