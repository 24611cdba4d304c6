"""A job as it passes between producers, brokers and workers. Times are seconds since the epoch,
on the store's clock."""

from __future__ import annotations

import enum
import os
import time
from typing import Any

import msgspec

from bullwork.model.retry import Backoff

#: How many seconds a finished job is kept, unless the app has another `result_ttl`.
DEFAULT_RESULT_TTL = 86_400


class State(enum.StrEnum):
    """Where a job is in its life. Each member equals its name in lower case."""

    PENDING = "pending"
    SCHEDULED = "scheduled"
    STARTED = "started"
    RETRY = "retry"
    SUCCESS = "success"
    FAILURE = "failure"
    REVOKED = "revoked"

    @property
    def is_final(self) -> bool:
        return self in FINAL_STATES


WAITING_STATES = (State.PENDING, State.SCHEDULED, State.RETRY)
FINAL_STATES = frozenset({State.SUCCESS, State.FAILURE, State.REVOKED})


class Reason(enum.StrEnum):
    """Why a job ended in `failure` or `revoked`."""

    ERROR = "error"
    RETRIES_EXHAUSTED = "retries_exhausted"
    INVALID_DATA = "invalid_data"
    UNKNOWN_TASK = "unknown_task"
    TOO_MANY_REQUEUES = "too_many_requeues"
    TOO_MANY_REDELIVERIES = "too_many_redeliveries"
    REVOKED = "revoked"
    EXPIRED = "expired"
    REJECTED = "rejected"
    PURGED = "purged"
    SKIPPED = "skipped"

    @classmethod
    def _missing_(cls, value: object) -> Reason:
        """A reason that a newer release stored must not make the rest of the ending unreadable."""
        return cls.ERROR


class ErrorInfo(msgspec.Struct, frozen=True):
    """An error as text, so that any process can read it."""

    type: str
    message: str
    traceback: str = ""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


REVOKED_ERROR = ErrorInfo("JobRevoked", "the job was revoked")
PURGED_ERROR = ErrorInfo("JobRevoked", "the job's queue was purged")
NO_ERROR = ErrorInfo("Error", "no reason was stored")


class FailedAttempt(msgspec.Struct, frozen=True):
    error: ErrorInfo
    started_at: float | None = None
    finished_at: float | None = None
    worker: str | None = None


class Line(msgspec.Struct, frozen=True, array_like=True):
    """Names a line of held jobs, within a queue."""

    #: The lines of one group follow one rule, as those of one task do.
    group: str
    key: str


class Turn(msgspec.Struct, frozen=True):
    """Comes with a delivery that was let out of a line."""

    line: Line
    #: Rises along the line, among the jobs of one fair key.
    place: int
    #: The line held no other job when this one was claimed.
    is_last: bool


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the producer decided about a job. Only a debounced call changes it afterwards."""

    #: None leaves these three to the task, as the worker knows it.
    max_retries: int | None = None
    backoff: Backoff | None = None
    time_limit: float | None = None
    expires_at: float | None = None
    #: 1 is the most urgent; 0 is no priority, which runs last.
    priority: int = 0
    lifo: bool = False
    #: Fire and forget: delete the job as soon as it succeeds.
    discard: bool = False
    dedupe_key: str | None = None
    #: The key stays taken for this long after the enqueue, even if the job finishes sooner.
    dedupe_window: float | None = None
    #: With both, a call may be merged into the job that has its dedupe key, as `Broker.enqueue` says.
    debounce: float | None = None
    debounce_max: float | None = None
    #: Names what waits for this job. Any final state puts the job on its queue's follow-up list.
    follow_up: str | None = None
    #: The jobs to enqueue if this one does not succeed, as JSON. The job then has a `follow_up` too.
    on_error: str | None = None
    #: Context that travels with the job, such as a trace.
    headers: dict[str, str] | None = None
    #: Options that only the broker acts on, such as Bull's `removeOnComplete`.
    native: dict[str, Any] | None = None
    #: Set by a broker that could not read the stored job. The worker dead-letters it with this text.
    fault: str | None = None
    #: contracts/keys.py says what these two do.
    fair_key: str | None = None
    order_key: str | None = None
    #: Where those two came from, as a `KeyRule`, so that later code can tell if it would choose others.
    key_rule: str | None = None
    #: While this line holds jobs, the job joins it before its first delivery.
    line: Line | None = None

    @property
    def workflow(self) -> str | None:
        """The id of the workflow that the job is a step of."""
        return None if (self.follow_up or "").startswith((ON_ERROR, WAITER)) else self.follow_up


NO_OPTIONS = Options()
#: A `follow_up` is a workflow's id, or starts with `WAITER`, or is `ON_ERROR` if only handlers wait for the job.
WAITER, ON_ERROR = "waiter:", "on-error"


class Message(msgspec.Struct, gc=False):
    id: str
    task: str
    queue: str
    #: JSON, opaque to brokers.
    data: bytes
    enqueued_at: float
    options: Options = NO_OPTIONS
    #: `<holder>:<anything>`. With the queue and id, it names one delivery.
    token: str = ""
    #: When the job is, or last became, due.
    eta: float | None = None
    retries: int = 0
    redeliveries: int = 0
    requeues: int = 0
    history: tuple[FailedAttempt, ...] = ()
    #: A revoke is stored for this job.
    revoked: bool = False
    turn: Turn | None = None
    #: Only between a separate store and a transport: the store's name, and the job's generation in it.
    stamp: tuple[str, int] | None = None
    #: What a durable job waits for. It is stored with the counters, and is empty once the job has waited.
    wait: str | None = None

    @property
    def holder(self) -> str | None:
        """Of the latest delivery. None if there has been none, or if it was to one of Node's workers."""
        return self.token.partition(":")[0] or None


class Record(msgspec.Struct):
    """All that is stored about a job."""

    message: Message
    state: State
    value: bytes | None = None
    #: The final error. Errors of earlier attempts are in the message's history.
    error: ErrorInfo | None = None
    reason: Reason | None = None
    dead_letter: str | None = None
    progress: bytes | None = None
    started_at: float | None = None
    finished_at: float | None = None


def new_ids(count: int) -> list[str]:
    """Ids that cannot be guessed. They start with the time and rise, which keeps indexes on them compact."""
    stamp = f"{time.time_ns() // 1_000_000:011x}"
    return [stamp + tail for tail in sorted(os.urandom(9 * count).hex(" ", 9).split())]


def new_id() -> str:
    """As `new_ids`, in half the time."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(9).hex()}"
