"""A job as it passes between producers, brokers and workers. Times are epoch seconds on the store's clock."""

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
    """Where a job is in its life. Each member equals its name in lower case, such as `"pending"`."""

    #: Ready to run, and waiting for a worker.
    PENDING = "pending"
    #: Waiting for something else first, such as its ETA, a limit or a signal.
    SCHEDULED = "scheduled"
    #: A worker is running it.
    STARTED = "started"
    #: An attempt failed, and the job is waiting for its backoff to end.
    RETRY = "retry"
    #: The handler returned.
    SUCCESS = "success"
    #: The job failed and will not be tried again.
    FAILURE = "failure"
    #: The job was cancelled, expired, or was rejected by its handler.
    REVOKED = "revoked"

    @property
    def is_final(self) -> bool:
        """True for `success`, `failure` and `revoked`, in which the job has ended."""
        return self in FINAL_STATES


WAITING_STATES = (State.PENDING, State.SCHEDULED, State.RETRY)
FINAL_STATES = frozenset({State.SUCCESS, State.FAILURE, State.REVOKED})


class Reason(enum.StrEnum):
    """Why a job ended in `failure` or `revoked`. Each member equals its name in lower case."""

    #: The handler raised an error, and the job has no retries or none for that error.
    ERROR = "error"
    #: The handler raised an error, and the job has used all its retries.
    RETRIES_EXHAUSTED = "retries_exhausted"
    #: The job's data does not fit its task.
    INVALID_DATA = "invalid_data"
    #: No worker knew the job's task.
    UNKNOWN_TASK = "unknown_task"
    #: The job was put back more often than the worker's `max_requeues` allows.
    TOO_MANY_REQUEUES = "too_many_requeues"
    #: Too many workers were lost while they were running the job.
    TOO_MANY_REDELIVERIES = "too_many_redeliveries"
    #: Someone cancelled the job.
    REVOKED = "revoked"
    #: Its `expires` passed before an attempt could start.
    EXPIRED = "expired"
    #: The handler raised `Reject`.
    REJECTED = "rejected"
    #: Its queue was purged.
    PURGED = "purged"
    #: It is a step of a workflow, and was not run because another step did not succeed.
    SKIPPED = "skipped"

    @classmethod
    def _missing_(cls, value: object) -> Reason:
        """Reads a reason from a newer release as `error`, so that the rest of the job can still be read."""
        return cls.ERROR


class ErrorInfo(msgspec.Struct, frozen=True):
    """An error as text, so that any process can read it. `str()` gives "Type: message"."""

    #: The name of the exception's class.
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
    #: The job's position in the line. It increases along the line, among the jobs of one fair key.
    place: int
    #: The line held no other job when this one was claimed.
    is_last: bool


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the producer decided about a job. Only a debounced call changes it afterwards."""

    #: If this or one of the next two is None, the worker uses its own task's value.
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
    #: With this and `debounce_max`, a call may be merged into the job that has its dedupe key. See `Broker.enqueue`.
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
    #: `brokers/contracts/keys.py` says what the fair key and the order key do.
    fair_key: str | None = None
    order_key: str | None = None
    #: Where the two keys came from, as a `KeyRule`, so that a later version of the task can tell if it would choose
    #: others.
    key_rule: str | None = None
    #: The line of the task's limit. If that line holds other jobs, this one joins it before its first delivery.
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
    #: The store's name, and the job's generation in that store. It is set only between a separate store and a
    #: transport.
    stamp: tuple[str, int] | None = None
    #: What a durable job is waiting for. It is stored with the counters, and is an empty string once the wait is over.
    wait: str | None = None

    @property
    def holder(self) -> str | None:
        """The worker that got the latest delivery. None if there has been none, or if that was one of Node's."""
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
    """One id like those of `new_ids`, in half the time."""
    return f"{time.time_ns() // 1_000_000:011x}{os.urandom(9).hex()}"
