"""Keeps a worker's idle queues out of its claims and polls.

A claim looks at each queue that it is given, in several indexes. So for a worker with many queues, the same statement
first *narrows* the list to the queues that have any rows, which takes about one index look-up for each of those.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Sequence

from bullwork.brokers.postgres.client import Client
from bullwork.brokers.postgres.floors import PROBE_SHARE, SLOW
from bullwork.brokers.postgres.statements import Statement, call_of

#: Up to this many queues, looking at each costs less than narrowing the list.
_FEW = 8
#: About the seconds that a claim spends on an idle queue.
_COST_OF_A_QUEUE = 5e-6
_BIGINT_OID = 20
_NARROWED_CLAIM = b"SELECT * FROM bullwork.claim(bullwork.narrow($1, $2, $3))"
_NARROWED_POLL = b"""
    SELECT due_in, entries_read, narrowed_in FROM (
        SELECT request, date_part('epoch', clock_timestamp()) - (request -> 'began')::float8 AS narrowed_in
        FROM bullwork.narrow($1, $2, $3) AS request OFFSET 0
    ) AS narrowed, bullwork.next_claim(request -> 'queues')"""


class QueueList:
    def __init__(self, numbers: Sequence[int]) -> None:
        """`numbers` is in the worker's order."""
        self._numbers = numbers
        places = sorted(range(len(numbers)), key=numbers.__getitem__)
        self._arrays = _binary_array([numbers[place] for place in places]), _binary_array(places)
        self._narrow_from = self._last_cost = 0.0

    def claim(self, request: dict[str, object]) -> Statement:
        if self._narrows():
            return call_of("narrow", request, *self._arrays)._replace(sql=_NARROWED_CLAIM)
        return call_of("claim", {"queues": self._numbers, **request})

    async def poll(self, client: Client) -> tuple[float | None, int]:
        """Returns the result of the SQL function `next_claim`."""
        if self._narrows():
            statement = call_of("narrow", {}, *self._arrays)._replace(sql=_NARROWED_POLL)
            [(due_in, entries_read, narrowed_in)] = await client.execute(statement)
            self.record_narrowing(narrowed_in)
        else:
            [(due_in, entries_read)] = await client.call("next_claim", self._numbers)
        return due_in, entries_read

    def record_narrowing(self, seconds: float) -> None:
        """Stops narrowing for a while if it costs more than it saves.

        That happens when most of the queues have jobs. It also happens when the index has many dead entries, since
        narrowing has no floors with which to skip them. One slow call may only have met a busy machine.
        """
        cost, self._last_cost = min(seconds, self._last_cost), seconds
        if cost > max(SLOW, _COST_OF_A_QUEUE * len(self._numbers)):
            self._narrow_from = time.monotonic() + cost / PROBE_SHARE

    def _narrows(self) -> bool:
        return len(self._numbers) > _FEW and time.monotonic() >= self._narrow_from


def _binary_array(numbers: Sequence[int]) -> bytes:
    """A `bigint[]` in PostgreSQL's binary format, which the server reads several times faster than JSON."""
    # The header has the dimensions, whether there are NULLs, the type, the length and the first index.
    header = struct.pack("!5i", 1, 0, _BIGINT_OID, len(numbers), 1)
    return header + b"".join(struct.pack("!iq", 8, number) for number in numbers)
