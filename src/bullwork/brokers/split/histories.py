"""Jobs' histories, in the group that `entries.py` describes. The job's `Entry` has the history's length."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from bullwork.brokers.contracts import MAX_BATCH_BYTES, Append, Ledger, Refusal
from bullwork.brokers.contracts.batches import next_count
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import history_key
from bullwork.model.message import FINAL_STATES, State

_FIRST_COUNT = 16


async def append(appends: Sequence[Append], change: Change) -> list[int]:
    """As `Jobs.append`."""
    await change.load([each.id for each in appends], [f"k:{each.id}" for each in appends])
    change.needs_room = not any(each.token for each in appends)
    return [_append(each, change) for each in appends]


def _append(each: Append, change: Change) -> int:
    id = each.id
    if (entry := change.entries.get(id)) is None:
        return Refusal.MISSING
    if each.token and (entry.state, entry.token) != (State.STARTED, each.token):
        return Refusal.NOT_OWNER
    # The job's entry changes whenever these keys do, so comparing the entry is enough.
    keys = change.changes.get(f"k:{id}") or change.read[f"k:{id}"] or b""
    if (digest := hashlib.sha256(each.key.encode()).digest()[:12]) in keys:
        return entry.history_length
    if entry.state in FINAL_STATES:
        return Refusal.FINISHED
    if each.limit is not None and entry.history_length >= each.limit:
        return Refusal.FULL
    change.changes.update({history_key(id, entry.history_length): each.value, f"k:{id}": keys + digest})
    change.touch(id).history_length += 1
    if each.token:
        entry.redeliveries = 0
    if each.wakes and entry.state is State.SCHEDULED and (entry.wait or "").startswith(each.wakes):
        change.move_and_resend(id).eta = change.now
    return entry.history_length


async def read(ledger: Ledger, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
    """As `Jobs.histories`."""
    await (change := Change(ledger, queue)).load([id for id, _ in wanted])
    found: list[list[bytes]] = [[] for _ in wanted]
    places = [
        (values, history_key(id, place))
        for values, (id, start) in zip(found, wanted, strict=True)
        if (entry := change.entries.get(id))
        for place in range(start, entry.history_length)
    ]
    done, count, room = 0, _FIRST_COUNT, MAX_BATCH_BYTES
    while room > 0 and (some := places[done : done + count]):
        stored = await ledger.get(change.groups.jobs, *[key for _, key in some])
        for (values, _), value in zip(some, stored, strict=True):
            # A job that was deleted meanwhile has lost its values.
            if value is not None and room > 0:
                values.append(value)
                room -= len(value)
        done, count = done + count, next_count(count, max(len(value or b"") for value in stored))
    return found
