"""`bullwork jobs`: a listing of jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime

import click

from bullwork import App, JobInfo, Queue, State
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand, check_task_filter, chosen_queues
from bullwork.cli.output import data_text, json_option, print_json_array, print_table, remark, say, screen_width
from bullwork.cli.text import excerpt, relative
from bullwork.client.queue import parse_state
from bullwork.support.bridge import run_blocking

_PAGE = 200
_ROOM_FOR_ALL = 100
_MANY_QUEUES = 10
# After Node has moved jobs, Redis's counts may for a while have one of these under the other.
_TWINS = {State.SCHEDULED: State.RETRY, State.FAILURE: State.REVOKED}
_ORDER = (State.STARTED, State.RETRY, State.PENDING, State.SCHEDULED, State.FAILURE, State.REVOKED, State.SUCCESS)

limit_option = click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, 100_000_000),
    metavar="N",
    default=50,
    help="At most this many; 0 for all.  [default: 50]",
)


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
    sources = _worth_reading(app, queues, wanted)
    found = (job for name, state in sources for job in _every_job(Queue(app, name), state, task and task.strip()))
    listing = Listing(found, limit)
    if not print_jobs(listing, len(queues), as_json):
        say("No jobs match." if queue or states or task else "No jobs.")
    listing.explain(app, task)


def print_jobs(jobs: Iterable[JobInfo], queue_count: int, as_json: bool, *, with_errors: bool = False) -> bool:
    """False if it has printed nothing."""
    if as_json:
        print_json_array(jobs)
        return True
    rows, notes = [], []
    for job in jobs:
        rows.append(_row(job))
        notes.append(excerpt(str(job.error)) if with_errors and job.error else "")
    if rows:
        left_out = {"QUEUE": queue_count == 1, "DATA": queue_count > 1 and screen_width() < _ROOM_FOR_ALL}
        headers = [name for name in rows[0] if not left_out.get(name)]
        cells = ([row[name] for name in headers] for row in rows)
        print_table(headers, cells, shorten=["TASK", "QUEUE", "DATA"], notes=notes)
    return bool(rows)


class Listing:
    """The first `limit` jobs, or all if that is 0."""

    def __init__(self, jobs: Iterable[JobInfo], limit: int) -> None:
        self._jobs = jobs
        self._limit = limit
        self._seen = 0

    def __iter__(self) -> Iterator[JobInfo]:
        for job in self._jobs:
            self._seen += 1
            if self._seen > self._limit > 0:
                return
            yield job

    def explain(self, app: App, task: str | None) -> None:
        """Says why the listing was short, if it was."""
        if self._seen > self._limit > 0:
            remark(f"These are the first {self._limit:,}. Use --limit for more, or --limit 0 for all.")
        elif not self._seen:
            check_task_filter(app, task)


def _worth_reading(app: App, queues: list[str], states: Iterable[State]) -> list[tuple[str, State]]:
    """Each queue with each state, less those that counting shows to be empty where there are many."""
    pairs = [(queue, state) for state in states for queue in queues]
    if len(queues) < _MANY_QUEUES or not Admin(app).can_list_jobs:
        return pairs
    counts = {status.name: status.counts for status in run_blocking(Admin(app).statuses(queues))}
    return [(queue, state) for queue, state in pairs if counts[queue][state] or counts[queue][_TWINS.get(state, state)]]


def _every_job(queue: Queue, state: State, task: str | None) -> Iterator[JobInfo]:
    page = queue.jobs(state, task=task, limit=_PAGE)
    yield from page
    while page.cursor is not None:
        page = queue.jobs(state, task=task, limit=_PAGE, cursor=page.cursor)
        yield from page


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
