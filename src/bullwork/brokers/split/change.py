"""The one way to change the jobs of a transport's queue. It keeps their counts, lines and indexes in step with them."""

from __future__ import annotations

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from bullwork.brokers.contracts import Ledger, Write
from bullwork.brokers.split import entries, expiry
from bullwork.brokers.split.entries import (
    DEAD,
    DELAYED_STATES,
    DELAYS,
    QUEUES,
    RECORD_PARTS,
    SHARDS,
    Entry,
    Groups,
    history_key,
    read_counts,
    read_entry,
)
from bullwork.brokers.split.line_index import Additions, Hint
from bullwork.brokers.split.lines import StoredLine, keys_of
from bullwork.brokers.split.order_lists import Member, OrderLists
from bullwork.brokers.split.reading import read_time
from bullwork.brokers.split.transaction import Transaction, encode
from bullwork.model.message import (
    FINAL_STATES,
    WAITING_STATES,
    Line,
    Message,
    State,
)

# A spare message is expected to have been sent within this time.
_TIME_TO_SEND = 60.0
# A message may reach a worker long after it is due.
_TOMBSTONE_MARGIN = 86_400


def _tombstone(id: str, enqueued_at: float) -> str:
    return "t:" + hashlib.sha256(encode((id, enqueued_at))).hexdigest()[:20]


class Change(Transaction):
    """Reads some jobs of a queue, and then stores everything that was done to them.

    If another writer has changed one of them meanwhile, `commit` stores nothing, and `Outbox.change` starts again.
    """

    def __init__(self, ledger: Ledger, queue: str, result_ttl: float | None = None) -> None:
        self.groups = Groups(queue)
        super().__init__(ledger, self.groups.jobs)
        self._result_ttl = result_ttl
        self.queue = queue
        self.entries: dict[str, Entry] = {}
        self.store = ""
        self._marks = dict.fromkeys(("gone", "expired", "resent"), 0.0)
        #: The jobs that need a new message, and the key under which the outbox lists them until it is sent.
        self.unsent: list[str] = []
        self.unsent_key = os.urandom(8).hex()
        #: The jobs that are now first of their order keys. Any change can have some, so `Outbox.change` sends them.
        self.unblocked: list[str] = []
        #: The jobs whose waiters should look again.
        self.ended: list[str] = []
        #: The keys to list in the indexes of `expiry.py`, by index and time.
        self._expiring = defaultdict[tuple[str, float], list[str]](list)
        #: What consumers should be told about the lines. `commit` sets it.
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
        """Whether the job of a message that has no entry was deleted on purpose, rather than lost."""
        return (
            message.enqueued_at <= self._marks["gone"]
            or max(message.enqueued_at, message.eta or 0) <= self._marks["expired"]
            or self.read.get(_tombstone(message.id, message.enqueued_at)) is not None
        )

    def resend_all(self, evidence: Message) -> None:
        """Has all waiting jobs sent again, because this message shows that the store has gone back to a snapshot.

        Messages that were enqueued before the last such resend do not cause another, since there can be many of them.
        """
        if evidence.enqueued_at > self._marks["resent"]:
            self._raise_mark("resent", max(self.now, evidence.enqueued_at))
            self.indexes.append(Write(self.groups.unsent, {"everything": encode((self.now, None))}))

    def line(self, line: Line) -> StoredLine:
        """The keys that `keys_of` names for the line must have been loaded."""
        if line not in self._lines:
            self._lines[line] = StoredLine(self, line)
        return self._lines[line]

    def depend_on(self, id: str) -> None:
        """Makes the commit fail if another writer changes the job's entry first."""
        self.value(f"s:{id}")

    def add(self, message: Message, state: State, generation: int = 1) -> Entry:
        """Adds a job. The caller must call `join_orders` afterwards."""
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
        """Returns the entry, for the caller to change. The commit will store it."""
        entry = self._touched[id] = self.entries[id]
        return entry

    def move(self, id: str, state: State) -> Entry:
        """Puts the job in this state, and returns its entry as `touch` does."""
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

    def move_and_resend(self, id: str, state: State = State.PENDING) -> Entry:
        """Moves the job, and lists it as needing a new message, which outdates all its earlier ones."""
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
        entry.generation, entry.eta = entry.generation + 1, self.now + entries.SPARE_DELAY + _TIME_TO_SEND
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
        """Adds each job with an order key to the end of its list. One that is not first is blocked, and not sent."""
        if not (members := [Member(key, id) for id in ids if (key := self.entries[id].order_key) is not None]):
            return
        await self._advance_order_lists()
        await self.orders.load(members)
        for place, member in enumerate(members, int(self.now * 1e6)):
            entry = self.touch(member.id)
            entry.order_place = place
            if not self.orders.add(member) and entry.state in WAITING_STATES:
                self.move(member.id, State.SCHEDULED).blocked = True
        self.unsent = [id for id in self.unsent if not self.entries[id].blocked]

    async def unblock(self, firsts: Sequence[Member]) -> None:
        """Lets these jobs run, which are first of their order keys. One that has ended or is lost leaves its list."""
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

    async def _advance_order_lists(self) -> None:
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
            self._expiring[self.groups.ended, self.now].append(id)
        else:
            self._expiring[self.groups.expiring, max(entry.keep_until, entry.dedupe_until)].append(id)

    async def delete(self, ids: Sequence[str], *, mark: Literal["gone", "expired"] | None = None) -> None:
        """Deletes the jobs, and sees to it that a message of theirs that is still on its way will be dropped.

        That takes a tombstone for each job, unless the time in `mark` is raised instead. That time also covers all
        earlier jobs, including any that the store has lost. So it is only for a purge, or jobs that ended long ago.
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
                self._expiring[self.groups.tombstones, due // 3600 * 3600 + _TOMBSTONE_MARGIN].append(key)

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
            await self._advance_order_lists()
        if self._lines or self._vacated:
            await self._save_lines()
        changes, expect, read = self.changes, self._expect, self.read
        for id, entry in self._touched.items():
            if entry.eta and 0 < entry.last_due < entry.eta:
                entry.last_due = entry.eta
            key = f"s:{id}"
            changes[key], expect[key] = encode(entry), read[key]
        writes = self.indexes
        for (index, at), keys in self._expiring.items():
            writes += expiry.index_writes(index, keys, at)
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
