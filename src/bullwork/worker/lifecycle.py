"""One run of a worker: builds its parts, starts them, and stops them in order."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import time
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from bullwork.brokers.contracts import Inbox, Subscriber
from bullwork.client import events, presence
from bullwork.client.runtime import Runtime
from bullwork.errors import BrokerRefused, BrokerUnavailable
from bullwork.model.message import State
from bullwork.support.bridge import call_soon_on, cancel_and_wait, on_io_loop
from bullwork.worker.background import ERROR_PAUSE, RetryLoop, in_background
from bullwork.worker.burst import Burst
from bullwork.worker.controls import Controls, Extension
from bullwork.worker.crash_isolation import CrashIsolation
from bullwork.worker.drain import Drain
from bullwork.worker.executors.executor import Executor, has_process_tasks
from bullwork.worker.observers.event_publisher import EventPublisher
from bullwork.worker.observers.hooks import HookList, HookRunner
from bullwork.worker.observers.job_log import JobLog
from bullwork.worker.parts import Parts
from bullwork.worker.pipeline import Pipeline
from bullwork.worker.policy import Policy
from bullwork.worker.pump import Pump
from bullwork.worker.services.interrupts import Interrupts
from bullwork.worker.services.leases import Leases
from bullwork.worker.services.maintenance import Maintenance
from bullwork.worker.services.reports import Reporter
from bullwork.worker.settings import Settings
from bullwork.worker.stop import Stop
from bullwork.worker.unserved import unserved_notice

log = logging.getLogger("bullwork.worker")


@dataclass
class RunSummary:
    """What is kept of a run once it is over."""

    counters: Mapping[str, int] = field(default_factory=dict)
    was_drained: bool = False
    left_jobs: bool = False


class Session:
    def __init__(
        self,
        app: Runtime,
        settings: Settings,
        holder: str,
        hooks: dict[State, HookList],
        extensions: Sequence[Extension],
        *,
        is_supervised: bool,
    ) -> None:
        self._app, self._settings, self._holder, self._is_supervised = app, settings, holder, is_supervised
        self._backend = backend = app.backend
        lease, native = settings.visibility_timeout, settings.broker_options or None
        subscriber = Subscriber(settings.queues, holder, lease, settings.concurrency, native, settings.burst)
        self._consumer = consumer = backend.broker.consumer(subscriber)

        policy = Policy(settings, app.tasks, backend.broker.clock)
        claims_early = is_supervised and not settings.burst
        self.pump = pump = Pump(consumer, settings, has_process_tasks=has_process_tasks(app), claims_early=claims_early)
        self.stop = stop = Stop(on_request=pump.pause_claims)
        self.executor = executor = Executor(app, settings.concurrency, policy, pump)

        self._parts = parts = Parts(stop.fail)
        job_log = parts.add(JobLog())
        parts.add(HookRunner(hooks, pump))
        self._events = publisher = parts.add(EventPublisher(backend, settings.id))
        isolation = parts.add(CrashIsolation(settings, pump, backend))

        # These work on the background loop.
        self._interrupts = interrupts = Interrupts(pump.held, executor.interrupt, backend.broker.clock)
        self._reporter = reporter = Reporter(backend.jobs, partial(call_soon_on, stop.loop, publisher.progressed))
        self.leases = leases = Leases(consumer, settings, pump.held, interrupts.interrupt)
        self._maintenance = Maintenance(backend, settings, app.result_ttl, self.describe, self._obey)

        self._pipeline = Pipeline(
            app.tasks, policy, pump, executor, isolation, interrupts, reporter, publisher, job_log, parts, stop
        )
        self.drain = Drain(
            settings, backend, consumer, pump, executor, leases, parts, stop, is_supervised=is_supervised
        )
        if settings.burst:
            parts.add(Burst(backend, app.tasks, pump, leases, parts, stop))
        controls = Controls(settings, policy, pump, executor, stop, parts, self._pipeline.start_permitted)
        for extension in extensions:
            if (part := extension(controls)) is not None:
                parts.add(part)

        self.summary = RunSummary(job_log.counters)
        self._tasks: list[asyncio.Task[None]] = []
        self._started_at = time.time()
        self._is_online = False

    async def run(self, resources: object) -> None:
        for part in self._parts:
            part.prepare()
        # This holds the subscription to commands. It is entered and closed on the background loop.
        subscription = AsyncExitStack()
        try:
            await self.executor.open(resources)
            if await self._come_online(subscription):
                try:
                    await self.stop.wait()
                    await self._drain()
                except asyncio.CancelledError:
                    self.stop.request(0)
                    await self._drain()
                    raise
        finally:
            await self._go_offline(subscription)
        if self.stop.error is not None:
            raise self.stop.error

    @property
    def is_ready(self) -> bool:
        return self._is_online and not (self.stop.is_requested or self.drain.is_cut_off)

    def describe(self) -> presence.WorkerInfo:
        settings = self._settings
        return presence.WorkerInfo(
            id=settings.id,
            holder=self._holder,
            host=socket.gethostname(),
            pid=os.getpid(),
            queues=settings.queues,
            tasks=tuple(sorted(self._app.tasks)),
            concurrency=settings.concurrency,
            running=settings.concurrency - self.executor.free_slots,
            counters=dict(self.summary.counters),
            draining=self.stop.is_requested,
            started_at=self._started_at,
            seen_at=time.time(),
        )

    async def _come_online(self, subscription: AsyncExitStack) -> bool:
        """Connects and starts the parts. Returns False if the worker was stopped before it could connect."""
        connecting = asyncio.create_task(self._connect(subscription))
        stopped = asyncio.create_task(self.stop.wait())
        try:
            await asyncio.wait([connecting, stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait(connecting, stopped)
        if connecting.cancelled():
            return False
        commands = connecting.result()
        self._is_online = True
        self._events.emit("worker_online", msgspec.to_builtins(self.describe()))
        for background in (self.leases.run, partial(self._maintenance.run, commands), self._reporter.run):
            self._spawn(in_background(background))
        for loop in (*self.pump.loops(self._pipeline), *map(self._parts.run, self._parts)):
            self._spawn(loop)
        return True

    async def _connect(self, subscription: AsyncExitStack) -> Inbox:
        """Keeps trying through an outage. An error that waiting cannot fix, such as a wrong password, is raised."""
        connecting = RetryLoop("reach the broker")
        while True:
            try:
                warnings = await self._consumer.open()
                listening = self._backend.bus.subscribe(events.CONTROL)
                commands = await on_io_loop(subscription.enter_async_context(listening))
                break
            except BrokerRefused:
                raise
            except BrokerUnavailable as error:
                connecting.failed(error)
                await asyncio.sleep(ERROR_PAUSE)
        connecting.worked()
        # A full store refuses this write, and only a running worker can make room.
        with suppress(BrokerUnavailable):
            await self._maintenance.check_in()
        if self._backend.shared and not self._app.namespace_is_set:
            warnings.append(
                f"No namespace is set, so this worker shares the default {self._app.namespace!r} with every "
                "other application on this server. Set one with App(namespace=...)."
            )
        if not self._is_supervised and (notice := unserved_notice(self._app, self._settings.queues, as_flag=False)):
            warnings.append(notice)
        for warning in warnings:
            log.warning(warning)
        return commands

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._loop_ended)

    def _loop_ended(self, task: asyncio.Task[None]) -> None:
        """Each loop handles its own errors. If one fails all the same, the worker cannot work properly and stops."""
        if not task.cancelled() and (error := task.exception()) is not None:
            self.stop.fail(error)

    async def _drain(self) -> None:
        self._spawn(self._say_draining())
        await self.drain.run()

    async def _say_draining(self) -> None:
        """Stores that the worker is draining. It waits first, or in a quick stop this could follow the check-out."""
        await asyncio.sleep(0.25)
        with suppress(BrokerUnavailable):
            await self._maintenance.check_in()

    async def _go_offline(self, subscription: AsyncExitStack) -> None:
        timeout = 0.15 if self.drain.is_cut_off or not self._is_online else 2.0
        self.summary.left_jobs = bool(self.pump.held or self.pump.in_flight)
        await cancel_and_wait(*self._tasks)
        closings = [on_io_loop(subscription.aclose()), self._consumer.close(), self.executor.close()]
        if self._is_online:
            self._is_online = False
            self._events.emit("worker_offline", msgspec.to_builtins(self.describe()))
            closings += [part.close() for part in self._parts]
            closings.append(presence.check_out(self._backend, self._holder))
        tasks = [asyncio.create_task(closing) for closing in closings]
        await asyncio.wait(tasks, timeout=timeout)
        await cancel_and_wait(*tasks)

    def _obey(self, command: events.Command) -> None:
        """Called on the background loop."""
        if command.action == "revoke" and command.queue in self._settings.queues and command.id:
            self._interrupts.revoke(command.queue, command.id)
        elif command.action == "drain" and command.id in (self._settings.id, self._holder):
            log.info("Draining, as commanded.")
            self.summary.was_drained = True
            self.stop.request_threadsafe()
