"""The format in which the store keeps the jobs of a transport's queue. `change.py` is the one way to change them.

A queue's group `jobs-1:<queue>` holds these keys for each job:

  s:<id>      its `Entry`, which every change must compare and set
  m:<id>      its task and options as one line of JSON, and then its data
  h:<id>      its failed attempts
  r:<id>      its value, or its `Ending`
  p:<id>      its progress
  l:<id>      its log lines
  e:<n>:<id>  the values of its history, numbered from 0
  k:<id>      12 bytes of the hash of each of those values' keys

It also holds these keys for the whole queue:

  d:<key>     the id of the last job that took that dedupe key
  n:<n>       the counts of jobs by state, spread over shards so that writers seldom conflict
  store       a random name for this group, which its messages carry
  resent      when all waiting jobs were last sent again, because the store was found to have gone back to a snapshot

A message whose job has no entry is dropped if one of the following shows that the job was deleted on purpose. Otherwise
the store must have lost the job, and it runs.

  gone        the jobs that were enqueued by this time were purged
  expired     the jobs whose messages were due by this time ended and were deleted
  t:<hash>    a tombstone for one deleted job that `expired` does not cover, with the time when its last message is due

The queue's lines of held jobs are in that group too (`lines.py`), and so are the jobs of each order key
(`order_lists.py`). The other groups are indexes. A failed change may leave too much in them, but never too little.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from bullwork.model.message import (
    FINAL_STATES,
    WAITING_STATES,
    ErrorInfo,
    FailedAttempt,
    Line,
    Message,
    Options,
    Reason,
    Record,
    State,
)
from bullwork.support.checks import DEAD_LETTER_QUEUE
from bullwork.support.stored import readable

QUEUES = "queues-1"
#: For each queue, the longest `result_ttl` of any of its workers. It applies to jobs that have no `keep_until`.
LONGEST_TTLS = "longest-ttls-1"
SHARDS = tuple(f"n:{shard}" for shard in range(32))
#: The name under which the shards count dead letters.
DEAD = "dead"
#: The name under which they count how often a job has been delayed. That count only rises.
DELAYS = "delays"
RECORD_PARTS = "smhrp"
#: A held job has a spare message that is delayed by this many seconds, so that it survives if the store loses it.
#: It is a power of two, so that one delay queue covers the whole wait.
SPARE_DELAY = 2048.0
DELAYED_STATES = (State.SCHEDULED, State.RETRY)


class Groups:
    def __init__(self, queue: str) -> None:
        self.jobs = f"jobs-1:{queue}"
        #: For each token, when the lease of each of its jobs ends.
        self.leases = f"leases-1:{queue}"
        #: Jobs whose latest message may not have reached the broker.
        self.unsent = f"unsent-1:{queue}"
        #: Finished jobs by when they may be deleted, and those without such a time by when they ended.
        self.expiring, self.ended = f"expiring-1:{queue}", f"ended-1:{queue}"
        self.tombstones = f"tombstones-1:{queue}"
        self.audit, self.audited = f"audit-1:{queue}", f"audited-1:{queue}"
        self.dead = f"dead-1:{queue}"
        self.follow_ups = f"follow-ups-1:{queue}"
        self.key_rules = f"key-rules-1:{queue}"


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    state: State
    #: This also tells the job apart from an earlier one that had the same id.
    enqueued_at: float
    #: Goes up whenever a new message is sent for the job. Older messages are dropped.
    generation: int = 1
    #: The token of the delivery that owns the job, or that settled it last.
    token: str = ""
    started_at: float | None = None
    finished_at: float | None = None
    #: For a held job: when its spare message is due at the latest.
    eta: float | None = None
    retries: int = 0
    redeliveries: int = 0
    requeues: int = 0
    revoked: bool = False
    dead: bool = False
    has_follow_up: bool = False
    owes_follow_up: bool = False
    dedupe_key: str | None = None
    #: Until when the key stays taken after the job has ended.
    dedupe_until: float = 0.0
    # An older release drops the fields from here on when it rewrites an entry.
    #: The latest time at which any of the job's messages is due. 0 if that is not known.
    last_due: float = 0.0
    #: Until when the process that ended the job promised to keep it.
    keep_until: float | None = None
    #: The line and place in which the job is held. After it is let out, they stay until that delivery is settled.
    line: Line | None = None
    place: int = 0
    wait: str | None = None
    history_length: int = 0
    order_key: str | None = None
    #: The microsecond at which it joined that key. It tells rekeying the order of jobs that were enqueued together.
    order_place: int = 0
    #: It is behind another job of its order key. It is `scheduled`, has no message, and keeps its own `eta` for later.
    blocked: bool = False

    @property
    def is_held(self) -> bool:
        return self.line is not None and self.state is State.SCHEDULED

    @property
    def has_message(self) -> bool:
        """Every waiting job should have a message, unless it is blocked or is a durable job that waits for ever."""
        waits_for_ever = self.state is State.SCHEDULED and self.wait and self.eta is None
        return self.state in WAITING_STATES and not (self.blocked or waits_for_ever)

    def holds_key(self, now: float) -> bool:
        return self.state not in FINAL_STATES or now < self.dedupe_until


class Ending(msgspec.Struct, omit_defaults=True):
    error: ErrorInfo | None = None
    reason: Reason | None = None
    dead_letter: str | None = None


class _Call(msgspec.Struct, array_like=True):
    task: str
    options: Options


# One value that cannot be read must not stop the work on others. Without its entry, a job counts as one that the
# store has lost, so its message still runs it.
read_entry = partial(readable, msgspec.json.Decoder(Entry).decode)
_read_counts = partial(readable, msgspec.json.Decoder(dict[str, int]).decode)
_read_call = partial(readable, msgspec.json.Decoder(_Call).decode)
_read_history = partial(readable, msgspec.json.Decoder(tuple[FailedAttempt, ...]).decode)
_read_ending = partial(readable, msgspec.json.Decoder(Ending).decode)
_UNREADABLE_CALL = _Call("", Options(fault="its task and options in the store cannot be read"))
_UNREADABLE_ENDING = Ending(ErrorInfo("Unreadable", "the job's error in the store cannot be read"), Reason.ERROR)


def read_counts(stored: bytes | None) -> dict[str, int]:
    return _read_counts(stored) or {}


def read_history(stored: bytes | None) -> tuple[FailedAttempt, ...]:
    return _read_history(stored) or ()


def read_call(stored: bytes) -> tuple[str, Options, bytes]:
    """A job's task, options and data."""
    line, _, data = stored.partition(b"\n")
    call = _read_call(line) or _UNREADABLE_CALL
    return call.task, call.options, data


