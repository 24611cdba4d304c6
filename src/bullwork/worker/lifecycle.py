"""One run of a worker: starts its parts and winds them down in order."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from bullwork.brokers.contracts import Feature, Inbox, Subscriber
from bullwork.client import events, presence
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.support.bridge import cancel_and_wait, on_io_loop
from bullwork.worker.background import ERROR_PAUSE, Extension, RetryLoop, in_background
from bullwork.worker.drain import Drain
from bullwork.worker.executors.executor import Executor
from bullwork.worker.extensions import extensions_for
from bullwork.worker.observers.event_publisher import Announcer
from bullwork.worker.observers.hooks import HookRunner
from bullwork.worker.observers.job_log import Journal
from bullwork.worker.pipeline import Dispatcher
from bullwork.worker.policy import Policy
from bullwork.worker.pump import Pump
from bullwork.worker.services.leases import Leases
from bullwork.worker.services.maintenance import Upkeep
from bullwork.worker.services.reports import Reporter
from bullwork.worker.unserved import unserved_notice

if TYPE_CHECKING:
    from bullwork.worker.worker import Worker

log = logging.getLogger("bullwork.worker")


class Session:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.app, self.settings, self.holder = worker, worker.app, worker.settings, worker.holder
        self.backend = backend = self.app.backend
        self.loop = asyncio.get_running_loop()
        settings = self.settings
        native = None
        if settings.bull_limiter is not None:
            backend.require(Feature.BULL, "Bull's limiter")
            native = {"limiter": settings.bull_limiter}
        self._consumer = backend.broker.consumer(
            Subscriber(
                settings.queues,
                self.holder,
                settings.visibility_timeout,
                settings.concurrency,
                native,
                burst=settings.burst,
            )
        )
        self.policy = Policy(settings, self.app.tasks, backend.broker.clock)
        self.pump = Pump(self._consumer, settings)
        self.executor = Executor(self.app, settings.concurrency, self.policy, self.pump)
        self.journal = Journal()
        self.announcer = Announcer(backend, settings.id)
        self.reporter = Reporter(backend.jobs, partial(self.soon, self.announcer.progressed))
        self.extensions: list[Extension] = [self.journal, HookRunner(worker.hooks, self.pump), self.announcer]
        self.dispatcher = Dispatcher(self)
        self.leases = Leases(self._consumer, settings, self.pump.held, self.dispatcher.interrupt_from_afar)
        self._upkeep = Upkeep(backend, settings, self.app.result_ttl, self.describe, self._obey)
        self.extensions += extensions_for(self)
        self._tasks: list[asyncio.Task[None]] = []
        self._started_at = time.time()
        self._stop_requested = asyncio.Event()
        self.drain = Drain(self, self._consumer)
        self._crash: BaseException | None = None
        self.is_online = False
        self.is_stopping = False
        #: It stopped before all of its claims were answered and all of its outcomes stored.
        self.left_jobs = False

    async def run(self, resources: object) -> None:
        self.executor.resources = resources
        for extension in self.extensions:
            extension.prepare()
        # Its contents belong to the background loop.
        subscription = AsyncExitStack()
        try:
            await self.executor.open()
            if await self._come_online(subscription):
                try:
                    await self._stop_requested.wait()
                    await self._drain()
                except asyncio.CancelledError:
                    self.request_stop(0)
                    await self._drain()
                    raise
        finally:
            await self._go_offline(subscription)
        if self._crash is not None:
            raise self._crash

    def request_stop(self, timeout: float | None) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.pump.pause_claims()
            self._stop_requested.set()
        if timeout is not None:
            self.drain.end_within(timeout)

    def is_busy(self) -> bool:
        return any(extension.is_busy() for extension in self.extensions)

    @property
    def is_cut_off(self) -> bool:
        return self.pump.trouble.failing or self.leases.recovery.failing

    def describe(self) -> presence.WorkerInfo:
        settings = self.settings
        return presence.WorkerInfo(
            id=settings.id,
            holder=self.holder,
            host=socket.gethostname(),
            pid=os.getpid(),
            queues=settings.queues,
            tasks=tuple(sorted(self.app.tasks.copy())),
            concurrency=settings.concurrency,
            running=settings.concurrency - self.executor.free_slots,
            counters=dict(self.journal.counters),
            draining=self.is_stopping,
            started_at=self._started_at,
            seen_at=time.time(),
        )

    async def _come_online(self, subscription: AsyncExitStack) -> bool:
        """False if the worker was stopped first."""
        connecting = asyncio.create_task(self._connect(subscription))
        stopped = asyncio.create_task(self._stop_requested.wait())
        try:
            await asyncio.wait([connecting, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(connecting, stopped)
        if connecting.cancelled():
            return False
        commands = connecting.result()
        self.is_online = True
        self.announcer.emit("worker_online", msgspec.to_builtins(self.describe()))
        for background in (self.leases.run, partial(self._upkeep.run, commands), self.reporter.run):
            self._spawn(in_background(background))
        for loop in (*self.pump.loops(self.dispatcher), *(extension.run() for extension in self.extensions)):
            self._spawn(loop)
        return True

    async def _connect(self, subscription: AsyncExitStack) -> Inbox:
        """An outage is waited out. What no wait can mend, such as a wrong password, is raised."""
        trouble = RetryLoop("reach the broker")
        while True:
            try:
                warnings = await self._consumer.open()
                listening = self.backend.bus.subscribe(events.CONTROL)
                commands = await on_io_loop(subscription.enter_async_context(listening))
                break
            except BrokerRefused:
                raise
            except BrokerUnavailable as error:
                trouble.failed(error)
                await asyncio.sleep(ERROR_PAUSE)
        trouble.worked()
        # A full store refuses this write, and only a running worker can make room.
        with suppress(BrokerUnavailable):
            await self._upkeep.check_in()
        if self.backend.shared and not self.app.namespace_is_set:
            warnings.append(
                f"No namespace is set, so this worker shares the default {self.app.namespace!r} with every "
                "other application on this server. Set one with App(namespace=...)."
            )
        if not self.worker.is_supervised and (notice := unserved_notice(self.app, self.settings.queues, as_flag=False)):
            warnings.append(notice)
        for warning in warnings:
            log.warning(warning)
        return commands

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._part_ended)

    def _part_ended(self, task: asyncio.Task[None]) -> None:
        """Each part outlives errors by itself. If one dies all the same, the worker must not limp on."""
        if not task.cancelled() and task.exception() is not None:
            self._crash = self._crash or task.exception()
            self.request_stop(0)

    async def _drain(self) -> None:
        self._spawn(self._say_draining())
        await self.drain.run()

    async def _say_draining(self) -> None:
        """Only if the drain takes a while, so that in a quick stop this write cannot land after the check-out."""
        await asyncio.sleep(0.25)
        with suppress(BrokerUnavailable):
            await self._upkeep.check_in()

    async def _go_offline(self, subscription: AsyncExitStack) -> None:
        patience = 0.15 if self.is_cut_off or not self.is_online else 2.0
        self.left_jobs = bool(self.pump.held or self.pump.in_flight)
        await cancel_and_wait(*self._tasks)
        farewells = [on_io_loop(subscription.aclose()), self._consumer.close(), self.executor.close()]
        if self.is_online:
            self.is_online = False
            self.announcer.emit("worker_offline", msgspec.to_builtins(self.describe()))
            farewells += [extension.close() for extension in self.extensions]
            farewells.append(presence.check_out(self.backend, self.holder))
        tasks = [asyncio.create_task(farewell) for farewell in farewells]
        await asyncio.wait(tasks, timeout=patience)
        await cancel_and_wait(*tasks)

    def _obey(self, command: events.Command) -> None:
        """Called on the background loop."""
        if command.action == "revoke" and command.queue in self.settings.queues and command.id:
            self.dispatcher.revoke_from_afar(command.queue, command.id)
        elif command.action == "drain" and command.id in (self.settings.id, self.holder):
            log.info("Draining, as commanded.")
            self.worker.was_drained = True
            self.soon(self.request_stop, None)

    def soon(self, callback: Callable[..., object], *args: object) -> None:
        """Calls back on the worker's loop, from any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback, *args)
