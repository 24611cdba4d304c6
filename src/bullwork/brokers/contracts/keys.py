"""Fair keys and order keys. A broker that declares them follows these rules in its ordinary calls.

Of a queue's unfinished jobs with one `order_key`, all but the first to be enqueued are *blocked*. A blocked job reads
as `scheduled` with no due time, and is counted, listed, revoked and purged like any scheduled job. Nothing runs it
early. When the job before it ends or is deleted, it joins the back of its queue, or waits for its own ETA. A replayed
dead letter counts as newly enqueued.

Fair keys take turns in *rounds*. A job with a `fair_key` that joins the back of its queue is given a round, and reads
as `pending`. Each priority has its own rounds.

- If the key has ready jobs, the new job's round is two after that of the last of them. Otherwise it is one after the
  lowest round of any key. So nothing is stored for an idle key, and it saves up no turns.
- A claim takes the lowest round first. Whenever the round has risen by two, it also takes one job that has no key.
- A job that goes to the front of its queue, as from a line, has had its turn already and goes first.
- Half of each claim is reserved for jobs that have rounds, so that busy lines cannot starve them. If the claim is for
  an odd number of jobs, chance decides which half gets the extra one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts.batches import MAX_BATCH
from bullwork.brokers.contracts.jobs import Jobs
from bullwork.model.message import Message, Options, Record, State


class KeyBacklog(msgspec.Struct):
    """The jobs of one key that are `pending`, `scheduled` or `retry`."""

    kind: Literal["fair", "order"]
    key: str
    waiting: int
    #: When the oldest of them was enqueued, in seconds since the epoch.
    waiting_since: float


def with_keys_of(given: Options, stored: Options) -> Options:
    """A job's options after `Keys.rekey`."""
    return replace(stored, fair_key=given.fair_key, order_key=given.order_key, key_rule=given.key_rule)


class Keys(ABC):
    @abstractmethod
    async def backlogs(self, queue: str, limit: int) -> list[KeyBacklog]:
        """Returns at least the `limit` largest backlogs and the `limit` oldest, each once and in no order."""

    @abstractmethod
    async def rules(self, queues: Sequence[str]) -> list[list[str]]:
        """For each queue, the `key_rule`s that its jobs were enqueued or rekeyed with, until they are forgotten."""

    async def unfinished(self, jobs: Jobs, queue: str) -> AsyncIterator[list[Record]]:
        """At least the unfinished jobs that have a key, in pages that each take a bounded amount of work. A job may
        come twice. Each order key's blocked jobs are in order. A store that cannot list jobs has its own way."""
        # These are in the order in which a job passes through them, so a job that moves on meanwhile is still found.
        for state in (State.SCHEDULED, State.PENDING, State.STARTED, State.RETRY):
            cursor: str | None = ""
            while cursor is not None:
                page = await jobs.page(queue, state, cursor or None, MAX_BATCH)
                cursor = page.cursor
                yield page.items

    @abstractmethod
    async def forget_rule(self, queue: str, rule: str) -> None:
        """Removes the rule from `rules`. It also unblocks each job that `rekey` has left first in its order key."""

    @abstractmethod
    async def rekey(self, messages: Sequence[Message]) -> None:
        """Gives unfinished jobs of one queue the keys and the key rule of these messages. Their other options stay,
        including those of a debounced call that was merged after the messages were read. A started job that has no
        order key is left as it is.

        A job that is blocked, or ready with a round, goes to the back of any key that is new to it, in the order given.
        Any other job stays where it is, and counts as ahead of its new order key's blocked jobs. The jobs behind it
        under its old key may stay blocked, since they are usually about to be rekeyed too. A held job keeps its place
        in its line, and from then on shares the turns of its new fair key.
        """