def entries_in(page: Iterable[tuple[str, bytes]]) -> dict[str, Entry]:
    return {key[2:]: entry for key, value in page if key.startswith("s:") and (entry := read_entry(value))}


def history_key(id: str, place: int) -> str:
    return f"e:{place}:{id}"


def to_record(queue: str, id: str, entry: Entry | None, parts: Sequence[bytes | None]) -> Record | None:
    """`parts` are the job's values for the letters of `RECORD_PARTS`."""
    _, body, history, result, progress = parts
    if entry is None or body is None:
        return None
    task, options, data = read_call(body)
    eta = None if entry.blocked else entry.eta
    message = Message(
        id, task, queue, data, entry.enqueued_at, options, entry.token, eta, entry.retries, entry.redeliveries,
        entry.requeues, read_history(history), entry.revoked, wait=entry.wait,
    )  # fmt: skip
    record = Record(message, entry.state, progress=progress, started_at=entry.started_at, finished_at=entry.finished_at)
    if entry.state is State.SUCCESS:
        record.value = result
    elif result is not None:
        ending = _read_ending(result) or replace(
            _UNREADABLE_ENDING, dead_letter=DEAD_LETTER_QUEUE if entry.dead else None
        )
        record.error, record.reason, record.dead_letter = msgspec.structs.astuple(ending)
    return record
