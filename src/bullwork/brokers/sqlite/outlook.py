"""Which of a worker's queues need a claim, and when."""

from __future__ import annotations

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from bullwork.brokers.sql.ranks import FAIR
from bullwork.brokers.sqlite.rows import as_json

NEVER = 1e300
#: Up to this many queues, asking about each costs less than first finding those that have jobs.
_FEW = 4

_FIRST = "(SELECT min(position) FROM bullwork_jobs WHERE queue = q.key AND state = '{}' AND rank = 0)"
_FIRST_EXPIRY = "(SELECT min(held_until) FROM bullwork_jobs WHERE queue = q.key AND held_until IS NOT NULL)"
_OUTLOOK = f"""
    SELECT q.key, q.name, q.paused,
        (SELECT max(rank) FROM bullwork_jobs WHERE queue = q.key AND state = 'pending') > {FAIR},
        min(coalesce({_FIRST.format("scheduled")}, {NEVER}), coalesce({_FIRST.format("retry")}, {NEVER})),
        min((SELECT min(due_at) FROM bullwork_lines WHERE queue = q.key), coalesce({_FIRST_EXPIRY}, {NEVER}))
    FROM json_each(?) AS wanted CROSS JOIN bullwork_queues AS q ON q.namespace = ? AND q.name = wanted.value
"""
# The queues that have a waiting job or a line. Each step jumps to the next queue in an index, so an empty queue costs
# nothing and a long one costs one step. A name may come several times, since DISTINCT would cost more than that.
_IN_USE = """
    WITH RECURSIVE found (kind, queue) AS (
        VALUES ('pending', 0), ('scheduled', 0), ('retry', 0), ('line', 0) UNION ALL
        SELECT kind, iif(
            kind = 'line',
            (SELECT min(queue) FROM bullwork_lines WHERE queue > previous.queue),
            (SELECT min(queue) FROM bullwork_jobs WHERE state = previous.kind AND queue > previous.queue)
        ) FROM found AS previous WHERE queue IS NOT NULL
    )
    SELECT name FROM found CROSS JOIN bullwork_queues ON key = queue AND +namespace = ?
"""


class QueueOutlook(msgspec.Struct, gc=False):
    """The columns of _OUTLOOK."""

    key: int
    name: str
    is_paused: bool
    #: None if no job is pending. The rank is compared in SQL, since a damaged row may hold any type there.
    has_fair_jobs: bool | None
    delayed_due_at: float
    #: When a line is due or a held job expires. None if it has no lines.
    line_due_at: float | None

    def needs_claim_at(self) -> float:
        """When a claim next has something to do. Even in a paused queue, it makes due jobs pending."""
        if self.is_paused:
            return self.delayed_due_at
        if self.has_fair_jobs is not None:
            return 0
        return min(self.delayed_due_at, NEVER if self.line_due_at is None else self.line_due_at)


class Outlook:
    def __init__(self, namespace: str, queues: Sequence[str]) -> None:
        self._namespace = namespace
        self._places = {name: place for place, name in enumerate(dict.fromkeys(queues))}

    def read(self, db: Connection) -> list[QueueOutlook]:
        """In the worker's order. It may leave out the queues that have no waiting job and no line."""
        if len(self._places) <= _FEW:
            names = list(self._places)
        else:
            in_use = {name for (name,) in db.execute(_IN_USE, (self._namespace,)) if name in self._places}
            names = sorted(in_use, key=self._places.__getitem__)
        if not names:
            return []
        return [QueueOutlook(*row) for row in db.execute(_OUTLOOK, (as_json(names), self._namespace))]
