"""`bullwork dead`: the jobs that failed for good."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from bullwork import App, JobNotFound
from bullwork.cli.common import AppCommand, check_task_filter, confirm, existing_queue, yes_option
from bullwork.cli.jobs import Listing, limit_option
from bullwork.cli.output import json_option, print_json, print_json_array, print_table, say
from bullwork.cli.text import counted, excerpt, relative

_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1)
_queue_option = click.option("-q", "--queue", metavar="NAME", help="Only those from this queue.")
_task_option = click.option("-t", "--task", metavar="NAME", help="Only those of this task.")
_all_option = click.option("--all", "everything", is_flag=True, help="Every dead letter.")


@click.group("dead")
def command() -> None:
    """List, replay or delete jobs that failed for good."""


@command.command("list", cls=AppCommand, examples=["bullwork dead list tasks:app --task tasks.charge"])
@_queue_option
@_task_option
@limit_option
@json_option
def list_(app: App, queue: str | None, task: str | None, limit: int, as_json: bool) -> None:
    """List dead letters, newest first."""
    queue = None if queue is None else existing_queue(app, queue)
    listing = Listing(app.dead_letters(task=task, queue=queue, limit=limit + 1 if limit else None), limit)
    if as_json:
        print_json_array(listing)
    elif jobs := list(listing):
        print_table(
            ["ID", "TASK", "QUEUE", "FAILED"],
            [[job.id, job.task, job.queue, relative(job.finished_at, 1)] for job in jobs],
            shorten=["TASK", "QUEUE"],
            notes=[excerpt(f"({job.reason or 'error'}) {job.error or ''}") for job in jobs],
        )
    else:
        say("No dead letters match." if queue or task else "No dead letters.")
    listing.explain(app, task)


@command.command(
    cls=AppCommand,
    examples=["bullwork dead replay tasks:app order-1041", "bullwork dead replay tasks:app --task tasks.charge"],
)
@_ids_argument
@_queue_option
@_task_option
@_all_option
@json_option
def replay(app: App, everything: bool, as_json: bool, **choice: Any) -> None:
    """Run dead letters again.

    Each goes back to its own queue as the same job, with its retries reset.
    """
    _require_choice(everything, **choice)
    _apply(app, app.replay_dead_letters, "replayed", as_json, **choice)


@command.command(cls=AppCommand, examples=["bullwork dead delete tasks:app --queue emails --yes"])
@_ids_argument
@_queue_option
@_task_option
@_all_option
@yes_option
@json_option
def delete(app: App, everything: bool, yes: bool, as_json: bool, **choice: Any) -> None:
    """Delete dead letters for good."""
    _require_choice(everything, **choice)
    confirm(f"Delete {'all' if everything else 'the chosen'} dead letters for good?", yes)
    _apply(app, app.delete_dead_letters, "deleted", as_json, **choice)


def _require_choice(everything: bool, ids: tuple[str, ...], queue: str | None, task: str | None) -> None:
    """An empty list of ids, as from a failed shell substitution, must never mean all."""
    if everything and ids:
        raise click.UsageError("Give ids or --all, not both.")
    if not everything and not ids and queue is None and task is None:
        raise click.UsageError("Say which dead letters: give ids, --task, --queue or --all.")


def _apply(
    app: App,
    action: Callable[..., int],
    done: str,
    as_json: bool,
    ids: tuple[str, ...],
    queue: str | None,
    task: str | None,
) -> None:
    count = action(ids or None, task=task, queue=None if queue is None else existing_queue(app, queue))
    if as_json:
        print_json({done: count})
    else:
        say(f"{done.capitalize()} {counted(count, 'dead letter')}.")
    if not count:
        check_task_filter(app, task)
    if (missing := len({id.strip() for id in ids}) - count) > 0:
        raise JobNotFound(f"{counted(missing, 'id')} matched no dead letter. `bullwork dead list` shows them.")
