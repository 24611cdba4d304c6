"""Checks that a job is still as a snapshot shows it, and says what has changed if it is not."""

from __future__ import annotations

from bullwork.client.info import JobInfo
from bullwork.errors import JobConflict
from bullwork.model.message import State

_SINCE = {
    State.PENDING: "is now pending",
    State.SCHEDULED: "is now scheduled",
    State.STARTED: "is now running",
    State.RETRY: "is now waiting to retry",
    State.SUCCESS: "has succeeded",
    State.FAILURE: "has failed",
    State.REVOKED: "has been revoked",
}


def changed(how: State | str) -> JobConflict:
    return JobConflict(
        f"Nothing was done, because the job has changed: it {_SINCE[how] if isinstance(how, State) else how}."
    )


def require_unchanged(job: JobInfo, seen: JobInfo | None, *, same_wait: bool = False) -> None:
    """Raises JobConflict if the job differs from the snapshot `seen`.

    With `same_wait`, a job that has run since and is now waiting again also counts as changed.
    """
    if seen is None:
        return
    if job.state != seen.state:
        raise changed(job.state)
    if job.enqueued_at != seen.enqueued_at:
        raise changed("has been enqueued anew")
    if job.finished_at != seen.finished_at:
        raise changed(f"has run again, and failed with {job.error.type[:200]}" if job.error else "has run again")
    # Only a durable job's ETA is compared. That of a job which a limit holds is an estimate, and moves by itself.
    if same_wait and (job.retries != seen.retries or (job.waiting_for and job.eta != seen.eta)):
        raise changed("has run, and is waiting again")
