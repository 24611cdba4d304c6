"""How the store keeps the jobs of a transport's queue, and the one way to change them.

A queue's group `jobs-1:<queue>` holds:
  s:<id>   the job's `Entry`, which every change must compare and set
  m:<id>   its task and options as one line of JSON, then its data
  h:<id>   its failed attempts      r:<id>   its value, or its `Ending`
  p:<id>   its progress             l:<id>   its log lines
  e:<n>:<id> its history's values, from 0      k:<id>   12 bytes of the hash of each one's key
  d:<key>  the id of the last job to take that dedupe key
  n:<n>    counts by state, in shards that add up, so that writers seldom meet
  store    a random name for this group, which its messages carry
  gone     messages of jobs that were enqueued by this time, and have no entry, were purged
  expired  messages that were due by this time, and have no entry, are of jobs that ended and were deleted
  t:<hash> a tombstone: when the last message is due of a deleted job that `expired` does not cover
  resent   when all waiting jobs were last sent again, because the store was found to have gone back
Any other message without an entry is of a job that the store has lost, and runs.
The queue's lines of held jobs are there too (`lines`), and so are the jobs of each order key (`order_lists`). The other
groups are indexes. A failed change may leave too much in them, never too little.
"""

from __future__ import annotations

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import Ledger, Write
from bullwork.brokers.split import expiry
from bullwork.brokers.split.line_index import Additions, Hint
from bullwork.brokers.split.lines import StoredLine, keys_of
from bullwork.brokers.split.order_lists import Member, OrderLists
from bullwork.brokers.split.reading import read_time
from bullwork.brokers.split.transaction import Transaction, encode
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
#: By queue: the longest `result_ttl` that a worker has announced. It is for jobs that ended without a promise.
LONGEST_TTLS = "longest-ttls-1"
SHARDS = tuple(f"n:{shard}" for shard in range(32))
#: Counted beside the states.
DEAD = "dead"
#: So is how often a job has been delayed. It only rises.
DELAYS = "delays"
RECORD_PARTS = "smhrp"
#: A held job has a spare message that is delayed by this many seconds, so that it survives if the store loses it.
#: RabbitMQ waits out a power of two in one step.
SPARE_DELAY = 2048.0
_TIME_TO_SEND = 60.0
DELAYED_STATES = (State.SCHEDULED, State.RETRY)
# A message may reach a worker long after it is due.
_TOMBSTONE_MARGIN = 86_400


class Groups:
    def __init__(self, queue: str) -> None:
        self.jobs = f"jobs-1:{queue}"
        #: By token: when the lease of each of its jobs ends.
        self.leases = f"leases-1:{queue}"
        #: Jobs whose latest message may not have reached the broker.
        self.unsent = f"unsent-1:{queue}"
        #: Finished jobs by when they may go, and those without such a time by when they ended.
        self.expiring, self.ended = f"expiring-1:{queue}", f"ended-1:{queue}"
        self.tombstones = f"tombstones-1:{queue}"
        self.audit, self.audited = f"audit-1:{queue}", f"audited-1:{queue}"
        self.dead = f"dead-1:{queue}"
        self.follow_ups = f"follow-ups-1:{queue}"
        self.key_rules = f"key-rules-1:{queue}"


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    state: State
    #: Tells this job from an earlier one with its id.
    enqueued_at: float
    #: Goes up whenever a new message is sent for the job. Older messages are dropped.
    generation: int = 1
    #: Of the delivery that owns the job, or that settled it last.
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
    #: Where the job is held. From when it is let out until that delivery is settled: where it was.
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
        """Every waiting job should have one, but for a blocked one and a durable one that waits with no time limit."""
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


def _tombstone(id: str, enqueued_at: float) -> str:
    return "t:" + hashlib.sha256(encode((id, enqueued_at))).hexdigest()[:20]


def to_record(queue: str, id: str, entry: Entry | None, parts: Sequence[bytes | None]) -> Record | None:
    """From the values of `RECORD_PARTS`."""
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


