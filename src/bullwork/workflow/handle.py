"""A handle on one workflow."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, suppress
from typing import Any, Generic, TypeVar

import msgspec

from bullwork.brokers.contracts import MAX_BATCH, Feature, Write
from bullwork.brokers.slicing import grouped
from bullwork.client import missing_workers
from bullwork.client.job import uncommitted_hint
from bullwork.client.runtime import Runtime
from bullwork.errors import (
    BrokerUnavailable,
    InvalidOption,
    JobFailed,
    JobNotFound,
    JobRevoked,
    JobTimeout,
    Unsupported,
)
from bullwork.model.failure import Failure
from bullwork.model.message import State
from bullwork.model.plain import plain
from bullwork.serialization import codec
from bullwork.support import checks
from bullwork.support.bridge import on_some_loop, run_blocking
from bullwork.support.checks import Duration
from bullwork.workflow import drawing, ending, names, snapshots, status, store, timers
from bullwork.workflow.drawing import Graph
from bullwork.workflow.results import result_of
from bullwork.workflow.snapshots import StepInfo, WorkflowInfo
from bullwork.workflow.store import StoredWorkflow

R = TypeVar("R", covariant=True)

# Notifications can be lost, so a waiter also reads the store this often.
_RECHECK_INTERVAL = 5.0
# Even a timeout of 0 leaves this long for one look at the store.
_READ_ALLOWANCE = 2.0
# The longest time spent on finding out why a wait timed out, which delays the error.
_LONGEST_HINT = 1.0
_FAILURE = msgspec.json.Decoder(Failure)


class Workflow(Generic[R]):
    """A started workflow. The handle holds no state: each method asks the store."""

    def __init__(self, app: Runtime, id: str) -> None:
        self._app = app
        self.id = id

    def __repr__(self) -> str:
        return f"<Workflow {self.id!r}>"

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Workflow) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def get(self, timeout: Duration | None = None) -> R:
        """Waits for the result. Raises JobFailed or JobRevoked as soon as a step has ended that way."""
        return run_blocking(self.aget(timeout))

    async def aget(self, timeout: Duration | None = None) -> R:
        limit = None if timeout is None else checks.seconds("timeout", timeout)
        self._app.backend.require(Feature.RESULTS)
        stored = await on_some_loop(self._wait(missing_workers.time_to_wait(self._app.backend, limit)))
        if unstored := stored.header.unstored:
            raise Unsupported(
                f"Workflow {self.id!r} succeeded, but {unstored} has store_result=False. "
                "Remove that option to read its results, or look at workflow.info().state."
            )
        value: R = await result_of(stored, stored.header.result, self._decode)
        return value

    def info(self) -> WorkflowInfo:
        """Returns the workflow's state, and its progress as `done` out of `total`. Raises JobNotFound."""
        return run_blocking(self.ainfo())

    async def ainfo(self) -> WorkflowInfo:
        return await snapshots.workflow_info(await self._load())

    def steps(self, *, offset: int = 0, limit: int = 100) -> list[StepInfo]:
        """Returns one page of the workflow's steps, in the order in which they were written."""
        return run_blocking(self.asteps(offset=offset, limit=limit))

    async def asteps(self, *, offset: int = 0, limit: int = 100) -> list[StepInfo]:
        end = checks.count("offset", offset) + checks.count("limit", limit, least=1, most=MAX_BATCH)
        stored = await self._load()
        keys = [str(number) for number in range(offset, min(end, stored.header.steps))]
        return await snapshots.step_infos(stored, await stored.nodes(keys))

    def failed_steps(self) -> list[StepInfo]:
        """The steps that stop it from succeeding: those that failed, earliest first, and then the revoked."""
        return run_blocking(self.afailed_steps())

    async def afailed_steps(self) -> list[StepInfo]:
        stored = await self._load()
        return snapshots.failed_steps(stored, await status.all_blockers(stored))

    def graph(self, *, limit: int = 200) -> Graph:
        """Returns at most `limit` of the steps, including the failed ones, and which of them wait for which."""
        return run_blocking(self.agraph(limit=limit))

    async def agraph(self, *, limit: int = 200) -> Graph:
        limit, stored = checks.count("limit", limit, least=1, most=MAX_BATCH), await self._load()
        return await drawing.graph(stored, await status.all_blockers(stored, allowed_too=True), limit)

    def retry(self, steps: Iterable[StepInfo] | None = None) -> int:
        """Replays the dead letters of its failed steps, or of those given, and so resumes it. Returns how many.

        A step that has run again since its `StepInfo` was read is left alone, and so is a revoked workflow.
        """
        return run_blocking(self.aretry(steps))

    async def aretry(self, steps: Iterable[StepInfo] | None = None) -> int:
        stored = await self._load()
        if not stored.is_open:
            return 0
        chosen = snapshots.failed_steps(stored, await status.all_blockers(stored)) if steps is None else list(steps)
        if not all(isinstance(step, StepInfo) and step.id.startswith(stored.job_id("")) for step in chosen):
            raise InvalidOption(f"retry() takes steps of workflow {self.id!r}, as its failed_steps() gives them.")
        seen = {step.id: step.finished_at.timestamp() if step.finished_at else 0 for step in chosen}
        by_queue = grouped((step.queue, step.id) for step in chosen if step.dead_letter_queue)
        count = sum([await self._app.backend.broker.replay(queue, ids, seen) for queue, ids in by_queue.items()])
        # A revoke that came meanwhile may have looked for unfinished jobs before these were replayed.
        if count and await stored.load() and stored.revoked_at is not None:
            await ending.revoke_all_jobs(stored)
        return count

    def revoke(self) -> bool:
        """Revokes the unfinished jobs and skips the steps still to come. Returns False if it had already ended."""
        return run_blocking(self.arevoke())

    async def arevoke(self) -> bool:
        stored = await self._load()
        if not stored.is_open:
            return False
        now = stored.now
        mark = Write(stored.group, {store.REVOKED: repr(now).encode()}, {store.ENDED: None, store.REVOKED: None})
        # The review ends the workflow, and finishes the revoke if this process dies.
        review = timers.Watchdog(self._app, [timers.OVERDUE], even_if_full=True)
        is_refused = await review.renew([timers.Work.REVIEW.of(stored.id)], [mark]) == [None]
        # After a lost reply the write is sent again, and is then refused because of its own mark.
        if is_refused and not (await stored.load() and stored.revoked_at == now):
            return False
        await store.tell_waiters([stored])
        await ending.revoke_all_jobs(stored)
        return True

    async def _load(self) -> StoredWorkflow:
        return await load(self._app, self.id)

    async def outcome(self, loaded: StoredWorkflow | None = None) -> StoredWorkflow | None:
        """Not a stable API. Returns the stored workflow if it has succeeded, or None while it runs, and else raises."""
        stored = loaded or await self._load()
        if stored.end is not None and stored.end.succeeded:
            return stored
        if stored.revoked_at is not None:
            raise JobRevoked(f"Workflow {self.id!r} has no result: it was revoked.")
        async with aclosing(status.blockers(stored)) as pages:
            if not (page := await anext(pages, None)):
                return None
        blocker = status.failures_first(page)[0]
        if blocker.failure.state is State.REVOKED:
            raise JobRevoked(f"Workflow {self.id!r} has no result: {status.describe(stored, blocker)}.")
        error = blocker.failure.error
        raise JobFailed(error.type, error.message, error.traceback, stored.job_id(blocker.key))

    async def _wait(self, timeout: float | None) -> StoredWorkflow:
        now = asyncio.get_running_loop().time
        deadline = None if timeout is None else now() + timeout
        began, warn_after = now(), missing_workers.WARN_AFTER
        try:
            async with asyncio.timeout(None if timeout is None else max(timeout, _READ_ALLOWANCE)):
                if (stored := await self.outcome(loaded := await self._load())) is not None:
                    return stored
            channel = store.channel_of(loaded.id)
            if deadline is not None and now() >= deadline:
                raise TimeoutError
            async with asyncio.timeout_at(deadline), self._app.backend.bus.subscribe(channel) as news:
                while (stored := await self.outcome()) is None:
                    if now() >= began + warn_after:
                        warn_after = 2 * (now() - began)
                        for queue in await status.awaited_queues(await self._load()):
                            await missing_workers.warn_once(self._app.backend, queue)
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(min(now() + _RECHECK_INTERVAL, began + warn_after)):
                            await news.get()
                return stored
        except TimeoutError:
            text = f"Workflow {self.id!r} was still running after {timeout:g} s. {await self._hint()}"
            raise JobTimeout(text.rstrip()) from None

    async def _hint(self) -> str:
        with suppress(TimeoutError, BrokerUnavailable, JobNotFound):
            async with asyncio.timeout(_LONGEST_HINT):
                for queue in await status.awaited_queues(await self._load()):
                    if hint := await missing_workers.hint(self._app.backend, queue):
                        return hint
        return ""

    def _decode(self, task_name: str, value: bytes) -> Any:
        if not task_name:
            return codec.decode(value, _FAILURE)
        task = self._app.tasks.get(task_name)
        return plain(value) if task is None else task.parameters.decode_result(value)


