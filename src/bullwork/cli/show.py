"""`bullwork show`: all that is stored about one job."""

from __future__ import annotations

import textwrap

import click
import msgspec

from bullwork import App, InvalidOption, JobInfo, State
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.output import data_text, json_option, print_json, say
from bullwork.cli.text import duration, excerpt, local, printable
from bullwork.errors import AmbiguousJob
from bullwork.support.bridge import run_blocking

_LONGEST_VALUE = 2000

queue_option = click.option("-q", "--queue", metavar="NAME", help="The job's queue, if several have this id.")


@click.command("show", cls=AppCommand, examples=["bullwork show tasks:app order-1041"])
@click.argument("id")
@queue_option
@json_option
def command(app: App, id: str, queue: str | None, as_json: bool) -> None:
    """Show a job's data, result, errors and log."""
    job = find_job(app, id, queue)
    log = run_blocking(Admin(app).logs(job))
    if as_json:
        print_json({**msgspec.structs.asdict(job), "log": log})
        return
    for label, value in _fields(job).items():
        if value:
            say(f"{label:<14}{printable(str(value))}")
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


def _fields(job: JobInfo) -> dict[str, object]:
    ran = (job.finished_at - job.started_at).total_seconds() if job.started_at and job.finished_at else None
    return {
        "Id": job.id,
        "Task": job.task,
        "Queue": job.queue,
        "State": f"{job.state} (a dead letter)" if job.dead_letter_queue else job.state,
        "Reason": job.reason,
        "Data": _value(job.data),
        "Result": job.state is State.SUCCESS and _value(job.value),
        "Error": job.error and excerpt(str(job.error), _LONGEST_VALUE),
        "Progress": job.progress is not None and _value(job.progress),
        "Priority": job.priority,
        "Retries": job.retries,
        "Redeliveries": job.redeliveries,
        "Requeues": job.requeues,
        "Enqueued": job.enqueued_at and local(job.enqueued_at),
        "Due": job.eta and local(job.eta),
        "Expires": job.expires_at and local(job.expires_at),
        "Started": job.started_at and local(job.started_at),
        "Finished": job.finished_at and local(job.finished_at),
        "Ran for": ran is not None and ran >= 0 and (f"{ran:.3f}s" if ran < 60 else duration(ran)),
    }


def _value(value: object) -> str:
    text = data_text(value)
    return text if len(text) <= _LONGEST_VALUE else f"{excerpt(text, _LONGEST_VALUE)} (--json prints it all)"


def _section(title: str, text: str) -> None:
    say(f"\n{title}\n{textwrap.indent(printable(text.rstrip(), lines=True), '  ')}")
