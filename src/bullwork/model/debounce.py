"""When a debounced call is merged into the job that has its dedupe key. `Broker.enqueue` gives the whole rule."""

from __future__ import annotations

import hashlib

import msgspec

from bullwork.model.message import Options

#: `debounce_max`, as a multiple of `debounce`, unless the call gives one.
DEFAULT_MAX_FACTOR = 10


def likeness(task: str, options: Options) -> str:
    """A digest that is equal for two debounced calls only if they may be merged.

    A call of another task, or with another key, is different work, which a merge would drop. The digest also covers the
    options that stores act on when they first store a job, and that a merge therefore cannot replace.
    """
    work = (task, options.fair_key, options.order_key, options.key_rule)
    handling = (bool(options.debounce), options.follow_up, options.lifo, options.native)
    return hashlib.sha256(msgspec.json.encode((work, handling), order="sorted")).hexdigest()[:16]


def postponed(options: Options, called_at: float, first_called_at: float) -> float:
    """When a job is due after a call with these options was merged into it."""
    return min(called_at + (options.debounce or 0), first_called_at + (options.debounce_max or 0))
