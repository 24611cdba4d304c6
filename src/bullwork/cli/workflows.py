"""`bullwork workflows`: those that are running or can be resumed, and retrying their failed steps."""

from __future__ import annotations

from functools import partial

import click

from bullwork import App, WorkflowInfo
from bullwork.cli.common import AppCommand
from bullwork.cli.groups import ListsByDefault
from bullwork.cli.listing import Listing, all_pages, page_size
from bullwork.cli.output import json_option, print_json_array, print_table, remark, report, say
from bullwork.cli.text import excerpt, printable, relative
from bullwork.support.words import counted

_PAGE = 1000


@click.group("workflows", cls=ListsByDefault)
def command() -> None:
    """List workflows, or retry the failed steps of one.

    With no command, it lists them. `bullwork show` and `bullwork revoke` take a workflow's id too.
    """


@command.command("list", cls=AppCommand, examples=["bullwork workflows tasks:app --state failure"])
@click.option("-s", "--state", metavar="STATE", help="Only those in this state: started, failure or revoked.")
@click.option("--match", default="", metavar="TEXT", help="Only those with this in their id or in a task's name.")
@click.option("-n", "--limit", type=click.IntRange(0), default=50, show_default=True, metavar="N", help="0 for all.")
@json_option
def list_(app: App, state: str | None, match: str, limit: int, as_json: bool) -> None:
    """List those that are running or can be resumed, newest first."""
    found = Listing(all_pages(partial(app.workflows, state=state, match=match, limit=page_size(limit, _PAGE))), limit)
    if as_json:
        print_json_array(found)
    elif shown := list(found):
        print_table(
            ["ID", "TASKS", "STATE", "DONE", "STARTED"],
            list(map(_row, shown)),
            shorten=["TASKS"],
            notes=[excerpt(f"{each.failed_task} ended with {each.error}") if each.failed_job else "" for each in shown],
        )
    else:
        say("No workflows match." if state or match else "No workflow is running or can be resumed.")
    if found.was_cut_short:
        remark(f"These are the newest {limit:,}. Use --state or --match to narrow them, or --limit 0 for all.")


@command.command(cls=AppCommand, examples=["bullwork workflows retry tasks:app order-17"])
@click.argument("id")
@json_option
def retry(app: App, id: str, as_json: bool) -> None:
    """Run a workflow's failed steps again, and so resume it."""
    workflow = app.workflow(id)
    if not (count := workflow.retry()):
        state = workflow.info().state
        raise click.ClickException(printable(f"Workflow {workflow.id} has no step to retry. Its state is {state}."))
    report(as_json, f"Retried {counted(count, 'step')}.", id=workflow.id, retried=count)


def _row(workflow: WorkflowInfo) -> list[str]:
    done = f"{workflow.done:,}/{workflow.total:,}"
    return [workflow.id, ", ".join(workflow.tasks), workflow.state, done, relative(workflow.started_at, 1)]
