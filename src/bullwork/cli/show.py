"""`bullwork show`: all that is stored about one job."""

from __future__ import annotations

import textwrap
from contextlib import suppress
from datetime import datetime

import click
import msgspec

from bullwork import (
    App,
    HistoryEntry,
    InvalidOption,
    JobInfo,
    JobNotFound,
    State,
    Unsupported,
    WaitReason,
    WorkflowInfo,
)
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.output import data_text, json_option, print_json, print_table, say
from bullwork.cli.text import duration, excerpt, local, printable
from bullwork.errors import AmbiguousJob
from bullwork.support.bridge import run_blocking

_LONGEST_VALUE = 2000
_MOST_FAILED = 100

queue_option = click.option("-q", "--queue", metavar="NAME", help="The job's queue, if several have this id.")


@click.command("show", cls=AppCommand, examples=["bullwork show tasks:app order-1041"])
@click.argument("id")
@queue_option
@json_option
def command(app: App, id: str, queue: str | None, as_json: bool) -> None:
    """Show a job's data, result, errors, history and log, or a workflow's steps."""
    job = find_job_or_workflow(app, id, queue)
    if isinstance(job, WorkflowInfo):
        return _show_workflow(app, job, as_json)
    log = run_blocking(Admin(app).logs(job))
    history, waits = app.job(job.id, job.queue).history(), app.job(job.id, job.queue).why_waiting()
    if as_json:
        print_json({**msgspec.structs.asdict(job), "log": log, "history": history, "why_waiting": waits})
        return
    _print_fields(_fields(job, waits))
    if history:
        say("\nHistory")
        rows = (_row(entry, job) for entry in history)
        print_table(("STARTED", "KIND", "NAME", "STATE", "TOOK", "DETAIL"), rows, shorten={"DETAIL"})
    tracebacks = {attempt.traceback for attempt in job.attempts}
    for number, attempt in enumerate(job.attempts, 1):
        when = f" at {local(attempt.finished_at)}" if attempt.finished_at else ""
        _section(f"Attempt {number} failed{when}", attempt.traceback or f"{attempt.type}: {attempt.message}")
    if job.error and job.error.traceback and job.error.traceback not in tracebacks:
        _section("Traceback", job.error.traceback)
    if log:
        _section("Log", "\n".join(log))


def find_job(app: App, id: str, queue: str | None) -> JobInfo:
    queue = None if queue is None else existing_queue(app, queue)
    try:
        return app.job(id, queue).info()
    except AmbiguousJob as error:
        raise InvalidOption(str(error).replace("with queue=", "with --queue")) from None


def find_job_or_workflow(app: App, id: str, queue: str | None) -> JobInfo | WorkflowInfo:
    try:
        return find_job(app, id, queue)
    except JobNotFound:
        if queue is None:
            with suppress(JobNotFound, Unsupported):
                return app.workflow(id).info()
        raise


def _show_workflow(app: App, workflow: WorkflowInfo, as_json: bool) -> None:
    handle = app.workflow(workflow.id)
    steps, failed, result = handle.steps(), handle.failed_steps(), {}
    if workflow.state is State.SUCCESS:
        with suppress(Unsupported):
            result = {"value": handle.get(0)}
    if as_json:
        return print_json({**msgspec.structs.asdict(workflow), **result, "steps": steps, "failed_steps": failed})
    _print_fields(
        {
            "Workflow": workflow.id,
            "State": workflow.state,
            "Done": f"{workflow.done:,} of {workflow.total:,} steps",
            "Result": result and _value(result["value"]),
            "Error": workflow.error and excerpt(str(workflow.error), _LONGEST_VALUE),
            "Failed job": workflow.failed_job,
            "Started": workflow.started_at and local(workflow.started_at),
            "Finished": workflow.finished_at and local(workflow.finished_at),
        }
    )
    if shown := failed[:_MOST_FAILED]:
        say("\nFailed steps" if shown == failed else f"\nThe first {len(shown):,} of {len(failed):,} failed steps")
        errors = ((step.id, step.task, excerpt(str(step.error))) for step in shown)
        print_table(("ID", "TASK", "ERROR"), errors, shorten={"TASK", "ERROR"})
    say("\nSteps" if len(steps) == workflow.total else f"\nThe first {len(steps):,} steps")
    rows = ((step.id, step.task, step.queue, step.state) for step in steps)
    print_table(("ID", "TASK", "QUEUE", "STATE"), rows, shorten={"TASK"})


def _print_fields(fields: dict[str, object]) -> None:
    for label, value in fields.items():
        if value:
            say(f"{label:<14}{printable(str(value))}")


def _fields(job: JobInfo, waits: list[WaitReason]) -> dict[str, object]:
    return {
        "Id": job.id,
        "Task": job.task,
        "Queue": job.queue,
        "State": f"{job.state} (a dead letter)" if job.dead_letter_queue else job.state,
        "Waiting for": "; and for ".join(map(_wait, waits)),
        "Reason": job.reason,
        "Data": _value(job.data),
        "Result": job.state is State.SUCCESS and _value(job.value),
        "Error": job.error and excerpt(str(job.error), _LONGEST_VALUE),
        "Progress": job.progress is not None and _value(job.progress),
        "Priority": job.priority,
        "Fair key": job.fair_key,
        "Order key": job.order_key,
        "Options": job.options and _value(job.options),
        "Headers": job.headers and _value(job.headers),
        "Retries": job.retries,
        "Redeliveries": job.redeliveries,
        "Requeues": job.requeues,
        "Enqueued": job.enqueued_at and local(job.enqueued_at),
        "Due": not (job.waiting_for or job.state is State.REVOKED) and job.eta and local(job.eta),
        "Expires": job.expires_at and local(job.expires_at),
        "Started": job.started_at and local(job.started_at),
        "Finished": job.finished_at and local(job.finished_at),
        "Ran for": _between(job.started_at, job.finished_at),
    }


def _wait(reason: WaitReason) -> str:
    return f"{reason.text}, until {local(reason.until)}" if reason.until else reason.text


def _row(entry: HistoryEntry, job: JobInfo) -> tuple[str, ...]:
    state = "abandoned" if entry.state == "waiting" and job.state.is_final else entry.state
    details = [
        entry.child_id and f"id {entry.child_id}",
        entry.attempts > 1 and f"{entry.attempts:,} attempts",
        state == "waiting" and entry.until and f"until {local(entry.until)}",
        str(entry.error) if entry.error else entry.value is not None and data_text(entry.value),
    ]
    return (
        f"{entry.started_at.astimezone():%Y-%m-%d %H:%M:%S}" if entry.started_at else "",
        entry.kind,
        entry.name if entry.key is None else f"{entry.name} [{entry.key}]",
        state,
        "" if entry.kind == "signal" else _between(entry.started_at, entry.finished_at),
        excerpt("; ".join(each for each in details if isinstance(each, str))),
    )


def _between(start: datetime | None, end: datetime | None) -> str:
    if not (start and end) or (seconds := (end - start).total_seconds()) < 0:
        return ""
    return f"{seconds:.3f}s" if seconds < 60 else duration(seconds)


def _value(value: object) -> str:
    text = data_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{excerpt(text, _LONGEST_VALUE)} (--json prints it all)"


def _section(title: str, text: str) -> None:
    say(f"\n{title}\n{textwrap.indent(printable(text.rstrip(), lines=True), '  ')}")
