"""Names the tasks whose jobs a worker will never see, which is a common first mistake."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence

from bullwork.client.runtime import Runtime

_MOST_NAMED = 5


def unserved_notice(app: Runtime, served: Sequence[str], *, as_flag: bool) -> str | None:
    """A one-line warning, or None. It gives the fix as a flag of the command, or as a keyword of `app.worker()`."""
    unserved = defaultdict[str, list[str]](list)
    for name, task in sorted(app.tasks.items()):
        queue = app.queue_of(task)
        if name == task.name and queue not in served:
            unserved[queue].append(name)
    if not unserved:
        return None
    listing = "; ".join(f"{queue!r} ({_some_of(names)})" for queue, names in unserved.items())
    queues = [*served, *unserved]
    fix = f"--queues {shlex.quote(','.join(queues))}" if as_flag else f"queues={queues!r}"
    return f"Some tasks go to queues that this worker does not serve: {listing}. If no other worker does, use {fix}"


def _some_of(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
