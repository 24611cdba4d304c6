"""The contract for keys on a transport and a store. It has only order keys, and `change.py` applies their rule."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from functools import partial

from msgspec.structs import replace

from bullwork.brokers.contracts import Jobs, KeyBacklog, Keys, Write
from bullwork.brokers.contracts.keys import with_keys_of
from bullwork.brokers.slicing import slices
from bullwork.brokers.split.change import Change
from bullwork.brokers.split.entries import Groups, entries_in, read_call
from bullwork.brokers.split.order_lists import FIRST, Member
from bullwork.brokers.split.outbox import Outbox
from bullwork.model.message import FINAL_STATES, WAITING_STATES, Message, Record, State

# Jobs are read and written with their data, and a larger change would keep conflicting with the workers' changes.
_AT_ONCE = 50


class SplitKeys(Keys):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._ledger = outbox.ledger

    async def backlogs(self, queue: str, limit: int) -> list[KeyBacklog]:
        waiting: dict[str, dict[str, float]] = {}
        async for page in self._ledger.pages(Groups(queue).jobs):
            for id, entry in entries_in(page).items():
                if entry.order_key is not None and entry.state in WAITING_STATES:
                    waiting.setdefault(entry.order_key, {})[id] = entry.enqueued_at
        return [KeyBacklog("order", key, len(jobs), min(jobs.values())) for key, jobs in waiting.items()]

    async def rules(self, queues: Sequence[str]) -> list[list[str]]:
        return [list(await self._ledger.items(Groups(queue).key_rules)) for queue in queues]

    async def unfinished(self, jobs: Jobs, queue: str) -> AsyncIterator[list[Record]]:
        places: dict[str, int] = {}
        async for page in self._ledger.pages(Groups(queue).jobs):
            for id, entry in entries_in(page).items():
                if entry.order_key is not None and entry.state not in FINAL_STATES:
                    places[id] = entry.order_place
            yield []
        for ids in slices(sorted(places, key=places.__getitem__), _AT_ONCE):
            yield [record for record in await jobs.get(queue, ids) if record]

    async def forget_rule(self, queue: str, rule: str) -> None:
        async def work(firsts: Sequence[Member], change: Change) -> None:
            await change.orders.load(firsts)
            await change.unblock([member for member in firsts if change.orders.is_first(member)])

        async for page in self._ledger.pages(Groups(queue).jobs):
            firsts = [
                Member(name.removeprefix(FIRST), id.decode(errors="replace"))
                for name, id in page
                if name.startswith(FIRST)
            ]
            for some in slices(firsts, _AT_ONCE):
                await self._outbox.change(queue, partial(work, some))
        await self._ledger.write([Write(Groups(queue).key_rules, {rule: None})])

    async def rekey(self, messages: Sequence[Message]) -> None:
        for some in slices(messages, _AT_ONCE):
            await self._outbox.change(some[0].queue, partial(_rekey, some))


async def _rekey(messages: Sequence[Message], change: Change) -> None:
    await change.load([each.id for each in messages], [f"m:{each.id}" for each in messages])
    jobs = [(each, entry) for each in messages if (entry := change.entries.get(each.id))]
    keys = [(key, each.id) for each, entry in jobs for key in (entry.order_key, each.options.order_key)]
    await change.orders.load([Member(key, id) for key, id in keys if key is not None])
    for message, entry in jobs:
        id, old, new = message.id, entry.order_key, message.options.order_key
        if entry.state in FINAL_STATES or (entry.state is State.STARTED and old is None):
            continue
        _, options, data = read_call(change.value(f"m:{id}") or b"")
        change.set_call(replace(message, data=data, options=with_keys_of(message.options, options)))
        change.touch(id).order_key = new
        if new == old:
            continue
        if old is not None:
            change.orders.remove(Member(old, id))
        if new is None or change.orders.add(Member(new, id), front=not entry.blocked):
            change.release(id)