class EmptyWorkflow(Workflow[Any]):
    """A workflow made only of empty groups. With no task, it has no app to be stored in and nothing to wait for."""

    def __init__(self, result: list[Any]) -> None:
        self.id = store.PREFIX + "0"
        self._result = result

    async def aget(self, timeout: Duration | None = None) -> Any:
        return self._result

    async def ainfo(self) -> WorkflowInfo:
        return WorkflowInfo(id=self.id, state=State.SUCCESS)

    async def asteps(self, *, offset: int = 0, limit: int = 100) -> list[StepInfo]:
        return []

    async def agraph(self, *, limit: int = 200) -> Graph:
        return Graph([], [], [])

    async def afailed_steps(self) -> list[StepInfo]:
        return []

    async def aretry(self, steps: Iterable[StepInfo] | None = None) -> int:
        return 0

    async def arevoke(self) -> bool:
        return False


async def load(app: Runtime, id: str) -> StoredWorkflow:
    """Loads a workflow by its generated id, or by the id that its user gave it."""
    stored = StoredWorkflow(app, id if id.startswith(store.PREFIXES) else await names.find(app, id) or "")
    if not await stored.load():
        raise JobNotFound(
            f"There is no workflow {id!r}. It never existed here, its result has expired, "
            f"or its dead letter was deleted.{uncommitted_hint(app)}"
        )
    return stored
