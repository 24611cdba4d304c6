"""Changes to shared state, and those that commit together with a job's ending."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import msgspec

from bullwork.model.message import Message


class Write(msgspec.Struct, gc=False):
    """One atomic change to one group of the ledger."""

    group: str
    #: The new value for each key. None deletes the key.
    changes: Mapping[str, bytes | None] = {}
    #: Change nothing unless these keys hold these values. None means absent.
    expect: Mapping[str, bytes | None] = {}
    #: Leave keys that exist as they are.
    keep_existing: bool = False
    #: The whole group expires this many seconds from now. Infinity clears an expiry; None leaves it.
    ttl: float | None = None


class Effects(msgspec.Struct, gc=False):
    """The follow-up of a job, worked out before its ending is stored, so that both can commit in one step.

    All of it happens or none. None does if a write's `expect` fails, or if the broker cannot reach all of it in one
    step. The follow-up is then *owed*: the job joins its queue's follow-up list, as one without effects does.
    """

    #: Each `expect` is checked before any of them is applied.
    writes: Sequence[Write] = ()
    #: Jobs to enqueue, on any queues. They have no dedupe key.
    jobs: Sequence[Message] = ()
    #: A group to which the writes add one key, and the size at which that group is complete. If the new key would
    #: complete it, none of the effects happen, and the follow-up is owed.
    unless_last: tuple[str, int] | None = None
