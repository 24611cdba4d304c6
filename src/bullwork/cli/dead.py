"""`bullwork dead`: the jobs that failed for good."""

from __future__ import annotations

from typing import Any

import click
import msgspec

from bullwork import App, DeadLetterGroup, InvalidOption, JobConflict, JobNotFound
from bullwork.cli.common import AppCommand, check_task_filter, confirm, existing_queue, yes_option
from bullwork.cli.jobs import explain_listing
from bullwork.cli.listing import Listing, limit_option
from bullwork.cli.output import json_option, print_json, print_json_array, print_table, remark, report, say
from bullwork.cli.text import excerpt, printable, relative
from bullwork.support.words import counted

_MOST_SHOWN = 10

_ids_argument = click.argument("ids", metavar="[ID]...", nargs=-1)
_queue_option = click.option("-q", "--queue", metavar="NAME", help="Only those from this queue.")
_task_option = click.option("-t", "--task", metavar="NAME", help="Only those of this task.")
_error_option = click.option("-e", "--error", metavar="TEXT", help="Only those with this text in their error.")
_group_option = click.option("-g", "--group", metavar="ID", help="Only this group of `bullwork dead groups`.")
_all_option = click.option("--all", "everything", is_flag=True, help="Every dead letter.")


@click.group("dead")
def command() -> None:
    """List, group, replay or delete jobs that failed for good."""


@command.command("list", cls=AppCommand, examples=["bullwork dead list tasks:app --task tasks.charge"])
@_queue_option
@_task_option
@_error_option
@limit_option
@json_option
def list_(app: App, queue: str | None, task: str | None, error: str | None, limit: int, as_json: bool) -> None:
    """List dead letters, newest first."""
    queue = None if queue is None else existing_queue(app, queue)
    listing = Listing(app.dead_letters(task=task, queue=queue, error=error, limit=limit + 1 if limit else None), limit)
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
        say("No dead letters match." if queue or task or error else "No dead letters.")
    explain_listing(listing, app, task)


@command.command(cls=AppCommand, examples=["bullwork dead groups tasks:app --error 'returned 503'"])
@_queue_option
@_task_option
@_error_option
@json_option
def groups(app: App, queue: str | None, task: str | None, error: str | None, as_json: bool) -> None:
    """Count dead letters by task, error type and where it was raised."""
    found = app.dead_letter_groups(task=task, queue=None if queue is None else existing_queue(app, queue), error=error)
    if as_json:
        print_json([_as_json(group) for group in found])
    elif not found:
        say("No dead letters match." if queue or task or error else "No dead letters.")
        check_task_filter(app, task)
    else:
        say("\n\n".join(map(_described, found)))


@command.command(
    cls=AppCommand,
    examples=["bullwork dead replay tasks:app order-1041", "bullwork dead replay tasks:app --task tasks.charge"],
)
@_ids_argument
@_queue_option
@_task_option
@_error_option
@_group_option
@_all_option
@json_option
def replay(app: App, as_json: bool, **choice: Any) -> None:
    """Run dead letters again.

    Each goes back to its own queue as the same job, with its retries reset.
    """
    chosen = _chosen(app, **choice)
    _report_outcome(app, chosen, app.replay_dead_letters(chosen), "replayed", as_json, choice["ids"], choice["task"])


@command.command(cls=AppCommand, examples=["bullwork dead delete tasks:app --queue emails --yes"])
@_ids_argument
@_queue_option
@_task_option
@_error_option
@_group_option
@_all_option
@yes_option
@json_option
def delete(app: App, yes: bool, as_json: bool, **choice: Any) -> None:
    """Delete dead letters for good.

    It shows what it has found and asks first. Jobs that fail while it waits for the answer are left alone.
    """
    chosen = _chosen(app, **choice)
    if chosen and not yes:
        remark("\n\n".join(map(_described, chosen[:_MOST_SHOWN])))
        if len(chosen) > _MOST_SHOWN:
            remark(f"… and {counted(len(chosen) - _MOST_SHOWN, 'more group')}.")
    if steps := sum(group.workflow_steps for group in chosen):
        remark(
            f"This includes {counted(steps, 'workflow step')}. A workflow that failed at a deleted step can never be "
            "resumed. It is deleted too, with its results, once it has no other dead letter and nothing left to run."
        )
    if chosen:
        confirm(f"Delete {counted(sum(group.count for group in chosen), 'dead letter')} for good?", yes)
    _report_outcome(app, chosen, app.delete_dead_letters(chosen), "deleted", as_json, choice["ids"], choice["task"])


def _chosen(
    app: App,
    everything: bool,
    ids: tuple[str, ...],
    queue: str | None,
    task: str | None,
    error: str | None,
    group: str | None,
) -> list[DeadLetterGroup]:
    # An empty list of ids, as from a failed shell substitution, must never mean all of them.
    if everything and ids:
        raise click.UsageError("Give ids or --all, not both.")
    if not everything and not ids and (queue, task, error, group) == (None,) * 4:
        raise click.UsageError("Say which dead letters: give ids, --group, --task, --error, --queue or --all.")
    queue = None if queue is None else existing_queue(app, queue)
    found = app.dead_letter_groups(ids or None, task=task, queue=queue, error=error)
    if group is not None and not (found := [each for each in found if each.id == group.strip().lower()]):
        raise InvalidOption(f"No dead letters of a group {group!r} match. `bullwork dead groups` shows the groups.")
    return found


def _report_outcome(
    app: App,
    chosen: list[DeadLetterGroup],
    count: int,
    done: str,
    as_json: bool,
    ids: tuple[str, ...],
    task: str | None,
) -> None:
    report(as_json, f"{done.capitalize()} {counted(count, 'dead letter')}.", **{done: count})
    if not chosen:
        check_task_filter(app, task)
    if (changed := sum(group.count for group in chosen) - count) > 0:
        raise JobConflict(f"{changed:,} had been replayed or deleted since they were counted, and were left alone.")
    if (missing := len({id.strip() for id in ids}) - count) > 0:
        raise JobNotFound(f"{counted(missing, 'id')} matched no dead letter. `bullwork dead list` shows them.")


def _described(group: DeadLetterGroup) -> str:
    ranges = [(each.count, each.text) for each in group.messages]
    if others := group.count - sum(count for count, _ in ranges):
        ranges.append((others, "other messages"))
    lines = [
        f"{group.id}  {counted(group.count, 'job')} of {group.task} in {group.queue}, "
        f"the last {relative(group.newest.finished_at, 1)}",
        f"  {group.error_type}" + (f" at {group.raised_at}" if group.raised_at else ""),
        *(f"  {count:>7,}  {text}" for count, text in ranges),
    ]
    return "\n".join(map(printable, lines))


def _as_json(group: DeadLetterGroup) -> dict[str, Any]:
    fields = msgspec.structs.asdict(group)
    del fields["members"], fields["newest"]
    return fields | {"last_failed_at": group.newest.finished_at}
