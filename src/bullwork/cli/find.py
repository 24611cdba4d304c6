"""`bullwork find`: a search of all jobs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import click

from bullwork import App, JobInfo, State
from bullwork.admin.search import FoundJobs
from bullwork.cli import values
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.jobs import explain_listing, print_jobs
from bullwork.cli.listing import Listing, limit_option, page_size
from bullwork.cli.output import json_option, say
from bullwork.support import checks

_PAGE = 500
_SCANNED_BETWEEN_REPORTS = 50_000


@click.command(
    "find",
    cls=AppCommand,
    examples=[
        "bullwork find tasks:app order 1041",
        "bullwork find tasks:app --data order_id=1041 --json",
        "bullwork find tasks:app --task charge --error 'card declined' --since 2h",
    ],
)
@click.argument("words", nargs=-1)
@click.option("-t", "--task", metavar="TEXT", help="Part of the task's name.")
@click.option("-d", "--data", metavar="NAME=VALUE", multiple=True, help="An argument, or only its whole value.")
@click.option("-e", "--error", metavar="TEXT", help="Part of the error's type or message.")
@click.option("-w", "--workflow", metavar="ID", help="Only this workflow's jobs.")
@click.option("-q", "--queue", metavar="NAME", help="Only this queue.")
@click.option("-s", "--state", "states", metavar="STATE", multiple=True, help=f"Only these: {', '.join(State)}.")
@click.option("--since", metavar="WHEN", type=values.seconds_or_moment, help="Only jobs active since: 2h, or a time.")
@click.option("--retried", is_flag=True, help="Only jobs that have been retried.")
@limit_option
@json_option
def command(
    app: App,
    words: tuple[str, ...],
    data: tuple[str, ...],
    queue: str | None,
    states: tuple[str, ...],
    since: float | datetime | None,
    limit: int,
    as_json: bool,
    **filters: Any,
) -> None:
    """Search the jobs of all queues and states.

    Each of the WORDS must be in a job's task, arguments, error or id.
    """
    if isinstance(since, float):
        since = datetime.now(UTC) - timedelta(seconds=checks.seconds("--since", since))
    search = partial(
        app.find_jobs,
        " ".join(words),
        queue=queue and existing_queue(app, queue),
        state=",".join(states) or None,
        data=[_argument(each) for each in data] or None,
        since=since,
        limit=page_size(limit, _PAGE),
        scan_limit=_SCANNED_BETWEEN_REPORTS,
        **filters,
    )
    listing = Listing(_every_match(search, has_status_line=not as_json), limit)
    if not print_jobs(listing, 1 if queue else len(app.queues(discover=False)), as_json, with_errors=True):
        say("No jobs match. A finished job is kept only until its result expires.")
    explain_listing(listing, app, None)


def _argument(given: str) -> object:
    name, has_name, value = given.partition("=")
    return {name.strip(): value} if has_name else given


def _every_match(search: Callable[..., FoundJobs], *, has_status_line: bool) -> Iterator[JobInfo]:
    cursor, scanned = None, 0
    while True:
        page = search(cursor=cursor)
        if cursor and has_status_line:
            _show_status("")
        yield from page
        if (cursor := page.cursor) is None:
            return
        scanned += page.scanned
        if has_status_line:
            _show_status(f"Searched {scanned:,} jobs...")


def _show_status(text: str) -> None:
    """On a terminal, replaces the line that the cursor is in."""
    if sys.stderr.isatty():
        click.echo(f"\r{text:40}\r", nl=False, err=True)
