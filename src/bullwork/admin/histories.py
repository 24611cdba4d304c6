"""Reads the histories of many jobs, without holding them all at once."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from typing import NamedTuple

from bullwork.brokers.contracts import MAX_BATCH_BYTES
from bullwork.brokers.slicing import grouped
from bullwork.client.runtime import Runtime

#: A job's queue and id.
JobKey = tuple[str, str]


class Part(NamedTuple):
    """What one call to the store returned."""

    #: The entries of each job, still encoded. A job that has none is left out.
    entries: dict[JobKey, list[bytes]]
    size: int
    #: The jobs whose histories have now been read to the end.
    finished: list[JobKey]


async def history_parts(app: Runtime, keys: Iterable[JobKey]) -> AsyncGenerator[Part, None]:
    """Reads the histories a batch at a time, starting with that of the first job."""
    for queue, ids in grouped(keys).items():
        jobs, starts = app.backend.need_jobs("A job's history"), dict.fromkeys(ids, 0)
        while wanted := list(starts.items()):
            found, size, finished = dict[JobKey, list[bytes]](), 0, list[JobKey]()
            for (id, _), entries in zip(wanted, await jobs.histories(queue, wanted), strict=True):
                if entries:
                    found[queue, id], size = entries, size + sum(map(len, entries))
                # The store stops at this size, perhaps in the middle of a history.
                if size >= MAX_BATCH_BYTES:
                    starts[id] += len(entries)
                    break
                del starts[id]
                finished.append((queue, id))
            yield Part(found, size, finished)
