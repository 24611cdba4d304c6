"""Statistics in the ledger: one group with a fixed set of keys, which every worker adds to.

The time buckets form rings, in which a new bucket overwrites the oldest, so nothing needs deleting. Each write is a
compare-and-set on the `head` key. That key keeps a receipt, which is a random id, for each of the latest writes. A
writer that lost its reply looks for its receipt there, to learn whether it was counted.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw, msgpack

from bullwork.brokers.contracts import Ledger, Write
from bullwork.stats.tally import OTHER, Tallies, Tally
from bullwork.support.stored import msgpack_over, readable

GROUP = "stats:v1"
#: The row of a queue bucket that sums up all queues.
ALL_QUEUES = ""
MOST_ROWS = 500
#: A task is dropped from the totals after this long without a job. So is the whole group, if nothing writes to it.
RETENTION = 7 * 86_400.0

_HEAD, _TOTALS = "head", "totals"
_RECEIPT_SIZE, _RECEIPTS = 6, 512


class Ring(NamedTuple):
    name: str
    #: Seconds to a bucket.
    step: int
    size: int

    def key(self, number: int) -> str:
        return f"{self.name}:{self.step}:{number % self.size}"


# Each ring holds its window in whole buckets, and the one being filled. Tasks are many and are read as one
# sum, so their buckets are coarser.
QUEUE_RINGS = {"hour": Ring("queues", 60, 61), "day": Ring("queues", 900, 97)}
TASK_RINGS = {"hour": Ring("tasks", 300, 13), "day": Ring("tasks", 3600, 25)}


class Bucket(msgspec.Struct, array_like=True):
    #: Its start, in steps since the epoch.
    number: int = 0
    #: Tallies, left encoded because most readers and writers want few of them.
    rows: dict[str, Raw] = {}
    #: For the totals: when each row last grew.
    seen: dict[str, float] = {}

    def add(self, rows: Mapping[str, Tally], overflow: str) -> list[str]:
        """Returns the rows that grew."""
        grown = []
        for name, tally in rows.items():
            row = name if name in self.rows or len(self.rows) < MOST_ROWS else overflow
            stored = self.rows.get(row)
            merged = readable(_decode_tally, stored)
            if stored is None or merged is None:
                self.rows[row] = Raw(msgpack.encode(tally))
            else:
                merged.add(tally)
                self.rows[row] = Raw(msgpack_over(stored, merged))
            grown.append(row)
        return grown


class _Head(msgspec.Struct, array_like=True):
    writes: int = 0
    receipts: bytes = b""


_decode_tally = msgpack.Decoder(Tally).decode
_decode_bucket = msgpack.Decoder(Bucket).decode
_decode_head = msgpack.Decoder(_Head).decode


def read_tally(stored: Raw | None) -> Tally:
    """One that is absent or cannot be read counts as empty."""
    return readable(_decode_tally, stored) or Tally()


class Deposit:
    """One write of tallies to the ledger. However often it is tried, they are counted at most once."""

    def __init__(self, tallies: Tallies) -> None:
        self._by_task = {_task_row(*key): tally for key, tally in tallies.items()}
        self._by_queue = {ALL_QUEUES: Tally()}
        for (queue, _), tally in tallies.items():
            self._by_queue[ALL_QUEUES].add(tally)
            self._by_queue.setdefault(queue, Tally()).add(tally)
        self._receipt = os.urandom(_RECEIPT_SIZE)
        #: The head's count of writes at the latest try.
        self._tried_at: int | None = None

    async def try_to_store(self, ledger: Ledger) -> bool:
        """False if another worker wrote first."""
        now = await ledger.now()
        rings = [*QUEUE_RINGS.values(), *TASK_RINGS.values()]
        keys = [ring.key(int(now // ring.step)) for ring in rings]
        stored_head, stored_totals, *stored = await ledger.get(GROUP, _HEAD, _TOTALS, *keys)
        head = readable(_decode_head, stored_head) or _Head()
        if self._is_counted(head):
            return True
        receipts = (head.receipts + self._receipt)[-_RECEIPT_SIZE * _RECEIPTS :]
        changes = {
            _HEAD: _rewritten(stored_head if head.writes else None, _Head(head.writes + 1, receipts)),
            _TOTALS: self._totals(stored_totals, now),
        }
        for ring, key, value in zip(rings, keys, stored, strict=True):
            bucket = _bucket(value, int(now // ring.step))
            kept = value if bucket.rows else None
            bucket.add(*((self._by_queue, OTHER) if ring.name == "queues" else (self._by_task, _OTHER_TASKS)))
            changes[key] = _rewritten(kept, bucket)
        self._tried_at = head.writes
        [size] = await ledger.write([Write(GROUP, changes, {_HEAD: stored_head}, ttl=RETENTION)])
        return size is not None

    def _is_counted(self, head: _Head) -> bool:
        if self._tried_at is None:
            return False
        # After many other writes its receipt would be gone in any case. It is then better to count too few than twice.
        return self._receipt in head.receipts or head.writes - self._tried_at > _RECEIPTS

    def _totals(self, stored: bytes | None, now: float) -> bytes:
        totals = _bucket(stored, 0)
        kept = stored if totals.rows else None
        for row in [row for row, seen in totals.seen.items() if seen < now - RETENTION]:
            del totals.rows[row], totals.seen[row]
        totals.seen.update(dict.fromkeys(totals.add(self._by_task, _OTHER_TASKS), now))
        return _rewritten(kept, totals)


def _rewritten(stored: bytes | None, new: msgspec.Struct) -> bytes:
    return msgpack.encode(new) if stored is None else msgpack_over(stored, new)


async def read_ring(ledger: Ledger, ring: Ring) -> tuple[float, list[Bucket]]:
    """The store's time, and every bucket of the window, oldest first."""
    reading = await ledger.read([(GROUP, [ring.key(slot) for slot in range(ring.size)])])
    last = int(reading.now // ring.step)
    numbers = range(last - ring.size + 1, last + 1)
    return reading.now, [_bucket(reading.values[0][number % ring.size], number) for number in numbers]


async def read_totals(ledger: Ledger) -> Tallies:
    [stored] = await ledger.get(GROUP, _TOTALS)
    return {queue_and_task(row): read_tally(tally) for row, tally in _bucket(stored, 0).rows.items()}


def queue_and_task(row: str) -> tuple[str, str]:
    queue, _, task = row.partition("\n")
    return queue, task


def _task_row(queue: str, task: str) -> str:
    return f"{queue}\n{task}"


_OTHER_TASKS = _task_row(OTHER, OTHER)


def _bucket(stored: bytes | None, number: int) -> Bucket:
    """Decodes the bucket with this number. An older bucket that is still under the same key counts as empty."""
    bucket = readable(_decode_bucket, stored)
    return bucket if bucket is not None and bucket.number == number else Bucket(number)
