"""Which workers are alive."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

import msgspec

from bullwork.brokers.contracts import Backend, Write
from bullwork.client import events
from bullwork.support.bridge import on_some_loop
from bullwork.support.stored import readable

_GROUP = "workers-1"
_PING_WAIT = 0.5


class WorkerInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A worker at its last heartbeat, as `app.workers()` returns it. Times are seconds since the epoch."""

    id: str
    #: Unique to this run of the worker, unlike `id`. A started job's `holder` matches it.
    holder: str
    host: str
    pid: int
    queues: tuple[str, ...]
    #: The names and aliases of the tasks that it knows.
    tasks: tuple[str, ...]
    concurrency: int
    #: How many jobs it was running.
    running: int
    #: How many outcomes of each kind it has had since it started, such as `success` and `failure`.
    counters: dict[str, int]
    #: It has been told to stop, and takes no new jobs.
    draining: bool
    started_at: float
    #: When it sent the heartbeat.
    seen_at: float


class _Entry(msgspec.Struct):
    worker: WorkerInfo
    #: When the worker counts as lost, on the store's clock.
    until: float


_read_entry = msgspec.json.Decoder(_Entry).decode
_read_worker = partial(msgspec.convert, type=WorkerInfo)


async def check_in(backend: Backend, worker: WorkerInfo, valid_for: float) -> None:
    if (ledger := backend.ledger) is not None:
        entry = msgspec.json.encode(_Entry(worker, await ledger.now() + valid_for))
        await ledger.write([Write(_GROUP, {worker.holder: entry})])


async def check_out(backend: Backend, holder: str) -> None:
    if backend.ledger is not None:
        await backend.ledger.write([Write(_GROUP, {holder: None})])


async def live_workers(backend: Backend) -> list[WorkerInfo]:
    if backend.ledger is None:
        return await on_some_loop(_ping(backend))
    stored, now = await backend.ledger.items(_GROUP), await backend.ledger.now()
    workers = (_if_alive(entry, now) for entry in stored.values())
    return sorted((worker for worker in workers if worker), key=lambda worker: worker.id)


def _if_alive(stored: bytes, now: float) -> WorkerInfo | None:
    entry = readable(_read_entry, stored)
    return entry.worker if entry and entry.until >= now else None


async def forget_dead(backend: Backend) -> None:
    """Drops workers that died without checking out."""
    if (ledger := backend.ledger) is not None:
        stored, now = await ledger.items(_GROUP), await ledger.now()
        gone = {holder: entry for holder, entry in stored.items() if not _if_alive(entry, now)}
        if gone:
            await ledger.write([Write(_GROUP, {holder: None}, {holder: gone[holder]}) for holder in gone])


async def _ping(backend: Backend) -> list[WorkerInfo]:
    """Without a store, workers can only be found by asking them all for a heartbeat and waiting a moment."""
    answers: dict[str, WorkerInfo] = {}
    async with events.EventStream(backend) as stream:
        await events.command(backend, events.Command("ping"))
        with suppress(TimeoutError):
            async with asyncio.timeout(_PING_WAIT):
                while event := await anext(stream):
                    if event.type == "worker_heartbeat" and (worker := readable(_read_worker, event.data)):
                        answers[worker.holder] = worker
    return sorted(answers.values(), key=lambda worker: worker.id)
