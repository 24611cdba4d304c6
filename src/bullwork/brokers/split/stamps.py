"""Each message that is sent for a stored job carries a stamp: the name of the store, and the job's generation."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.brokers.split.change import Change
from bullwork.model.message import FINAL_STATES, Message


def stamp_of(message: Message) -> tuple[str, int]:
    """Returns the name of the store that sent the message, which is empty if none did, and its generation."""
    return message.stamp or ("", 1)


async def load_jobs_of(change: Change, messages: Sequence[Message], keys: Sequence[str] = ()) -> None:
    """Reads what `is_outdated` needs, and those other keys."""
    await change.load([message.id for message in messages], keys)
    await change.load_tombstones([message for message in messages if message.id not in change.entries])


def is_outdated(change: Change, message: Message) -> bool:
    """Whether the message can never start its job. Once true, that stays true."""
    store, generation = stamp_of(message)
    if (entry := change.entries.get(message.id)) is None:
        return store == change.store and change.has_deleted(message)
    return entry.enqueued_at == message.enqueued_at and (generation < entry.generation or entry.state in FINAL_STATES)
