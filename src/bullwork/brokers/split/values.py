"""A separate store for a broker that keeps jobs by id. The broker stays in charge of each job's state and owner.

A value goes to the store first, under a key of that delivery alone. The broker then records the success, with a
pointer in place of the value. So the broker's check of the token decides which value counts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from bullwork.brokers.contracts import (
    EVEN_IF_FULL,
    Broker,
    Jobs,
    Ledger,
    Result,
    Write,
)
from bullwork.brokers.split import expiry
from bullwork.brokers.split.reading import read_each
from bullwork.model.message import ErrorInfo, Message, Reason, Record, State
from bullwork.model.transitions import Finish, Outcome

_POINTER = b'{"bullwork-value-1":'
# How many earlier deliveries of a job are searched for a value.
_LOOK_BACK = 20
_LOST = ErrorInfo("ResultLost", "the job succeeded, but the separate store no longer has its value")


def _key(message: Message, redeliveries: int) -> str:
    return f"{message.id}@{round(message.enqueued_at * 1000)}.{redeliveries}"


def _pointer(key: str) -> bytes:
    return b"%b%b}" % (_POINTER, msgspec.json.encode(key))


def _pointed_to(record: Record | Result | None) -> str | None:
    if record is None or record.value is None or not record.value.startswith(_POINTER):
        return None
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(record.value[len(_POINTER) : -1], type=str)
    return None


class Values:
    """Keeps the group `values-1:<queue>`. Each entry is the token that wrote it, a newline, and the value."""

    def __init__(self, ledger: Ledger, broker: Broker) -> None:
        self._ledger = ledger
        self._broker = broker

    async def put(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Returns the outcomes as the broker should have them.

        A value's usual key is made from the job's count of redeliveries, so that the next delivery can find it. Two
        deliveries may have the same count, since a planned stop does not raise it and a durable step resets it. The
        delivery that finds its key taken adds its token to the key.
        """
        if (for_broker := await self._put(outcomes, with_token=False)) is None:
            for_broker = await self._put(outcomes, with_token=True)
        assert for_broker is not None
        return for_broker

    async def _put(self, outcomes: Sequence[Outcome], *, with_token: bool) -> list[Outcome] | None:
        """Returns None if one of the usual keys was already taken."""
        values: dict[str, dict[str, bytes | None]] = {}
        for_broker = []
        for outcome in outcomes:
            message = outcome.message
            has_value = outcome.state is State.SUCCESS and not message.options.discard
            if isinstance(outcome, Finish) and has_value and outcome.value != b"null":
                key = _key(message, message.redeliveries) + (f".{message.token.encode().hex()}" if with_token else "")
                values.setdefault(message.queue, {})[key] = _stored(outcome)
                outcome = Finish(message, State.SUCCESS, _pointer(key))
            elif isinstance(outcome, Finish) and outcome.effects is not None:
                # The broker would write them to its own ledger, which nobody reads.
                outcome = replace(outcome, effects=None)
            for_broker.append(outcome)
        writes = [
            Write(f"values-1:{queue}", own, {} if with_token else dict.fromkeys(own)) for queue, own in values.items()
        ]
        for queue, own in values.items():
            due = self._broker.clock.estimate() + (self._broker.result_ttl or 0)
            writes += expiry.index_writes(f"values-expiring-1:{queue}", list(own), due)
        return None if writes and None in await self._ledger.write([EVEN_IF_FULL, *writes]) else for_broker

    async def take_back(self, refused: Sequence[Outcome]) -> None:
        keys = [(each, _key(each.message, each.message.redeliveries)) for each in refused if isinstance(each, Finish)]
        await self._ledger.write(
            [Write(f"values-1:{each.message.queue}", {key: None}, {key: _stored(each)}) for each, key in keys]
        )

    async def adopt(self, messages: Sequence[Message]) -> list[Outcome]:
        """Returns the successes whose values earlier deliveries stored, but whose workers died before settling them."""
        earlier = [range(max(each.redeliveries - _LOOK_BACK, 0), each.redeliveries) for each in messages]
        reading = await self._ledger.read(
            [(f"values-1:{m.queue}", [_key(m, n) for n in ns]) for m, ns in zip(messages, earlier, strict=True)]
        )
        found = [next(filter(None, values), None) for values in reading.values]
        pairs = zip(messages, found, strict=True)
        return [Finish(message, State.SUCCESS, stored.partition(b"\n")[2]) for message, stored in pairs if stored]

    async def filled(self, queue: str, records: Sequence[Record | None]) -> list[Record | None]:
        """Replaces each pointer with its value. A job whose value the store no longer has becomes None."""
        filled = list(records)
        if keys := {index: key for index, record in enumerate(records) if (key := _pointed_to(record))}:
            found = await read_each(self._ledger, f"values-1:{queue}", list(keys.values()), lambda key: [key])
            for index, [stored] in zip(keys, found, strict=True):
                record = records[index]
                filled[index] = replace(record, value=stored.partition(b"\n")[2]) if record and stored else None
        return filled

    async def filled_results(self, queue: str, results: Mapping[str, Result]) -> dict[str, Result]:
        filled = dict(results)
        keys = {id: key for id, result in results.items() if (key := _pointed_to(result))}
        found = await read_each(self._ledger, f"values-1:{queue}", list(keys.values()), lambda key: [key])
        for id, [stored] in zip(keys, found, strict=True):
            if stored:
                filled[id].value = stored.partition(b"\n")[2]
            else:
                del filled[id]
        return filled

    async def filled_or_failed(self, queue: str, records: Sequence[Record]) -> list[Record]:
        """Whatever waits for a job must hear that it has ended, even if its value is lost."""
        return [
            filled or replace(record, state=State.FAILURE, value=None, error=_LOST, reason=Reason.ERROR)
            for record, filled in zip(records, await self.filled(queue, records), strict=True)
        ]

    async def sweep(self, jobs: Jobs, queue: str, ttl: float) -> bool:
        """The broker decides how long a job is kept, so a value is deleted only after its job has been."""
        index, now = f"values-expiring-1:{queue}", await self._broker.clock.now()

        async def expire(keys: list[str]) -> None:
            records = await jobs.get(queue, [key.rpartition("@")[0] for key in keys])
            # The broker may keep a job for longer, as for a follow-up, or not have heard of its success yet.
            kept = {
                key
                for key, record in zip(keys, records, strict=True)
                if record is not None and (_pointed_to(record) == key or not record.state.is_final)
            }
            deletion = Write(f"values-1:{queue}", {key: None for key in keys if key not in kept})
            await self._ledger.write(
                [deletion, *(expiry.index_writes(index, list(kept), now + ttl / 4) if kept else ())]
            )

        # The second index has the values that were stored without an expiry time, by when they were stored.
        return await expiry.sweep(self._ledger, index, now, expire) or await expiry.sweep(
            self._ledger, f"values-ended-1:{queue}", now - ttl, expire
        )


def _stored(outcome: Finish) -> bytes:
    return b"\n".join((outcome.message.token.encode(), outcome.value))