class Change(Transaction):
    """Reads some jobs of a queue, and then stores what was done to them: all of it, or none if any has changed."""

    def __init__(self, ledger: Ledger, queue: str, result_ttl: float | None = None) -> None:
        self.groups = Groups(queue)
        super().__init__(ledger, self.groups.jobs)
        self._result_ttl = result_ttl
        self.queue = queue
        self.entries: dict[str, Entry] = {}
        self.store = ""
        self._marks = dict.fromkeys(("gone", "expired", "resent"), 0.0)
        #: The jobs that need a new message, and the key that says so until it is sent.
        self.unsent: list[str] = []
        self.unsent_key = os.urandom(8).hex()
        #: The jobs whose order key has passed to them. `Outbox.change` sends these, since any change can have some.
        self.unblocked: list[str] = []
        #: The jobs whose waiters should look again.
        self.ended: list[str] = []
        #: The keys to note in each index of `expiry`, by index and time.
        self._notes = defaultdict[tuple[str, float], list[str]](list)
        #: After the commit: what consumers should know about the lines.
        self.hint: Hint | None = None
        self._lines: dict[Line, StoredLine] = {}
        #: Places that jobs have left, in lines that have yet to be read.
        self._vacated: list[tuple[Line, int]] = []
        #: Jobs that have ended or gone, and have yet to be taken off their order key's list.
        self._leaving: list[Member] = []
        self._key_rules: dict[str, bytes | None] = {}
        self._touched: dict[str, Entry] = {}
        self._counts = Counter[str]()
        self._shard = random.choice(SHARDS)

    @property
    def unblocked_key(self) -> str:
        return f"{self.unsent_key}+"

    @property
    def orders(self) -> OrderLists:
        return OrderLists(self)

    async def load(self, ids: Iterable[str], keys: Sequence[str] = ()) -> None:
        """Reads those jobs' entries into `entries`, and any other keys for `value`."""
        ids = [id for id in ids if f"s:{id}" not in self.read]
        own = () if "store" in self.read else ("store", *self._marks, self._shard)
        await self.fetch([*[f"s:{id}" for id in ids], *own, *keys])
        self.entries.update({id: entry for id in ids if (raw := self.read[f"s:{id}"]) and (entry := read_entry(raw))})
        if own:
            self.store = (self.read["store"] or b"").decode(errors="replace") or os.urandom(4).hex()
            self._marks = {name: read_time(self.read[name]) for name in self._marks}

    async def load_tombstones(self, messages: Iterable[Message]) -> None:
        await self.load((), [_tombstone(message.id, message.enqueued_at) for message in messages])

    def has_deleted(self, message: Message) -> bool:
        """For a message without an entry: whether its job was deleted on purpose, and not lost."""
        return (
            message.enqueued_at <= self._marks["gone"]
            or max(message.enqueued_at, message.eta or 0) <= self._marks["expired"]
            or self.read.get(_tombstone(message.id, message.enqueued_at)) is not None
        )

    def resend_all(self, evidence: Message) -> None:
        """For a message that shows that the store has gone back. Other jobs may then have lost theirs. The many
        messages from before one such finding do not cause another."""
        if evidence.enqueued_at > self._marks["resent"]:
            self._raise_mark("resent", max(self.now, evidence.enqueued_at))
            self.indexes.append(Write(self.groups.unsent, {"everything": encode((self.now, None))}))

    def line(self, line: Line) -> StoredLine:
        """Its keys must have been loaded."""
        if line not in self._lines:
            self._lines[line] = StoredLine(self, line)
        return self._lines[line]

    def depend_on(self, id: str) -> None:
        self.value(f"s:{id}")

    def add(self, message: Message, state: State, generation: int = 1) -> Entry:
        """Follow it with `join_orders`."""
        id, options = message.id, message.options
        entry = self.entries[id] = self._touched[id] = Entry(
            state, message.enqueued_at, generation, "", None, None, message.eta, message.retries,
            message.redeliveries, message.requeues,
        )  # fmt: skip
        entry.last_due = max(message.enqueued_at, message.eta or 0)
        entry.has_follow_up, entry.order_key = options.follow_up is not None, options.order_key
        if options.dedupe_key is not None:
            entry.dedupe_key = options.dedupe_key
            entry.dedupe_until = message.enqueued_at + options.dedupe_window if options.dedupe_window else 0.0
        self.set_call(message)
        self._count(state)
        return entry

    def set_call(self, message: Message) -> None:
        self.changes[f"m:{message.id}"] = b"\n".join((encode((message.task, message.options)), message.data))
        if message.options.key_rule:
            self._key_rules[message.options.key_rule] = b"1"

    def touch(self, id: str) -> Entry:
        """Returns the entry, which will be stored as it is then."""
        entry = self._touched[id] = self.entries[id]
        return entry

    def move(self, id: str, state: State) -> Entry:
        """Returns the entry, to which more may be done."""
        entry = self.touch(id)
        was_held = self._leave_line(entry)
        if not (state is State.STARTED or (was_held and state is State.PENDING)):
            entry.line = None
        self._counts[entry.state] -= 1
        self._count(state)
        entry.state = state
        return entry

    def _count(self, state: State) -> None:
        self._counts[state] += 1
        if state in DELAYED_STATES:
            self._counts[DELAYS] += 1

    def line_up(self, id: str, state: State = State.PENDING) -> Entry:
        entry = self.move(id, state)
        entry.generation += 1
        self.unsent.append(id)
        return entry

    def hold(self, id: str, line: Line, old_place: int | None = None) -> None:
        entry = self.move(id, State.SCHEDULED)
        entry.line, entry.place = line, self.line(line).add(id, old_place)
        self.renew_spare(id)

    def renew_spare(self, id: str) -> None:
        entry = self.touch(id)
        entry.generation, entry.eta = entry.generation + 1, self.now + SPARE_DELAY + _TIME_TO_SEND
        self.unsent.append(id)

    def _leave_line(self, entry: Entry) -> bool:
        if entry.line is None or not entry.is_held:
            return False
        if entry.line in self._lines:
            self._lines[entry.line].vacate(entry.place)
        else:
            self._vacated.append((entry.line, entry.place))
        return True

    async def join_orders(self, ids: Iterable[str]) -> None:
        """Puts those with an order key last in it. One that then waits behind another is blocked, and not sent."""
        if not (members := [Member(key, id) for id in ids if (key := self.entries[id].order_key) is not None]):
            return
        await self._pass_orders_on()
        await self.orders.load(members)
        for place, member in enumerate(members, int(self.now * 1e6)):
            entry = self.touch(member.id)
            entry.order_place = place
            if not self.orders.add(member) and entry.state in WAITING_STATES:
                self.move(member.id, State.SCHEDULED).blocked = True
        self.unsent = [id for id in self.unsent if not self.entries[id].blocked]

    async def unblock(self, firsts: Sequence[Member]) -> None:
        """For jobs that are first of their order keys. One whose entry is lost passes its key on."""
        await self.load([member.id for member in firsts])
        for member in firsts:
            if (entry := self.entries.get(member.id)) and entry.state not in FINAL_STATES:
                self.release(member.id)
            else:
                self._leaving.append(member)

    def release(self, id: str) -> None:
        """Lets the job run, if it is blocked."""
        if (entry := self.entries[id]).blocked:
            eta = max(entry.eta or 0, self.now)
            self.move(id, State.SCHEDULED if eta > self.now else State.PENDING)
            entry.blocked, entry.eta, entry.generation = False, eta, entry.generation + 1
            self.unblocked.append(id)

    def _leave_order(self, id: str, entry: Entry) -> None:
        if entry.order_key is not None and entry.state not in FINAL_STATES:
            entry.blocked = False
            self._leaving.append(Member(entry.order_key, id))

    async def _pass_orders_on(self) -> None:
        while leaving := self._leaving:
            self._leaving = []
            await self.orders.load(leaving)
            firsts = {first: None for member in leaving if (first := self.orders.remove(member))}
            gone = set(leaving)
            await self.unblock([first for first in firsts if first not in gone])

    def finish(self, id: str, state: State, result: bytes, *, dead: bool = False) -> None:
        self._leave_order(id, self.entries[id])
        entry = self.move(id, state)
        entry.finished_at, entry.revoked = self.now, False
        self.changes[f"r:{id}"] = result
        self.ended.append(id)
        if dead:
            self.set_dead(entry, True)
            entry.keep_until = None
            self.indexes.append(Write(self.groups.dead, {id: b"%r" % self.now}))
        else:
            entry.keep_until = None if self._result_ttl is None else self.now + self._result_ttl
            self.expire_later(id)
        if entry.has_follow_up:
            entry.owes_follow_up = True
            self.indexes.append(Write(self.groups.follow_ups, {id: b"%r" % self.now}))

    def set_dead(self, entry: Entry, dead: bool) -> None:
        self._counts[DEAD] += dead - entry.dead
        entry.dead = dead

    def expire_later(self, id: str) -> None:
        """Makes a sweep look at the job once its time is up."""
        if (entry := self.entries[id]).keep_until is None:
            self._notes[self.groups.ended, self.now].append(id)
        else:
            self._notes[self.groups.expiring, max(entry.keep_until, entry.dedupe_until)].append(id)

    async def forget(self, ids: Sequence[str], *, mark: Literal["gone", "expired"] | None = None) -> None:
        """Deletes the jobs, and sees to it that a message of theirs that is still on its way will be dropped.

        That takes a tombstone for each, unless one of the marks is raised. A mark also covers all earlier jobs, and
        would drop those that the store has lost. So it is only for a purge, and for jobs that ended long ago.
        """
        keys = {id: f"d:{key}" for id in ids if (key := self.entries[id].dedupe_key) is not None}
        await self.load((), list(keys.values()))
        for id in ids:
            entry = self.entries.pop(id)
            self._touched.pop(id, None)
            self.depend_on(id)
            self._leave_line(entry)
            self._leave_order(id, entry)
            self.set_dead(entry, False)
            self._counts[entry.state] -= 1
            self.changes.update({f"{part}:{id}": None for part in f"{RECORD_PARTS}l"})
            if entry.history_length:
                self.changes.update({history_key(id, place): None for place in range(entry.history_length)})
                self.changes[f"k:{id}"] = None
            if id in keys and self.value(keys[id]) == id.encode():
                self.changes[keys[id]] = None
            # A message that was sent twice may run a plain job again, but must not run an ordered one out of turn.
            if not mark and entry.generation == 1 and entry.state is State.SUCCESS and entry.order_key is None:
                continue  # Its first delivery has used up its only message.
            due = max(entry.last_due, entry.eta or 0)
            if mark == "gone" or not entry.last_due:
                self._raise_mark("gone", entry.enqueued_at)
            elif mark == "expired" and due <= self.now:
                self._raise_mark("expired", due)
            else:
                self.changes[key := _tombstone(id, entry.enqueued_at)] = b"%r" % due
                self._notes[self.groups.tombstones, due // 3600 * 3600 + _TOMBSTONE_MARGIN].append(key)

    async def remove_tombstones(self, keys: Sequence[str]) -> None:
        await self.load((), keys)
        for key in keys:
            self._raise_mark("expired", read_time(self.value(key)))
            self.changes[key] = None

    def _raise_mark(self, name: str, to: float) -> None:
        if to > self._marks[name]:
            self.value(name)
            self._marks[name], self.changes[name] = to, b"%r" % to

    async def commit(self) -> bool:
        if self._leaving:
            await self._pass_orders_on()
        if self._lines or self._vacated:
            await self._save_lines()
        changes, expect, read = self.changes, self._expect, self.read
        for id, entry in self._touched.items():
            if entry.eta and 0 < entry.last_due < entry.eta:
                entry.last_due = entry.eta
            key = f"s:{id}"
            changes[key], expect[key] = encode(entry), read[key]
        writes = self.indexes
        for (index, at), keys in self._notes.items():
            writes += expiry.noted(index, keys, at)
        if self.unsent:
            writes.append(Write(self.groups.unsent, {self.unsent_key: encode((self.now, self.unsent))}))
        if self.unblocked:
            writes.append(Write(self.groups.unsent, {self.unblocked_key: encode((self.now, self.unblocked))}))
        if self._key_rules:
            writes.append(Write(self.groups.key_rules, self._key_rules))
        if any(self._counts.values()):
            self._counts.update(read_counts(self.value(self._shard)))
            counts = {str(name): count for name, count in self._counts.items() if count}
            changes[self._shard] = encode(counts) if counts else None
        if changes and read["store"] is None:
            expect["store"], changes["store"] = None, self.store.encode()
            writes.append(Write(QUEUES, {self.queue: b"0"}, keep_existing=True))
        return await self.write()

    async def _save_lines(self) -> None:
        await self.fetch(keys_of([line for line, _ in self._vacated]))
        for line, place in sorted(self._vacated, key=lambda each: each[1]):
            self.line(line).vacate(place)
        additions = Additions(self.queue)
        for stored in self._lines.values():
            stored.save(additions)
        if additions.hint.has_credit or additions.hint.due_at:
            self.hint = additions.hint
        self.indexes += additions.writes()
