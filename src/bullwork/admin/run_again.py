"""A new job that repeats a finished one."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from bullwork.client.changes import changed, require_unchanged
from bullwork.client.info import JobInfo, job_info
from bullwork.client.job import Job
from bullwork.client.producer import submit_for_user
from bullwork.client.runtime import Runtime
from bullwork.errors import JobConflict
from bullwork.model.message import ON_ERROR, Message, Options, new_id


async def run_again(app: Runtime, seen: JobInfo) -> Job[Any]:
    """It copies the stored job, since decoding and encoding the data can change what the handler gets."""
    _require_repeatable(seen)
    jobs = app.backend.need_jobs("Running a job again")
    [record] = await jobs.get(seen.queue, [seen.id])
    if record is None:
        raise changed("is no longer stored")
    require_unchanged(job_info(app, record), seen)
    old, now = record.message, await app.backend.broker.clock.now()
    copy = Message(new_id(), old.task, old.queue, old.data, now, _options_of_copy(old, now))
    if holder := (await submit_for_user(app, [copy])).get(copy.id):
        [other] = await jobs.get(copy.queue, [holder])
        if other is not None and not other.state.is_final:
            raise JobConflict(
                f"Nothing was enqueued, because job {holder!r} has the same dedupe key and is unfinished."
            )
        # The key is held only by the dedupe window of a job that has ended. The user asked for a repeat, so the copy
        # goes without the key.
        native = _without(copy.options.native, "debounce")
        copy.options = replace(copy.options, dedupe_key=None, dedupe_window=None, native=native)
        await submit_for_user(app, [copy])
    return Job(app, copy.id, copy.queue)


def _require_repeatable(job: JobInfo) -> None:
    if job.dead_letter_queue is not None:
        raise JobConflict("The job is a dead letter, so a copy would leave it to be run twice. Replay it instead.")
    if not job.state.is_final:
        raise JobConflict(f"The job has not finished: its state is {job.state}.")
    if job.follow_up is not None:
        raise JobConflict(
            f"The job is a step of workflow {job.follow_up}, which would never get the result of a copy. "
            "Start the workflow again instead."
        )


def _options_of_copy(old: Message, now: float) -> Options:
    options = old.options
    time_to_start = (options.expires_at or 0) - old.enqueued_at
    return replace(
        options,
        # The copy has as much time to start as the first job had.
        expires_at=now + time_to_start if time_to_start > 0 else None,
        # A debounced copy would put old arguments in place of a newer call's.
        debounce=None,
        debounce_max=None,
        # No parent or schedule waits for the copy.
        follow_up=ON_ERROR if options.on_error else None,
        native=_without(options.native, "repeat"),
    )


def _without(native: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    return {key: value for key, value in (native or {}).items() if key != name} or None
