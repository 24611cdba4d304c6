"""The hooks by which workflows, schedules and durable jobs take part when users act on the jobs that they made."""

from __future__ import annotations

from collections.abc import Sequence

from bullwork.model.message import Message, Record, State


class JobOwner:
    """The base class, which owns no jobs. Each method is called for every job, so a subclass must ignore those that are
    not its own."""

    async def placeholder(self, id: str) -> Record | None:
        """A record for a job that the broker does not have yet or has no longer, such as a later step of a workflow."""
        return None

    def not_found_hint(self, id: str) -> str:
        """A sentence, with a leading space, for an id that names something other than a job. Otherwise it is empty."""
        return ""

    async def before_ending(self, queue: str, record: Record | None = None) -> None:
        """This process is about to revoke the job or, with no record, to purge the queue."""

    async def revoked(self, record: Record, before: State | None) -> State | None:
        """Called after a user's revoke. Returns the state that the job had before it.

        `before` is the state that the job had in the broker, or None if the broker did not have it.
        """
        return before

    async def were_revoked(self, messages: Sequence[Message]) -> None:
        """These jobs have a stored revoke, whether a user or a workflow asked for it."""

    async def purged(self, queue: str) -> None:
        pass

    async def before_deleting(self, queue: str) -> None:
        """This process is about to delete dead letters of the queue."""

    async def deleted(self, ids: Sequence[str]) -> None:
        """Those of these jobs that were dead letters have been deleted."""

    async def jobs_ended(self, records: Sequence[Record]) -> None:
        """Called for ended jobs whose `follow_up` starts with `WAITER`: at least once for each, in any process."""

    async def workflow_changed(self, waiter: str, id: str) -> None:
        """A workflow that was started for this waiter may have succeeded, failed or been revoked."""
