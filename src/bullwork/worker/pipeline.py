"""The steps that a worker takes for each job, in order. A job that fails a step goes straight to the last."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from bullwork.brokers.contracts import Exchange
from bullwork.model.definition import TaskDefinition
from bullwork.model.transitions import Outcome
from bullwork.worker.crash_isolation import CrashIsolation
from bullwork.worker.executors.executor import Executor
from bullwork.worker.observers.event_publisher import EventPublisher
from bullwork.worker.observers.job_log import JobLog
from bullwork.worker.parts import Parts
from bullwork.worker.policy import Policy, handed_back, resume, revoked
from bullwork.worker.pump import Pump
from bullwork.worker.run import Run
from bullwork.worker.services.interrupts import Interrupts
from bullwork.worker.services.reports import Reporter
from bullwork.worker.stop import Stop


@dataclass
class Pipeline:
    tasks: Mapping[str, TaskDefinition]
    policy: Policy
    pump: Pump
    executor: Executor
    isolation: CrashIsolation
    interrupts: Interrupts
    reporter: Reporter
    events: EventPublisher
    job_log: JobLog
    parts: Parts
    stop: Stop
    #: The held runs that have a follow-up. While it is empty, no batch has to be searched for such runs.
    _followed: set[Run] = field(default_factory=set, init=False)

    def receive(self, claim: Exchange) -> None:
        """Step 1: makes a run for each claimed job, and takes the runs through the other steps."""
        runs = [Run(message, self.reporter) for message in claim.deliveries]
        self.pump.take(runs)
        self.events.emit_for("task_received", runs)
        if self.interrupts.early_revokes:
            self.interrupts.apply_early_revokes(claim.deliveries)
        if (follow_ups := self.parts.follow_ups) and (followed := _followed(runs, follow_ups.tasks)):
            self._followed.update(followed)
            self.parts.tell(follow_ups.claimed, followed)
        passed, is_stopping = [], self.stop.is_requested
        for run in runs:
            # A stopping worker hands its jobs back. One that came from a limit's line goes on to the limiter, which
            # alone can return it to its place in that line.
            goes_back = is_stopping and not run.limit_turn
            if (outcome := handed_back(run.message) if goes_back else self.check(run)) is None:
                passed.append(run)
            else:
                self.pump.finish(run, outcome)
        self.limit(self.isolation.divert_suspects(passed, runs, self._limit_suspects))

    def check(self, run: Run) -> Outcome | None:
        """Steps 2 to 5: returns the outcome of a job that must not run. Otherwise it sets the run's task and
        arguments, and returns None."""
        message, policy = run.message, self.policy
        if message.wait is not None:
            resume(message)
        if message.options.fault is not None:
            return policy.unreadable(run)
        if (task := self.tasks.get(message.task)) is None:  # Step 2
            return policy.unknown_task(message)
        if message.redeliveries > policy.max_redeliveries:  # Step 3
            return policy.too_many_redeliveries(message)
        if message.revoked:  # Step 4
            return revoked(message)
        if message.options.expires_at is not None and (expired := policy.expired(message)):  # Step 5
            return expired
        try:
            run.arguments, run.definition = task.parameters.decode(message.data), task
        except BaseException as error:  # Decoding runs users' validators, which can raise anything.
            return policy.undecodable(run, error)
        return None

    def limit(self, runs: list[Run]) -> None:
        """Step 6: gives limited jobs to the limiter, which starts or holds each one. The others start at once."""
        limiter = self.parts.limiter
        if limiter and (limited := _limited(runs)):
            runs = [run for run in runs if run not in limited]
            self.parts.tell(limiter.admit, list(limited))
        self.start(runs)

    def start(self, runs: list[Run], on_end: Callable[[Run], None] | None = None) -> None:
        """Step 7: runs the handlers. The executor gives each outcome to the pump."""
        if runs:
            self.events.emit_for("task_started", runs)
            self.executor.start(runs, on_end)

    async def settling(self, runs: list[Run]) -> None:
        """Called before step 8, in which the pump stores outcomes and acknowledges them in one exchange."""
        if self.reporter.was_used and any(run.has_reported for run in runs):
            await self.reporter.flush_from_worker()
        if self._followed and self.parts.follow_ups and (followed := self._with_follow_up(runs)):
            await self.parts.follow_ups.settling(followed)

    def settled(self, stored: list[Run], refused: list[Run], exchange: Exchange) -> None:
        """Called after each exchange, with the runs whose outcomes it stored and those that it refused."""
        parts = self.parts
        if refused:
            self.job_log.refused(refused)
            if parts.limiter:
                parts.tell(parts.limiter.refused, refused)
        if stored or refused:
            parts.settled(stored)
            if self._followed and parts.follow_ups:
                followed, lost = self._with_follow_up(stored), self._with_follow_up(refused)
                self._followed.difference_update(followed, lost)
                if followed or lost:
                    parts.tell(parts.follow_ups.stored, followed, exchange.owed, lost)
            for run in stored + refused:
                run.release()
        if exchange.rules and parts.limiter:
            parts.tell(parts.limiter.saw_rules, exchange.rules)

    def start_permitted(self, runs: list[Run]) -> None:
        self.start(self._still_wanted(runs, self._tell_limiter_of_end), self._tell_limiter_of_end)

    def _limit_suspects(self, runs: list[Run]) -> None:
        self.limit(self._still_wanted(runs))

    def _still_wanted(self, runs: list[Run], on_end: Callable[[Run], None] | None = None) -> list[Run]:
        """Returns the runs that may still start after a wait. If the worker has begun to stop or a job has expired
        meanwhile, the run is finished instead."""
        for run in runs:
            if outcome := handed_back(run.message) if self.stop.is_requested else self.policy.expired(run.message):
                if on_end:
                    on_end(run)
                self.pump.finish(run, outcome)
        return [run for run in runs if run.outcome is None]

    def _tell_limiter_of_end(self, run: Run) -> None:
        assert self.parts.limiter is not None
        self.parts.tell(self.parts.limiter.ended, run)

    def _with_follow_up(self, runs: list[Run]) -> list[Run]:
        return [run for run in runs if run in self._followed]


def _followed(runs: list[Run], tasks: frozenset[str]) -> list[Run]:
    return [run for run in runs if run.message.options.follow_up or (tasks and run.message.task in tasks)]


def _limited(runs: list[Run]) -> dict[Run, None]:
    """The runs that the limiter must admit, as an ordered set. The test is inline, since every job goes through it."""
    return {
        run: None
        for run in runs
        if (options := run.definition.options).rate_limit
        or options.max_concurrency
        or (run.message.turn and run.limit_turn)
    }
