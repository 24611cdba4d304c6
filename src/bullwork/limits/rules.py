"""What a task's limits ask of the store, and which lines its answers wake. No I/O."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from bullwork.brokers.contracts import Wake
from bullwork.brokers.contracts.permits import Answer, Rule
from bullwork.model.definition import TaskDefinition
from bullwork.model.message import Line, Message
from bullwork.model.transitions import Hold

# The lines of one limit are due this far apart, the most urgent first.
_HEAD_START = 0.002
_LONG_WAIT = 5.0


class Limit:
    """The limits of one task or one `limit_group`, as this code declares them."""

    def __init__(self, task: TaskDefinition, *group: TaskDefinition) -> None:
        #: For a group this is any one of its tasks, since they all declare the same limits.
        self.task = task
        options, rate = task.options, task.options.rate_limit
        starts, period = (rate.starts, rate.period) if rate else (0, 0.0)
        self.rule = Rule(options.max_concurrency or 0, starts, period)
        members = sorted({f"{each.options.limit_key or ''} {each.name}" for each in (task, *group)})
        #: Differs between two versions of the code that would treat a line differently.
        self.version = f"{self.rule.concurrency} {starts}/{period} {' '.join(members)}"
        self._spacing = period / starts if starts else 0.0

    def hold(self, message: Message, line: Line, delay: float | None) -> Hold:
        return Hold(message, line, delay, self.version, self._spacing)

    def wakes(self, key: str, answer: Answer, lease: float) -> Iterator[Wake]:
        """Offers all the room to each waiting line, since any of them may be empty or paused.

        If there is no room, each line's deadline is set to the time when there may be some.
        """
        lines = sorted(map(_parse_line_name, answer.waiting))
        count, delay = answer.room, lease if answer.room else answer.wait
        if not count and delay > _LONG_WAIT:
            # One job goes out only to be held again, because only a hold records this code's version and spacing.
            count = 1
        for rank, (_, priority, queue) in enumerate(lines):
            yield Wake(queue, self.task.line_for(key, priority), count, delay + rank * _HEAD_START)


def line_name(message: Message) -> str:
    """Names a job's line among those of its limit."""
    return f"{message.options.priority}@{message.queue}"


@functools.lru_cache(maxsize=256)
def _parse_line_name(name: str) -> tuple[bool, int, str]:
    """Sorts the most urgent first, and a line with no priority last."""
    priority, _, queue = name.partition("@")
    return priority == "0", int(priority), queue
