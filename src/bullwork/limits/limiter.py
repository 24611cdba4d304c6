"""Starts the jobs of tasks with a `rate_limit` or `max_concurrency`, or holds them in line.

A job asks the store for a permit just before it starts. If it is refused, it is held in a line of its queue. Whoever
learns that there is room wakes the lines. The jobs that are let out ask again, this time with a turn, which puts them
ahead of jobs that have not waited. A job that is only behind a few quick ones in this worker is not held, but asks a
moment later: see standby.py.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from bullwork.brokers.contracts import MAX_BATCH, Backend, Wake
from bullwork.brokers.contracts.permits import Change, Request, Return
from bullwork.brokers.slicing import slices
from bullwork.limits import migration
from bullwork.limits.deploys import Reopener
from bullwork.limits.permit import Permit
from bullwork.limits.rules import Limit, line_name
from bullwork.limits.standby import Standby
from bullwork.model.definition import GROUP, TaskDefinition
from bullwork.model.message import Line
from bullwork.support.batcher import Batcher
from bullwork.support.bridge import call_soon_on
from bullwork.worker.background import RetryLoop, in_background
from bullwork.worker.contracts import Limiter
from bullwork.worker.controls import Controls
from bullwork.worker.run import Run

# How long a hold may take to reach the broker. A job whose hold takes longer waits for its line's deadline.
_LATE_HOLD = 2.0
# If two answers say that there will be room at times this close together, they differ only by their time in transit.
_SAME_TIME = 0.1
_NO_GROUP = "no group"


class Limits(Limiter):
    def __init__(self, backend: Backend, tasks: Mapping[str, TaskDefinition], controls: Controls) -> None:
        self._backend = backend
        self._tasks = tasks
        self._controls = controls
        self._pump = controls.pump
        settings = controls.settings
        self._lease = settings.visibility_timeout
        # A dead worker's permit lasts until its job has been recovered, so that the job gets it back ahead of the line.
        self._permit_lease = self._lease + 3 * settings.recovery_interval
        self._permits = backend.need_permits("A limit")
        self._counting_permits = migration.WithEarlierStarts(self._permits, backend.need_ledger("A limit"))
        self._limit_of: Callable[[TaskDefinition], Limit] = functools.cache(self._make_limit)
        self._groups = {task.limit_name: task for task in tasks.values() if task.options.limit_group}
        self._changes = Batcher(self._change)
        self._standby = Standby(self._ask)
        self._wakes = Batcher(self._wake)
        self._stored_holds = Batcher(self._check_holds)
        self._reopener = Reopener(backend, tasks, controls.pump)
        self._has_process_rates = any(map(_is_paced_process, tasks.values()))
        #: How many runs are waiting for the answer to their request.
        self._asking = 0
        #: The background loop reads this too, and so copies it first.
        self._running: dict[Run, Permit] = {}
        #: The unsettled runs that came to `admit` with a turn. Any other run's turn is passed on when it is settled.
        self._turns: set[Run] = set()
        #: The runs whose holds are not stored yet.
        self._holding: dict[Run, Permit] = {}
        #: The lines to whose head such a run is returning, because it had a turn and was refused all the same.
        self._returning_to: set[tuple[str, Line]] = set()
        self._is_pausing = False

    def _make_limit(self, task: TaskDefinition) -> Limit:
        if not task.options.limit_group:
            return Limit(task)
        if (first := self._groups.setdefault(task.limit_name, task)) is not task:
            return self._limit_of(first)
        return Limit(task, *(each for each in self._tasks.values() if each.limit_name == task.limit_name))

    def prepare(self) -> None:
        self._pump.pause_claims()

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        renewing, interval = RetryLoop("renew permits"), self._controls.settings.renewal_interval
        await migration.release_backlogs(self._backend, self._tasks)
        self._pump.resume_claims()
        await asyncio.gather(
            RetryLoop("check limits").repeat(self._changes.handle_next),
            RetryLoop("wake throttled jobs").repeat(self._wakes.handle_next),
            RetryLoop("check the waits of throttled jobs").repeat(self._stored_holds.handle_next),
            self._reopener.run(),
            in_background(lambda: renewing.repeat(self._renew, interval)),
        )

    def is_busy(self) -> bool:
        # A worker that is stopping leaves changed limits to the others.
        is_reopening = self._reopener.is_busy() and not self._controls.is_stopping()
        return self._changes.is_busy() or self._wakes.is_busy() or self._stored_holds.is_busy() or is_reopening

    # From a claim to a start or a hold

    def admit(self, runs: list[Run]) -> None:
        permits, unlimited, wrong_lines = [], [], set()
        ask_until = time.monotonic() + self._lease
        for run in runs:
            task, message, turn, line = run.definition, run.message, run.limit_turn, None
            if task.options.is_limited:
                try:
                    key = task.limit_key_of(run.arguments)
                except Exception as error:
                    self._pump.finish(run, self._controls.policy.invalid(run, error))
                    continue
                line = task.line_for(key, message.options.priority)
                request = Request(f"{message.queue}@{message.id}", message.token, line_name(message))
                if turn is not None and turn.line == line:
                    request.has_turn, request.is_last = True, turn.is_last
                permits.append(Permit(run, self._limit_of(task), key, line, request, ask_until))
            else:
                unlimited.append(run)
            if turn is not None:
                self._turns.add(run)
                if turn.line != line:
                    wrong_lines.add((message.queue, turn.line))
        # The limit or its key has changed or gone, so none of the jobs behind belongs in that line either.
        self._wakes.add(*(Wake(queue, line, MAX_BATCH, self._lease) for queue, line in wrong_lines))
        self._standby.admit(permits)
        if unlimited:
            self._controls.start(unlimited)

    def _ask(self, permits: list[Permit]) -> None:
        self._asking += len(permits)
        self._changes.add(*permits)

    async def _change(self, permits: list[Permit]) -> None:
        """Asks for the permits that are new, and returns those that are over."""
        self._changes.put_back(permits[MAX_BATCH:])
        del permits[MAX_BATCH:]
        if self._has_process_rates and (count := _processes_needed(permits)) and not self._controls.is_stopping():
            # Otherwise jobs that were granted at different times would start together, once their processes are up.
            await self._controls.executor.warm_up(count)
        self._withdraw_unwanted(permits)
        changes: dict[tuple[Limit, str], tuple[list[Return], list[Permit]]] = {}
        for permit in permits:
            returns, asking = changes.setdefault((permit.limit, permit.key), ([], []))
            if permit.is_over:
                returns += permit.returns()
            else:
                asking.append(permit)
        try:
            answers = await self._counting_permits.change(
                [
                    Change(limit.task.limit_name, key, limit.rule, returns, [permit.request for permit in asking])
                    for (limit, key), (returns, asking) in changes.items()
                ],
                self._permit_lease,
            )
        except BaseException:
            self._changes.put_back(permits)
            raise
        granted: set[Permit] = set()
        for ((limit, key), (returns, asking)), answer in zip(changes.items(), answers, strict=True):
            if answer.waiting or not all(answer.granted):
                self._ask(self._standby.close(limit, key))
            for permit, is_granted in zip(asking, answer.granted, strict=True):
                if is_granted:
                    granted.add(permit)
                else:
                    self._hold(permit, None if answer.room else answer.wait)
            # If there is no room and no rate limit, the lines are woken when the next permit is returned.
            if answer.waiting and (answer.room or limit.rule.starts):
                has_freed = returns and (limit.rule.concurrency or any(each.is_unused for each in returns))
                if has_freed or any(each.request.has_turn and each in granted for each in asking):
                    self._wakes.add(*limit.wakes(key, answer, self._lease))
        if granted:
            self._start([permit for permit in permits if permit in granted])
        self._resume_claims()

    def _start(self, permits: list[Permit]) -> None:
        runs = []
        for permit in permits:
            run = permit.run
            if self._controls.is_stopping() or run.interruption:
                # The next change withdraws it, and so refunds its start.
                self._changes.add(permit)
                continue
            if permit.request.is_last:
                # The line no longer counts as waiting, but a job that was refused may still be on its way there.
                self._wakes.add(Wake(run.message.queue, permit.line, 1, _LATE_HOLD))
            self._running[run] = permit
            runs.append(run)
        self._asking -= len(runs)
        self._controls.start(runs)

    def _withdraw_unwanted(self, permits: list[Permit]) -> None:
        """Settles the runs that must not start after all. Each gives back its permit, since a request whose reply
        was lost may have been granted."""
        controls, unused_turns = self._controls, []
        is_stopping, now = controls.is_stopping(), time.monotonic()
        for permit in permits:
            if permit.is_over:
                continue
            run, has_turn = permit.run, permit.request.has_turn
            # It would overtake a job that is on its way back to the head of the same line.
            is_early = has_turn and (run.message.queue, permit.line) in self._returning_to
            if not (is_stopping or is_early or run.interruption or now > permit.ask_until):
                continue
            permit.is_over = True
            if is_stopping:
                # They join this batch, since jobs that are handed back keep their order only within an exchange.
                behind = self._standby.close(permit.limit, permit.key)
                self._asking += len(behind)
                permits += behind
            if has_turn:
                unused_turns.append((run.message.queue, permit.line))
            if has_turn and not run.interruption:
                self._hold(permit, None)
            else:
                self._asking -= 1
                self._standby.leave(permit)
                self._pump.finish(run, controls.policy.interrupted(run))
        self._pass_on(unused_turns)

    def _hold(self, permit: Permit, delay: float | None) -> None:
        run = permit.run
        self._asking -= 1
        self._standby.leave(permit)
        self._holding[run] = permit
        if delay and permit.limit.rule.starts and permit.limit.rule.concurrency:
            permit.held_until = time.monotonic() + delay
        if permit.request.has_turn:
            self._returning_to.add((run.message.queue, permit.line))
        if not self._is_pausing:
            # A claim would put newer jobs in line ahead of those that this worker has in hand.
            self._is_pausing = True
            self._pump.pause_claims()
        self._pump.finish(run, permit.limit.hold(run.message, permit.line, delay))

    def _resume_claims(self) -> None:
        if self._is_pausing and not (self._holding or self._asking):
            self._is_pausing = False
            self._returning_to.clear()
            self._pump.resume_claims()

    # While a job runs, and afterwards

    def ended(self, run: Run) -> None:
        if (permit := self._running.pop(run, None)) is not None:
            permit.is_over = True
            self._changes.add(permit)
            self._standby.leave(permit)

    def settled(self, runs: Sequence[Run]) -> None:
        if turns := [(run, run.limit_turn) for run in runs if run.message.turn is not None]:
            self._pass_on([(run.queue, turn.line) for run, turn in turns if turn and run not in self._turns])
            self._turns.difference_update(runs)
        if self._is_pausing:
            held = [self._holding.pop(run) for run in runs if run in self._holding]
            self._stored_holds.add(*[permit for permit in held if permit.held_until])
            self._resume_claims()

    def refused(self, runs: Sequence[Run]) -> None:
        self.settled(runs)

    async def _renew(self) -> None:
        """Runs on the background loop, since a handler may block the worker's loop."""
        running = [permit for permit in self._running.copy().values() if permit.limit.rule.concurrency]
        for permits in slices(running):
            try:
                await self._permits.change([permit.renewal() for permit in permits], self._permit_lease)
            finally:
                # A renewal that lands after its permit's return brings the permit back.
                if over := [permit for permit in permits if permit.is_over]:
                    call_soon_on(self._loop, self._changes.add, *over)

    # Waking lines

    def _pass_on(self, unused_turns: Iterable[tuple[str, Line]]) -> None:
        for (queue, line), count in Counter(unused_turns).items():
            self._wakes.add(Wake(queue, line, count, self._lease))

    async def _check_holds(self, permits: list[Permit]) -> None:
        """Asks again when there will be room, now that these holds are stored, and corrects their lines' deadlines.

        A permit that is returned while the rate is used up gives the line no credit, only an earlier deadline. A hold
        that was on its way at that moment overwrites this deadline with its own later one.
        """
        latest = list({(permit.run.queue, permit.line): permit for permit in permits}.values())
        try:
            changes = [Change(each.limit.task.limit_name, each.key, each.limit.rule) for each in latest]
            answers = await self._counting_permits.change(changes, self._permit_lease)
        except BaseException:
            self._stored_holds.put_back(latest)
            raise
        now = time.monotonic()
        for permit, answer in zip(latest, answers, strict=True):
            if now + answer.wait + _SAME_TIME < permit.held_until:
                answer.waiting = [permit.request.line]
                self._wakes.add(*permit.limit.wakes(permit.key, answer, self._lease))

    async def _wake(self, wakes: list[Wake]) -> None:
        self._wakes.put_back(wakes[MAX_BATCH:])
        try:
            await self._backend.broker.wake(wakes[:MAX_BATCH])
        except BaseException:
            self._wakes.put_back(wakes[:MAX_BATCH])
            raise
        self._pump.look_for_work()

    def saw_rules(self, rules: Mapping[tuple[str, str], str]) -> None:
        for (queue, group), version in rules.items():
            if (task := self._tasks.get(group) or self._groups.get(group)) is not None:
                own = self._limit_of(task).version
            else:
                # Another worker may have a task that this one lacks, and `Reopener` checks that. Workers do not
                # announce their limit groups, so an unknown group is taken to have been removed.
                own = _NO_GROUP if group.startswith(GROUP) else version
            if version != own:
                self._reopener.add(queue, group, own)


def _is_paced_process(task: TaskDefinition) -> bool:
    return task.options.executor == "process" and task.options.rate_limit is not None


def _processes_needed(permits: list[Permit]) -> int:
    """The most jobs that these requests can start in processes under a rate."""
    asking = Counter(
        (each.limit, each.key) for each in permits if not each.is_over and _is_paced_process(each.run.definition)
    )
    return sum(min(count, limit.rule.starts, limit.rule.concurrency or count) for (limit, _), count in asking.items())
