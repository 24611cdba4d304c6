"""What a job has done and has been told, kept with the job.

A history is a list of opaque values that only grows, each under a key of its own. It is deleted with its job, and is
kept when a dead letter is replayed.

A job that waits for an entry is delayed like any other, and names what it waits for in `Message.wait`. An append whose
`wakes` matches that name ends the delay. An entry that comes while the job is still running is not missed either. The
job's `Delay` says how many entries it has `seen`, and the job is ready at once if the history has more.
"""

from __future__ import annotations

import enum

import msgspec


class Append(msgspec.Struct, gc=False):
    #: The job's id.
    id: str
    #: If the history already has this key, nothing changes. That is not a refusal, even if the job has finished.
    key: str
    value: bytes
    #: Set for a handler's own entries, which are stored only while this token owns the job. Storing one resets the
    #: job's redeliveries to 0, since a job that makes progress is not what kills its workers.
    token: str = ""
    #: If the job is `scheduled` with a `wait` that starts with this, it joins the back of its queue in the same step.
    wakes: str = ""
    #: It is refused if the history has this many entries.
    limit: int | None = None


class Refusal(enum.IntEnum):
    """Why an append was not stored, in the order of the checks."""

    MISSING = -1
    NOT_OWNER = -2
    FINISHED = -3
    FULL = -4
