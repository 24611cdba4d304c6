"""Holding jobs until they are woken.

A held job waits in a *line* of its queue, behind those that were held there before it. It reads as `scheduled`, and is
counted, listed, revoked, purged and run early like any scheduled job, but it has no due time of its own. One that has
`expires_at` leaves its line at that time and is delivered with a `Turn`, so that a worker can end it.

A line has a *credit* and a *deadline*. Before a claim takes jobs from a queue that is not paused, each line that has
credit lets out that many jobs. A line that has no credit lets out one job if it is past its deadline. The lines never
let out more jobs than the claim wants. Those jobs go to the front of their priority, in order, and are delivered with a
`Turn`. Letting jobs out spends the credit and moves the deadline to a lease from now, so a line moves on even if
whoever should wake it dies.

A job that names a line in its options, and has never been claimed, is not delivered while that line holds jobs: the
claim puts it at the back of the line instead. So a long backlog of one key costs a worker nothing, and cannot overtake.

With `Feature.FAIR_KEYS`, the fair keys of a line's jobs take turns, one job each. The jobs without a fair key count as
one more key. Each key's jobs leave in the order in which they were held. A key goes behind the others when it is new to
the line, and after each turn. If a job is held again at its old place, its key is *owed* that turn, and goes ahead of
the keys that are not. Turns belong to keys and not to jobs, so a job that is revoked or expires does not use up its
key's turn. A line with several keys gives no ETAs.

A line that holds no job is deleted at its deadline.
"""

from __future__ import annotations

import msgspec

from bullwork.model.message import Line


class Wake(msgspec.Struct, frozen=True):
    queue: str
    line: Line
    #: The line's credit becomes at least this. A line that holds no job yet keeps it for those that come.
    count: int
    #: The line's deadline becomes this many seconds from now.
    delay: float
