"""Publishes the worker's events. They are built only if someone is listening."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from bullwork.brokers.contracts import Backend
from bullwork.brokers.slicing import slices
from bullwork.client import events
from bullwork.client.events import Event
from bullwork.errors import BrokerUnavailable
from bullwork.model.context import storable
from bullwork.model.message import Message, State
from bullwork.model.plain import plain
from bullwork.model.transitions import Finish, Outcome, delay_of
from bullwork.support.batcher import Batcher
from bullwork.worker.background import RetryLoop
from bullwork.worker.contracts import Observer
from bullwork.worker.run import Run

#: An event, or the type, time and jobs of events that are yet to be built.
_Item: TypeAlias = Event | tuple[str, float, Sequence[Run]]

_GATHER_TIME = 0.02
_MOST_WAITING = 50_000
_SETTLED = "settled"
_OUTCOME_EVENTS = {
    State.SUCCESS: "task_succeeded",
    State.FAILURE: "task_failed",
    State.RETRY: "task_retried",
    State.REVOKED: "task_revoked",
    State.SCHEDULED: "task_scheduled",
    State.PENDING: "task_requeued",
}


class EventPublisher(Observer):
    def __init__(self, backend: Backend, worker_id: str) -> None:
        self._backend = backend
        self._worker_id = worker_id
        self._unsent = Batcher[_Item](self._send_shielded, linger=_GATHER_TIME, capacity=_MOST_WAITING)
        self._sending: asyncio.Future[None] | None = None

    def emit(self, type: str, data: dict[str, Any]) -> None:
        self._unsent.add(Event(type, time.time(), self._worker_id, data=data))

    def emit_for(self, type: str, runs: Sequence[Run]) -> None:
        self._unsent.add((type, time.time(), runs))

    def progressed(self, message: Message, progress: bytes) -> None:
        self._unsent.add(self._about(message, "task_progress", time.time(), {"progress": plain(progress)}))

    def settled(self, runs: Sequence[Run]) -> None:
        self._unsent.add((_SETTLED, time.time(), runs))

    async def run(self) -> None:
        await RetryLoop("send events").repeat(self._unsent.handle_next)

    async def close(self) -> None:
        if self._sending is not None:
            await self._sending
        await self._unsent.flush()

    async def _send(self, waiting: list[_Item]) -> None:
        with suppress(BrokerUnavailable):
            # This is asked after the events happened, so whoever was listening at the time gets them.
            if await self._backend.bus.has_listeners(events.EVENTS):
                built = [event for item in waiting for event in self._events(item)]
                for batch in slices(built):
                    await events.announce(self._backend, batch)

    async def _send_shielded(self, waiting: list[_Item]) -> None:
        # Shielded, so that a stop cannot cut off events that were already taken.
        self._sending = asyncio.ensure_future(self._send(waiting))
        await asyncio.shield(self._sending)

    def _events(self, item: _Item) -> Iterator[Event]:
        if isinstance(item, Event):
            yield item
            return
        type, at, runs = item
        for run in runs:
            if type == _SETTLED and run.outcome is not None:
                yield self._about(run.message, _OUTCOME_EVENTS[run.outcome.state], at, _details(run, run.outcome))
            else:
                yield self._about(run.message, type, at, {})

    def _about(self, message: Message, type: str, at: float, data: dict[str, Any]) -> Event:
        return Event(type, at, self._worker_id, storable(message.id, 1000), message.task, message.queue, data)


def _details(run: Run, outcome: Outcome) -> dict[str, Any]:
    details = {
        "runtime": run.started_at and run.finished_at - run.started_at,
        "retries": outcome.message.retries,
        "error": outcome.error and str(outcome.error),
        "reason": outcome.reason,
        "delay": delay_of(outcome),
        "dead_letter_queue": isinstance(outcome, Finish) and outcome.dead_letter,
    }
    return {key: value for key, value in details.items() if value}
