"""`bullwork jobs`: a listing of jobs."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from functools import partial

import click

from bullwork import App, JobInfo, Queue, State
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand, check_task_filter, chosen_queues
from bullwork.cli.listing import Listing, all_pages, limit_option
from bullwork.cli.output import data_text, json_option, print_json_array, print_table, remark, say, screen_width
from bullwork.cli.text import excerpt, relative
from bullwork.client.queue import parse_state
from bullwork.support.bridge import run_blocking

_PAGE = 200
_WIDTH_FOR_ALL_COLUMNS = 100
_MANY_QUEUES = 10
# After Node has moved a job, Redis may for a while count it under the second state in place of the first.
_COUNTED_AS = {State.SCHEDULED: State.RETRY, State.FAILURE: State.REVOKED}
_ORDER = (State.STARTED, State.RETRY, State.PENDING, State.SCHEDULED, State.FAILURE, State.REVOKED, State.SUCCESS)


@click.command(
    "jobs",
    cls=AppCommand,
    examples=["bullwork jobs tasks:app -q emails --state pending,retry", "bullwork jobs tasks:app --limit 0 --json"],
)
@click.option("-q", "--queue", metavar="NAME", help="Only this queue.")
@click.option("-s", "--state", "states", metavar="STATE", multiple=True, help=f"Only these: {', '.join(State)}.")
@click.option("-t", "--task", metavar="NAME", help="Only jobs of this task.")
@limit_option
@json_option
def command(app: App, queue: str | None, states: tuple[str, ...], task: str | None, limit: int, as_json: bool) -> None:
    """List jobs.

    Unfinished jobs come first, in the order they will run. Finished ones follow, newest first.
    """
    wanted = dict.fromkeys(parse_state(state) for given in states for state in given.split(",")) or _ORDER
    queues = chosen_queues(app, queue)
    found = (
        job
        for name, state in _worth_reading(app, queues, wanted)
        for job in all_pages(partial(Queue(app, name).jobs, state, task=task and task.strip(), limit=_PAGE))
    )
    listing = Listing(found, limit)
    if not print_jobs(listing, len(queues), as_json):
        say("No jobs match." if queue or states or task else "No jobs.")
    explain_listing(listing, app, task)


def print_jobs(jobs: Iterable[JobInfo], queue_count: int, as_json: bool, *, with_errors: bool = False) -> bool:
    """Prints the jobs as a table or as JSON. Returns False if it has printed nothing."""
    if as_json:
        print_json_array(jobs)
        return True
    rows, notes = [], []
    for job in jobs:
        rows.append(_row(job))
        notes.append(excerpt(str(job.error)) if with_errors and job.error else "")
    if rows:
        left_out = {"QUEUE": queue_count == 1, "DATA": queue_count > 1 and screen_width() < _WIDTH_FOR_ALL_COLUMNS}
        headers = [name for name in rows[0] if not left_out.get(name)]
        cells = ([row[name] for name in headers] for row in rows)
        print_table(headers, cells, shorten=["TASK", "QUEUE", "DATA"], notes=notes)
    return bool(rows)


def explain_listing(listing: Listing[JobInfo], app: App, task: str | None) -> None:
    """After the jobs have been printed, says why there were not more."""
    if listing.was_cut_short:
        remark(f"These are the first {listing.limit:,}. Use --limit for more, or --limit 0 for all.")
    elif listing.is_empty:
        check_task_filter(app, task)


def _worth_reading(app: App, queues: list[str], states: Iterable[State]) -> list[tuple[str, State]]:
    """Pairs each queue with each state. With many queues, it counts their jobs first and leaves out the empty pairs."""
    pairs = [(queue, state) for state in states for queue in queues]
    if len(queues) < _MANY_QUEUES or not Admin(app).can_list_jobs:
        return pairs
    counts = {status.name: status.counts for status in run_blocking(Admin(app).statuses(queues))}
    return [
        (queue, state) for queue, state in pairs if counts[queue][state] or counts[queue][_COUNTED_AS.get(state, state)]
    ]


def _row(job: JobInfo) -> dict[str, str]:
    return {
        "ID": job.id,
        "TASK": job.task,
        "QUEUE": job.queue,
        "STATE": job.state,
        "WHEN": _when(job),
        "DATA": excerpt(data_text(job.data)),
    }


def _when(job: JobInfo) -> str:
    if (wait := job.waiting_for) and wait.kind in ("signal", "child"):
        return f"on {wait.kind}"
    return relative(_moment(job), 1)


def _moment(job: JobInfo) -> datetime | None:
    """When the job entered its state, or when it will be due."""
    if job.state.is_final:
        return job.finished_at
    return job.started_at if job.state is State.STARTED else job.eta or job.enqueued_at
