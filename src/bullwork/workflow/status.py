"""Works out the state of a workflow and of its steps, from the ledger and the jobs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from bullwork.model.message import ErrorInfo, Reason, Record, State
from bullwork.workflow import store
from bullwork.workflow.nodes import Node
from bullwork.workflow.store import StepFailure, StoredWorkflow

WORKFLOW_REVOKED = ErrorInfo("JobRevoked", "its workflow was revoked")
_STEPS_AROUND = 50


class Blocker(NamedTuple):
    """A step that has failed or been revoked, and has not been replayed since."""

    key: str
    failure: StepFailure
    #: It was a dead letter, and that has been deleted.
    deleted: bool
    #: When its job ended. The job may have failed again since `failure` was stored.
    ended_at: float


async def jobs_of(stored: StoredWorkflow, queues: Mapping[str, str]) -> dict[str, Record]:
    """Takes the queue of each step by the step's key, and returns the jobs of those that have one."""
    by_queue = defaultdict(list)
    for key, queue in queues.items():
        by_queue[queue].append(key)
    found = {}
    for queue, keys in by_queue.items():
        records = await stored.jobs.get(queue, [stored.job_id(key) for key in keys])
        found.update({key: record for key, record in zip(keys, records, strict=True) if record})
    return found


def queues_of(nodes: Mapping[str, Node]) -> dict[str, str]:
    return {key: node.call.queue for key, node in nodes.items() if node.call}


async def awaited_queues(stored: StoredWorkflow) -> list[str]:
    """The queues in which a step waits for a worker.

    Steps end roughly in order, so it reads only those whose number is near the count of finished steps.
    """
    done = await stored.count_done()
    numbers = range(max(done - _STEPS_AROUND, 0), min(done + _STEPS_AROUND, stored.header.steps))
    jobs = await jobs_of(stored, queues_of(await stored.nodes([str(number) for number in numbers])))
    return sorted({job.message.queue for job in jobs.values() if not job.state.is_final})


async def blockers(stored: StoredWorkflow, *, allowed_too: bool = False) -> AsyncGenerator[list[Blocker]]:
    """Yields the blockers in pages. A replay changes only the job, so each failure is checked against its job."""
    seen = set[str]()
    async for page in stored.ledger.pages(stored.failures, 100):
        failures = {key: store.decode_failure(value) for key, value in page if key not in seen}
        seen.update(failures)
        failures = {key: failure for key, failure in failures.items() if allowed_too or not failure.is_allowed}
        jobs = await jobs_of(stored, {key: failure.queue for key, failure in failures.items()})
        # A job does not expire before its success is in `done`, so reading in this order misses none.
        gone = [key for key in failures if key not in jobs]
        done = await stored.outcomes(gone)
        holding = []
        for key, failure in failures.items():
            if (job := jobs.get(key)) is None:
                if key not in done:
                    without_job = replace(failure, dead_letter=None)
                    holding.append(Blocker(key, without_job, bool(failure.dead_letter), failure.at))
            elif job.state in (State.FAILURE, State.REVOKED):
                error = job.error or failure.error
                latest = replace(failure, state=job.state, error=error, reason=job.reason, dead_letter=job.dead_letter)
                holding.append(Blocker(key, latest, False, job.finished_at or failure.at))
        if holding:
            yield holding


async def all_blockers(stored: StoredWorkflow, *, allowed_too: bool = False) -> list[Blocker]:
    return failures_first([blocker async for page in blockers(stored, allowed_too=allowed_too) for blocker in page])


def failures_first(found: list[Blocker]) -> list[Blocker]:
    return sorted(found, key=lambda each: (each.failure.state is not State.FAILURE, each.failure.at, int(each.key)))


def count_skipped(found: Sequence[Blocker]) -> int:
    """Counts the steps that wait for a blocker, and are not blockers themselves."""
    own = {int(blocker.key) for blocker in found}
    count = reached = 0
    for start, end in sorted({blocked for blocker in found for blocked in blocker.failure.blocks}):
        fresh = range(max(start, reached), end)
        count += len(fresh) - len(own.intersection(fresh))
        reached = max(reached, end)
    return count


def describe(stored: StoredWorkflow, blocker: Blocker) -> str:
    failure = blocker.failure
    how = f"failed with {failure.error}" if failure.state is State.FAILURE else f"ended: {failure.error.message}"
    return f"{failure.task} (job {stored.job_id(blocker.key)}) {how}"


async def step_records(
    stored: StoredWorkflow, nodes: Mapping[str, Node], found: list[Blocker] | None = None
) -> dict[str, tuple[Record, bool]]:
    """Returns each step's job, or a placeholder if it has none, and whether the step is waiting for earlier ones.

    `found` holds the blockers, including those that a group allows, if they have been read already.
    """
    jobs = await jobs_of(stored, queues_of(nodes))
    missing = [key for key in queues_of(nodes) if key not in jobs]
    done = await stored.outcomes(missing)
    if found is None:
        found = await all_blockers(stored, allowed_too=True) if len(done) < len(missing) else []
    own = {blocker.key: blocker.failure for blocker in found}
    causes = {blocked: blocker for blocker in reversed(found) for blocked in blocker.failure.blocks}
    records = {key: (job, False) for key, job in jobs.items()}
    for key in missing:
        message = stored.placeholder(key, nodes[key])
        record = Record(message, State.REVOKED, reason=Reason.SKIPPED)
        if isinstance(outcome := done.get(key), bytes):
            record = Record(message, State.SUCCESS, outcome)
        elif failure := outcome or own.get(key):
            record = Record(message, failure.state, None, failure.error, failure.reason, finished_at=failure.at)
        elif stored.revoked_at is not None:
            record.error, record.finished_at = WORKFLOW_REVOKED, stored.revoked_at
        elif cause := next((each for (start, end), each in causes.items() if start <= int(key) < end), None):
            record.error = ErrorInfo("JobRevoked", f"it was skipped because {describe(stored, cause)}")
            record.finished_at = cause.failure.at
        else:
            record = Record(message, State.SCHEDULED)
        records[key] = record, record.state is State.SCHEDULED
    return records
