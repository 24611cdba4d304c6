"""Moves jobs between the broker and the worker: each round trip settles what has finished and claims for
the slots that frees. Nothing waits to fill a batch."""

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

# Below this, two half-size batches in flight cost more than their overlap gains.
_OVERLAP_FROM = 16
_LARGEST_SHARE = 250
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
        self._lanes = min(consumer.depth, settings.concurrency) if overlaps else 1
        self._share = min(-(-settings.concurrency // self._lanes), _LARGEST_SHARE)
        #: Every run whose outcome is not stored yet. Another thread may take a copy.
        self.held: set[Run] = set()
        self._finished: list[Run] = []
        # Slots of held runs and of claims in flight. A slot passes on only in the exchange that settles its
        # run, or later, so the store never shows more started jobs than `concurrency`.
        self._occupied = 0
        self._may_have_work = True
        self._has_backlog = False
        self._hints = 0
        self._pauses = 0
        # Until these are stored, one exchange goes at a time. Two could take places in a line, or deliver the jobs
        # behind those places, in either order.
        self._holds: set[Run] = set()
        self._sleepers: list[asyncio.Future[None]] = []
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
        lanes = [self._lane(receiver) for _ in range(self._lanes)]
        return [RetryLoop("wait for jobs").repeat(self._wait_for_work), *lanes]

    @property
    def in_flight(self) -> int:
        """How many calls to the store have yet to be answered, any of which may bring jobs."""
        return self._exchanges + (self._early_claim_at is not None)

    @property
    def is_idle(self) -> bool:
        return not (self.held or self._exchanges or self._may_have_work)

    @property
    def unsaved(self) -> int:
        return sum(run.outcome is not None for run in self.held)

    def take(self, runs: list[Run]) -> None:
        self.held.update(runs)
        self._occupied += len(runs)

    def finish(self, run: Run, outcome: Outcome) -> None:
        run.outcome = outcome
        self._finished.append(run)
        if type(outcome) is Hold:
            self._holds.add(run)
        if self._sleepers:
            _wake(self._sleepers)

    def release_slot(self, run: Run) -> None:
        run.has_slot = False
        self._occupied -= 1
        self.look_for_work()

    def look_for_work(self) -> None:
        self._may_have_work = True
        self._hints += 1
        _wake(self._sleepers)

    def pause_claims(self) -> None:
        """Until a matching `resume_claims`. Outcomes are still stored meanwhile."""
        self._pauses += 1
        if self._early_claim_at is not None:
            self.look_for_work()

    def resume_claims(self) -> None:
        self._pauses -= 1
        self.look_for_work()

    async def until(self, condition: Callable[[], object], recheck: float = 0.05) -> None:
        """The condition is tested after every exchange, and every `recheck` seconds."""
        while not condition():
            self._watchers[watcher := asyncio.get_running_loop().create_future()] = condition
            try:
                await asyncio.wait([watcher], timeout=recheck)
            finally:
                del self._watchers[watcher]

    async def _lane(self, receiver: Receiver) -> None:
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
                self._sleepers.append(sleeper := loop.create_future())
                await sleeper

    def _must_claim(self) -> bool:
        """An early claim is collected even during a pause, so that it takes no jobs later."""
        return self._early_claim_at is not None or self._want(0) > 0

    def _want(self, freed: int) -> int:
        free = self._settings.concurrency - self._occupied + freed
        if free <= 0 or self._pauses:
            return 0
        return min(free, self._share)

    def _next_batch(self) -> tuple[list[Run], list[Outcome]]:
        finished = self._finished
        size = self._share if len(finished) <= self._settings.concurrency and not self._holds else MAX_BATCH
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
        self._occupied += reserved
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
            self._occupied -= reserved
            self._exchanges -= 1
        self.exchanging.worked()
        if result.revoked:
            runs = self._revoke(runs, result.revoked)
        self._occupied -= freed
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
            # Last, so that a quick job's outcome goes out ahead of the next wait for work.
            self._out_of_work.set()
            if self._claims_early and not (self.held or self._exchanges):
                self._claim_early()
        if self._sleepers:
            _wake(self._sleepers)
        # Tested here, since waking a task to test it would cost as much as a job.
        for watcher, condition in self._watchers.items():
            if condition() and not watcher.done():
                watcher.set_result(None)

    def _claim_early(self) -> None:
        if (want := self._want(0)) and self._consumer.claim_early(want, self.look_for_work):
            self._early_claim_at = self._hints

    def _revoke(self, runs: list[Run], unstored: Sequence[Outcome]) -> list[Run]:
        """Ends the runs whose jobs were about to go back though a revoke is stored. Returns the others."""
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
