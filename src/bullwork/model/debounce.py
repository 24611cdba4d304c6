"""When a debounced call is merged into the job that has its dedupe key. `Broker.enqueue` gives the whole rule."""

from __future__ import annotations

import hashlib

import msgspec

from bullwork.model.message import Options

#: `debounce_max`, as a multiple of `debounce`, unless the call gives one.
DEFAULT_MAX_FACTOR = 10


def likeness(task: str, options: Options) -> str:
    """Equal for debounced calls that may be merged. A call of another task, or under another key, is other work, which
    a merge would drop. The rest of this is what stores act on apart from the options that a merge replaces."""
    work = (task, options.fair_key, options.order_key, options.key_rule)
    handling = (bool(options.debounce), options.follow_up, options.lifo, options.native)
    return hashlib.sha256(msgspec.json.encode((work, handling), order="sorted")).hexdigest()[:16]


def postponed(options: Options, called_at: float, first_called_at: float) -> float:
    """When a job is due after a call with these options was merged into it."""
    return min(called_at + (options.debounce or 0), first_called_at + (options.debounce_max or 0))
