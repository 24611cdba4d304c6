"""What a feature that makes jobs of its own is asked, and told, when users act on jobs."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.model.message import Record, State


class JobOwner:
    """This one owns no jobs. Each method is called for any id, so an owner passes over those that are not its own."""

    async def placeholder(self, id: str) -> Record | None:
        """The record of a job that the broker does not have yet, or has no longer."""
        return None

    async def before_ending(self, queue: str, id: str | None = None) -> None:
        """This process is about to revoke the job or, with no id, to purge the queue."""

    async def revoked(self, record: Record, before: State | None) -> State | None:
        """`before` is the state that the job had in the broker, if it was there. Returns the state that it had."""
        return before

    async def purged(self, queue: str) -> None:
        pass

    async def deleted(self, ids: Sequence[str]) -> None:
        """Some of these were dead letters, and have been deleted."""
