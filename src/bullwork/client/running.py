"""The jobs that have been running for longest."""

from __future__ import annotations

from bullwork.brokers.contracts import Backend
from bullwork.brokers.contracts.batches import next_count
from bullwork.model.message import Record, State

_MOST_BYTES = 2 * 1024 * 1024


async def longest_running(backend: Backend, queue: str, limit: int) -> list[Record]:
    """Oldest first. It stops reading after about 2 MiB of data, so large jobs make the list short."""
    jobs = backend.need_jobs("Listing running jobs")
    ids, found = await jobs.longest_running(queue, limit), list[Record]()
    count, size = 4, 0
    while ids and size < _MOST_BYTES:
        records, ids = list(filter(None, await jobs.get(queue, ids[:count]))), ids[count:]
        sizes = [len(record.message.data) for record in records]
        count, size = next_count(count, max(sizes, default=0)), size + sum(sizes)
        # A job may have moved on since it was listed.
        found += [record for record in records if record.state is State.STARTED]
    return found
