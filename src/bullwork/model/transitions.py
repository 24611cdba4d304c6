"""What becomes of a delivery, as data.

The worker's policy chooses a transition. A broker stores it, together with the message's counters and failed attempts,
and decides nothing itself.
"""

from __future__ import annotations

from typing import ClassVar, TypeAlias, TypeGuard

import msgspec

from bullwork.model.effects import Effects
from bullwork.model.message import ErrorInfo, Line, Message, Reason, Record, State
from bullwork.support.checks import MAX_DURATION

#: The delay of a job that only an entry in its history will wake.
FOREVER = float(MAX_DURATION)


class Finish(msgspec.Struct, gc=False):
    """The job ends, in a final state."""

    message: Message
    state: State
    value: bytes = b"null"
    error: ErrorInfo | None = None
    reason: Reason | None = None
    #: For `failure`: the dead-letter queue that keeps the job, if any.
    dead_letter: str | None = None
    #: Only for a job with a follow-up.
    effects: Effects | None = None

    def record(self) -> Record:
        return Record(self.message, self.state, self.value, self.error, self.reason, self.dead_letter)


class Requeue(msgspec.Struct, gc=False):
    """The job is `pending` again at once."""

    message: Message
    #: What observers are told, such as `retry` for a retry without a backoff.
    state: State = State.PENDING
    #: Ahead of the other jobs of its priority.
    front: bool = False
    error: ErrorInfo | None = None
    reason: Reason | None = None


class Delay(msgspec.Struct, gc=False):
    """The job waits as `scheduled` or `retry`, and then joins the back of its queue."""

    message: Message
    state: State
    delay: float
    error: ErrorInfo | None = None
    reason: Reason | None = None
    #: For a durable job's wait: how many entries its history had. If more have been added since, the job is ready at
    #: once.
    seen: int | None = None


class Hold(msgspec.Struct, gc=False):
    """The job waits in a line until it is woken. It joins at the back, unless it was just let out of that same line, in
    which case it gets its old place again."""

    message: Message
    line: Line
    #: The line's deadline becomes this many seconds from now. None keeps the deadline, and makes a new line due at
    #: once.
    delay: float | None
    #: Identifies the limits under which the job was held. The store keeps it for the line's group, so that a worker
    #: with other limits can tell. If the group already has a different rule, its rule becomes empty, which matches no
    #: worker.
    rule: str = ""
    #: The expected seconds between starts from the line, after its deadline. Jobs' ETAs come from it. With 0 they have
    #: none.
    spacing: float = 0.0

    state: ClassVar[State] = State.SCHEDULED
    error: ClassVar[ErrorInfo | None] = None
    reason: ClassVar[Reason | None] = None

    @property
    def old_place(self) -> int | None:
        turn = self.message.turn
        return turn.place if turn is not None and turn.line == self.line else None


Outcome: TypeAlias = Finish | Requeue | Delay | Hold


def delay_of(outcome: Outcome) -> float:
    return outcome.delay if isinstance(outcome, Delay) else 0.0


def is_plain_success(outcome: Outcome) -> TypeGuard[Finish]:
    """True if storing it takes only the value, so that a broker can settle many such outcomes together."""
    options = outcome.message.options
    return outcome.state is State.SUCCESS and not (
        options.native or options.discard or options.dedupe_key or options.follow_up
    )
