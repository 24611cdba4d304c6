"""Has follow-ups repeated if the separate store, which holds their results, has gone back to a snapshot.

Clearing follow-ups leaves a receipt in the store, and then a copy with the jobs' ids in the broker. A copy without
its receipt stands for work that the store has lost. Both sides have one group for each minute, so comparing their
sizes is enough to find such a copy.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from bullwork.brokers.contracts import EVEN_IF_FULL, Ledger, Write
from bullwork.brokers.split.reading import read_texts, read_time
from bullwork.brokers.split.transaction import encode

_MINUTE = 60
#: How old a snapshot may be. A receipt lasts twice as long, so that it never expires before its copy.
_KEPT = 86_400
#: For each queue, the first minute that has yet to be compared. A restored snapshot sets this back too.
_COMPARED = "cleared-compared-1"


class Receipts:
    def __init__(self, store: Ledger, broker: Ledger) -> None:
        self._store = store
        self._broker = broker

    async def leave(self, queue: str, ids: Sequence[str], now: float) -> None:
        group, name = _cleared(queue, int(now // _MINUTE)), os.urandom(8).hex()
        receipt = Write(group, {name: b"1"}, ttl=2 * _KEPT)
        await self._store.write([EVEN_IF_FULL, receipt, Write(_owed(queue), dict.fromkeys(ids))])
        await self._broker.write([EVEN_IF_FULL, Write(group, {name: encode(ids)}, ttl=_KEPT)])

    async def owed_again(self, queue: str, limit: int, now: float) -> list[str]:
        """Some of the jobs whose follow-up must be repeated. Each stays on this list until `leave` names it."""
        [compared] = await self._store.get(_COMPARED, queue)
        current = int(now // _MINUTE)
        first = max(int(read_time(compared)), current - _KEPT // _MINUTE)
        groups = [_cleared(queue, minute) for minute in range(first, current + 1)]
        # A write of nothing returns the group's size. The copies are counted first, since they are written last.
        copies = await self._broker.write([Write(group) for group in groups])
        receipts = await self._store.write([Write(group) for group in groups])
        for group, copy_count, receipt_count in zip(groups, copies, receipts, strict=True):
            if (copy_count or 0) > (receipt_count or 0):
                await self._list_again(queue, group)
        if first < current - 1:
            await self._store.write([EVEN_IF_FULL, Write(_COMPARED, {queue: b"%d" % (current - 1)}, {queue: compared})])
        return [id for id, _ in (await self._store.scan(_owed(queue), None, limit)).items[:limit]]

    async def _list_again(self, queue: str, group: str) -> None:
        copies = await self._broker.items(group)
        for name in copies.keys() - (await self._store.items(group)).keys():
            owed = Write(_owed(queue), dict.fromkeys(read_texts(copies[name]), b"1"))
            await self._store.write([EVEN_IF_FULL, owed, Write(group, {name: b"1"}, ttl=2 * _KEPT)])


def _cleared(queue: str, minute: int) -> str:
    return f"cleared-1:{queue}@{minute}"


def _owed(queue: str) -> str:
    return f"owed-1:{queue}"
