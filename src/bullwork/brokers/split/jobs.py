"""Jobs by id, for a transport and a store."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from bullwork.brokers.contracts import (
    MAX_LOG_LINES,
    Append,
    Brief,
    Feature,
    Jobs,
    Page,
    Report,
    Result,
    Watch,
    Write,
)
from bullwork.brokers.slicing import grouped, slices
from bullwork.brokers.split import expiry, histories
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import LONGEST_TTLS, Ending, Entry, Groups, entries_in, read_call, read_entry
from bullwork.brokers.split.outbox import Outbox
from bullwork.brokers.split.reading import read_each, read_texts, read_time
from bullwork.brokers.split.transaction import encode
from bullwork.brokers.split.watcher import Watcher
from bullwork.brokers.unordered import scan_unordered
from bullwork.errors import Unsupported
from bullwork.model.message import FINAL_STATES, REVOKED_ERROR, WAITING_STATES, Reason, Record, State
from bullwork.support.bridge import PerLoop


class SplitJobs(Jobs):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger
        self._watchers = PerLoop(partial(Watcher, outbox.bus), Watcher.close)

    async def get(self, queue: str, ids: Sequence[str]) -> list[Record | None]:
        return await self._outbox.records(queue, ids)

    async def results(self, queue: str, ids: Sequence[str]) -> Mapping[str, Result]:
        found = await read_each(self._ledger, Groups(queue).jobs, ids, lambda id: (f"s:{id}", f"m:{id}", f"r:{id}"))
        results = {}
        for id, (stored, call, result) in zip(ids, found, strict=True):
            if call is not None and (entry := read_entry(stored)) is not None:
                if entry.state is State.SUCCESS:
                    results[id] = Result(read_call(call)[0], result or b"null")
                elif entry.state not in FINAL_STATES:
                    results[id] = Result(read_call(call)[0], None)
        return results

    @contextmanager
    def watch(self, queue: str, id: str) -> Iterator[Watch]:
        with self._watchers.get().watching(queue, id) as watch:
            yield watch

    async def page(
        self, queue: str, state: State, cursor: str | None, limit: int, tasks: tuple[str, ...] = ()
    ) -> Page[Record]:
        raise Unsupported("{} is not possible with this broker. {}".format(*Feature.LISTING.value))

    async def scan(self, queue: str, state: State | None, cursor: str | None, limit: int) -> Page[Brief]:
        async def read_ids(start: str | None, count: int) -> Page[str]:
            page = await self._ledger.scan(Groups(queue).jobs, start, count)
            return Page(
                [id for id, entry in entries_in(page.items).items() if state in (None, entry.state)], page.cursor
            )

        async def read_briefs(ids: Sequence[str]) -> list[Brief | None]:
            return [_brief(record) if record else None for record in await self.get(queue, ids)]

        return await scan_unordered(read_ids, read_briefs, cursor, limit)

    async def revoke_many(self, queue: str, ids: Sequence[str], only_in: State | None = None) -> list[State | None]:
        async def work(some: Sequence[str], change: Change) -> list[State | None]:
            await change.load(some)
            states = []
            for id in some:
                states.append(before := entry.state if (entry := change.entries.get(id)) else None)
                if only_in not in (None, before):
                    continue
                if before is State.STARTED:
                    change.move(id, before).revoked = True
                elif before in WAITING_STATES:
                    change.finish(id, State.REVOKED, encode(Ending(REVOKED_ERROR, Reason.REVOKED)))
            return states

        return [
            state for some in slices(ids, 500) for state in (await self._outbox.change(queue, partial(work, some)))[1]
        ]

    async def run_now(self, queue: str, ids: Sequence[str]) -> int:
        async def work(some: Sequence[str], change: Change) -> None:
            await change.load(some)
            for id in some:
                entry = change.entries.get(id)
                if entry and entry.state in (State.SCHEDULED, State.RETRY) and not entry.blocked:
                    change.move_and_resend(id).eta = change.now

        total = 0
        for some in slices(ids):
            change, _ = await self._outbox.change(queue, partial(work, some))
            await self._outbox.dispatch(change, front=True)
            total += len(change.unsent)
        return total

    async def report(self, reports: Sequence[Report]) -> None:
        async def work(own: Sequence[Report], change: Change) -> None:
            await change.load([each.message.id for each in own], [f"l:{each.message.id}" for each in own if each.lines])
            for report in own:
                id = report.message.id
                entry = change.entries.get(id)
                if entry is None or (entry.state, entry.token) != (State.STARTED, report.message.token):
                    continue
                change.depend_on(id)
                if report.progress is not None:
                    change.changes[f"p:{id}"] = report.progress
                if report.lines:
                    lines = read_texts(change.value(f"l:{id}")) + report.lines
                    change.changes[f"l:{id}"] = encode(lines[-MAX_LOG_LINES:])

        for queue, own in grouped((report.message.queue, report) for report in reports).items():
            await self._outbox.change(queue, partial(work, own))

    async def longest_running(self, queue: str, limit: int) -> list[str]:
        started: list[tuple[float, str]] = []
        leases = await self._ledger.items(Groups(queue).leases)
        ids = {id for token, stored in leases.items() for id in await self._outbox.lease(queue, token, stored)}
        for some in slices(list(ids)):
            entries = await self._entries(queue, some)
            started += [(each.started_at or 0.0, id) for id, each in entries.items() if each.state is State.STARTED]
        return [id for _, id in sorted(started)[:limit]]

    async def is_held(self, queue: str, id: str) -> bool:
        return any(entry.is_held for entry in (await self._entries(queue, [id])).values())

    async def _entries(self, queue: str, ids: Sequence[str]) -> dict[str, Entry]:
        await (change := Change(self._ledger, queue)).load(ids)
        return change.entries

    async def logs(self, queue: str, id: str) -> list[str]:
        [stored] = await self._ledger.get(Groups(queue).jobs, f"l:{id}")
        return read_texts(stored)

    async def append(self, queue: str, appends: Sequence[Append]) -> list[int]:
        change, answers = await self._outbox.change(queue, partial(histories.append, appends))
        if change.unsent:
            await self._outbox.dispatch(change, front=False)
        return answers

    async def histories(self, queue: str, wanted: Sequence[tuple[str, int]]) -> list[list[bytes]]:
        return await histories.read(self._ledger, queue, wanted)

    async def follow_ups(self, queue: str, older_than: float, limit: int) -> list[Record]:
        before = await self._ledger.now() - older_than
        listed: dict[str, bytes] = {}
        async for page in self._ledger.pages(Groups(queue).follow_ups, limit):
            listed.update([(id, at) for id, at in page if read_time(at) <= before][: limit - len(listed)])
            if len(listed) == limit:
                break
        if not listed:
            return []
        owed = await self._unlist_cleared(queue, listed)
        return [record for record in await self.get(queue, owed) if record and record.state in FINAL_STATES]

    async def clear_follow_ups(self, queue: str, ended: Sequence[tuple[str, State]]) -> None:
        async def work(some: Sequence[tuple[str, State]], change: Change) -> None:
            await change.load([id for id, _ in some])
            for id, state in some:
                if (entry := change.entries.get(id)) and entry.owes_follow_up and entry.state is state:
                    change.move(id, state).owes_follow_up = False
                    if not entry.dead:
                        change.expire_later(id)

        for some in slices(ended):
            ids = [id for id, _ in some]
            await self._outbox.change(queue, partial(work, some))
            times = await self._ledger.get(Groups(queue).follow_ups, *ids)
            await self._unlist_cleared(queue, {id: at for id, at in zip(ids, times, strict=True) if at})

    async def sweep(self, queue: str, ttl: float) -> bool:
        reading = await self._ledger.read([(LONGEST_TTLS, [queue])])
        groups, now, ttl = Groups(queue), reading.now, max(ttl, read_time(reading.values[0][0]))

        async def expire(ids: Sequence[str], change: Change) -> None:
            await change.load(ids)
            expired = []
            for id, entry in change.entries.items():
                if entry.finished_at is None or entry.dead or entry.owes_follow_up:
                    continue
                if (entry.keep_until or entry.finished_at + ttl) > change.now or entry.holds_key(change.now):
                    change.expire_later(id)
                else:
                    expired.append(id)
            await change.delete(expired, mark="expired")

        async def sweep(index: str, before: float, work: Callable[[Sequence[str], Change], Awaitable[None]]) -> bool:
            return await expiry.sweep(
                self._ledger, index, before, lambda keys: self._outbox.change(queue, partial(work, keys))
            )

        return (
            await sweep(groups.expiring, now, expire)
            or await sweep(groups.ended, now - ttl, expire)
            or await sweep(groups.tombstones, now, lambda keys, change: change.remove_tombstones(keys))
        )

    async def close(self) -> None:
        await self._watchers.close()

    async def _unlist_cleared(self, queue: str, listed: dict[str, bytes]) -> list[str]:
        """Takes the jobs that owe no follow-up off the list, and returns the others.

        A job that ends again meanwhile is listed with a new time, and so stays on the list.
        """
        await (change := Change(self._ledger, queue)).load(listed)
        owed = {id: None for id, entry in change.entries.items() if entry.owes_follow_up}
        group = change.groups.follow_ups
        if writes := [Write(group, {id: None}, {id: at}) for id, at in listed.items() if id not in owed]:
            await self._ledger.write(writes)
        return list(owed)


def _brief(record: Record) -> Brief:
    message = record.message
    error = record.error or (message.history[-1].error if message.history else "")
    return Brief(message.id, message.task, message.data, str(error))
