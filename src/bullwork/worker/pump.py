"""Moves jobs between the broker and the worker.

Each round trip, called an exchange, stores the outcomes of the jobs that have finished and claims jobs for the slots
that this frees. Nothing waits to fill a batch.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

from bullwork.brokers.contracts import MAX_BATCH, MAX_BATCH_BYTES, Consumer, Exchange
from bullwork.model.transitions import Finish, Hold, Outcome
from bullwork.worker.background import ERROR_PAUSE, RetryLoop
from bullwork.worker.policy import revoked
from bullwork.worker.run import Run
from bullwork.worker.settings import Settings

# Below this concurrency, two half-size batches in flight cost more than their overlap saves.
_OVERLAP_FROM = 16
_LARGEST_BATCH = 250
_has_slot = attrgetter("has_slot")


class Receiver(Protocol):
    def receive(self, claim: Exchange) -> None: ...
    def settling(self, runs: list[Run]) -> Awaitable[None]: ...
    def settled(self, stored: list[Run], refused: list[Run], exchange: Exchange) -> None: ...


class Pump:
    def __init__(self, consumer: Consumer, settings: Settings, *, has_process_tasks: bool, claims_early: bool) -> None:
        """`claims_early` is for a worker with a loop of its own. Other code could block a shared loop for a long time,
        and a job that the store had claimed meanwhile would wait, though other workers were free."""
        self._consumer = consumer
        self._settings = settings
        # Jobs in other processes end one at a time, so overlapping their exchanges splits no batch and always pays.
        overlaps = has_process_tasks or settings.concurrency >= _OVERLAP_FROM
        #: How many exchanges may be in flight at once.
        self._depth = min(consumer.depth, settings.concurrency) if overlaps else 1
        self._batch_size = min(-(-settings.concurrency // self._depth), _LARGEST_BATCH)
        #: Every run whose outcome is not stored yet. Another thread may take a copy.
        self.held: set[Run] = set()
        self._finished: list[Run] = []
        #: The slots of held runs and of claims in flight. A slot is reused no earlier than in the exchange that
        #: settles its run, so the store never shows more started jobs than `concurrency`.
        self._used_slots = 0
        self._may_have_work = True
        #: True if the latest claim got as many jobs as it asked for.
        self._has_backlog = False
        #: Counts the calls of `look_for_work`. If one comes during a claim, that claim may have missed a new job.
        self._hints = 0
        self._pauses = 0
        #: The finished runs whose outcome is a `Hold`. Until they are stored, exchanges do not overlap. Otherwise jobs
        #: could join a line out of order, or later jobs could be delivered before these had joined it.
        self._holds: set[Run] = set()
        self._idle_loops: list[asyncio.Future[None]] = []
        self._watchers: dict[asyncio.Future[None], Callable[[], object]] = {}
        self._out_of_work = asyncio.Event()
        self._exchanges = 0
        self._claims_early = claims_early
        #: While the store has an early claim of ours, the count of hints at the time that it was sent.
        self._early_claim_at: int | None = None
        #: `Exchange.rules`, as of the latest claim.
        self.rules: Mapping[tuple[str, str], str] = {}
        self.exchanging = RetryLoop("settle and claim jobs")

    def loops(self, receiver: Receiver) -> list[Coroutine[Any, Any, None]]:
        exchanging = [self._exchange_forever(receiver) for _ in range(self._depth)]
        return [RetryLoop("wait for jobs").repeat(self._wait_for_work), *exchanging]

    @property
    def in_flight(self) -> int:
        """How many calls to the store have yet to be answered, any of which may bring jobs."""
        return self._exchanges + (self._early_claim_at is not None)

    @property
    def is_idle(self) -> bool:
        return not (self.held or self._exchanges or self._may_have_work)

    @property
    def unsaved(self) -> int:
        """How many runs have an outcome that is not stored yet."""
        return sum(run.outcome is not None for run in self.held)

    def take(self, runs: list[Run]) -> None:
        self.held.update(runs)
        self._used_slots += len(runs)

    def finish(self, run: Run, outcome: Outcome) -> None:
        run.outcome = outcome
        self._finished.append(run)
        if type(outcome) is Hold:
            self._holds.add(run)
        if self._idle_loops:
            _wake(self._idle_loops)

    def release_slot(self, run: Run) -> None:
        run.has_slot = False
        self._used_slots -= 1
        self.look_for_work()

    def look_for_work(self) -> None:
        self._may_have_work = True
        self._hints += 1
        _wake(self._idle_loops)

    def pause_claims(self) -> None:
        """Claims nothing until a matching `resume_claims`. Outcomes are still stored meanwhile."""
        self._pauses += 1
        if self._early_claim_at is not None:
            self.look_for_work()

    def resume_claims(self) -> None:
        self._pauses -= 1
        self.look_for_work()

    async def until(self, condition: Callable[[], object], recheck: float = 0.05) -> None:
        """Waits for the condition, which is tested after every exchange, and every `recheck` seconds."""
        while not condition():
            self._watchers[watcher := asyncio.get_running_loop().create_future()] = condition
            try:
                await asyncio.wait([watcher], timeout=recheck)
            finally:
                del self._watchers[watcher]

    async def _exchange_forever(self, receiver: Receiver) -> None:
        loop = asyncio.get_running_loop()
        while True:
            # Without a backlog, a second claim beside the first would only find nothing, and delay it.
            may_claim = self._may_have_work and (self._has_backlog or not self._exchanges)
            if (self._finished or (may_claim and self._must_claim())) and not (self._holds and self._exchanges):
                try:
                    await self._exchange(receiver)
                except Exception as error:
                    self.exchanging.failed(error)
                    await asyncio.sleep(ERROR_PAUSE)
            else:
                self._idle_loops.append(idle := loop.create_future())
                await idle

    def _must_claim(self) -> bool:
        """An early claim is collected even during a pause, so that it takes no jobs later."""
        return self._early_claim_at is not None or self._want(0) > 0

    def _want(self, freed: int) -> int:
        """How many jobs to claim in an exchange whose outcomes free this many slots."""
        free = self._settings.concurrency - self._used_slots + freed
        if free <= 0 or self._pauses:
            return 0
        return min(free, self._batch_size)

    def _next_batch(self) -> tuple[list[Run], list[Outcome]]:
        """Takes the finished runs that the next exchange will store."""
        finished = self._finished
        size = self._batch_size if len(finished) <= self._settings.concurrency and not self._holds else MAX_BATCH
        outcomes: list[Outcome] = [run.outcome for run in finished[:size]]  # type: ignore[misc]
        while (
            len(outcomes) > 1 and sum([len(each.value) for each in outcomes if type(each) is Finish]) > MAX_BATCH_BYTES
        ):
            del outcomes[len(outcomes) // 2 :]
        runs = finished[: len(outcomes)]
        del finished[: len(outcomes)]
        return runs, outcomes

    async def _exchange(self, receiver: Receiver) -> None:
        runs, outcomes = self._next_batch()
        freed = sum(map(_has_slot, runs))
        want, hints = self._want(freed), self._hints
        if self._early_claim_at is not None:
            # Its reply may be older than all the hints but the first, which is the one that it answers.
            hints, self._early_claim_at = self._early_claim_at + 1, None
        reserved = max(want - freed, 0)
        self._used_slots += reserved
        self._exchanges += 1
        try:
            if runs:
                await receiver.settling(runs)
            result = await self._consumer.exchange(outcomes, want)
        except BaseException:
            self._finished[:0] = runs
            self._may_have_work = True
            raise
        finally:
            self._used_slots -= reserved
            self._exchanges -= 1
        self.exchanging.worked()
        if result.revoked:
            runs = self._revoke(runs, result.revoked)
        self._used_slots -= freed
        self.held.difference_update(runs)
        if self._holds:
            self._holds.difference_update(runs)
        if want or result.deliveries:
            self.rules = result.rules
            self._has_backlog = len(result.deliveries) == want
            self._may_have_work = self._has_backlog or result.more or hints != self._hints
        elif runs:
            self._may_have_work = True
        refused = []
        if lost := result.refused and {id(outcome) for outcome in result.refused}:
            refused = [run for run in runs if id(run.outcome) in lost]
            runs = [run for run in runs if id(run.outcome) not in lost]
        receiver.settled(runs, refused, result)
        if result.deliveries:
            receiver.receive(result)
        if not self._may_have_work:
            # This comes after the jobs are started, so that a quick job's outcome is sent before the next wait begins.
            self._out_of_work.set()
            if self._claims_early and not (self.held or self._exchanges):
                self._claim_early()
        if self._idle_loops:
            _wake(self._idle_loops)
        # The conditions of `until` are tested here, since waking a task to test one would cost as much as a job.
        for watcher, condition in self._watchers.items():
            if condition() and not watcher.done():
                watcher.set_result(None)

    def _claim_early(self) -> None:
        if (want := self._want(0)) and self._consumer.claim_early(want, self.look_for_work):
            self._early_claim_at = self._hints

    def _revoke(self, runs: list[Run], unstored: Sequence[Outcome]) -> list[Run]:
        """The broker does not put a job back if a revoke is stored for it. This finishes the runs of those jobs as
        revoked, and returns the other runs."""
        outcomes = {id(outcome) for outcome in unstored}
        others = [run for run in runs if id(run.outcome) not in outcomes]
        for run in runs:
            if run.outcome is not None and id(run.outcome) in outcomes:
                # The claim that went with the outcome has taken the slot.
                run.has_slot = False
                self.finish(run, revoked(run.outcome.message))
        return others

    async def _wait_for_work(self) -> None:
        await self._out_of_work.wait()
        try:
            await self._consumer.wait(self._settings.reserve_timeout)
        finally:
            self._out_of_work.clear()
            self.look_for_work()


def _wake(waiters: list[asyncio.Future[None]]) -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
