"""Debounced calls. The store has a job's latest arguments, and its message may have earlier ones."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import read_call
from bullwork.model import debounce
from bullwork.model.message import Message, State


async def merge(change: Change, message: Message, id: str) -> Message | None:
    """Merges the call into the job and returns the result, or None if the job has run or is unlike the call."""
    entry = change.entries[id]
    has_past = entry.retries or entry.redeliveries or entry.requeues or entry.history_length or entry.wait is not None
    if has_past or entry.state not in (State.PENDING, State.SCHEDULED) or (entry.started_at and not entry.is_held):
        return None
    await change.fetch([f"m:{id}"])
    task, options, _ = read_call(change.value(f"m:{id}") or b"")
    if debounce.likeness(task, options) != debounce.likeness(message.task, message.options):
        return None
    change.set_call(merged := replace(message, id=id, enqueued_at=entry.enqueued_at))
    change.depend_on(id)
    eta = debounce.postponed(message.options, message.enqueued_at, entry.enqueued_at)
    is_delayed = entry.state is State.SCHEDULED and not entry.is_held and (entry.eta or 0) > change.now
    has_turn = entry.line is not None and not entry.is_held
    if entry.blocked:
        change.touch(id).eta = eta
    elif eta != entry.eta and (is_delayed or (eta > change.now and not has_turn)):
        change.move_and_resend(id, State.SCHEDULED)
        entry.eta, entry.started_at = eta, None
    return merged


async def bring_up_to_date(change: Change, messages: Sequence[Message]) -> None:
    """Gives the messages their stored calls. The change then counts only if no further call is merged first."""
    await change.fetch([f"m:{message.id}" for message in messages])
    for message in messages:
        if stored := change.value(f"m:{message.id}"):
            _, message.options, message.data = read_call(stored)
