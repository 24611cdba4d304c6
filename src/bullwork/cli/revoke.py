"""`bullwork revoke`: stops jobs."""

from __future__ import annotations

import click

from bullwork import App, JobInfo, State
from bullwork.cli.common import AppCommand
from bullwork.cli.output import json_option, print_json, say
from bullwork.cli.show import find_job_or_workflow, queue_option
from bullwork.cli.text import printable


@click.command("revoke", cls=AppCommand, examples=["bullwork revoke tasks:app order-1041 order-1042"])
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@queue_option
@json_option
def command(app: App, ids: tuple[str, ...], queue: str | None, as_json: bool) -> None:
    """Stop waiting or running jobs, or workflows.

    A waiting job never starts, and a running one is told to stop. If any id is unknown, nothing is revoked.
    """
    outcomes = []
    for job in [find_job_or_workflow(app, id, queue) for id in dict.fromkeys(ids)]:
        its_queue = job.queue if isinstance(job, JobInfo) else None
        revoked = (app.job(job.id, its_queue) if its_queue else app.workflow(job.id)).revoke()
        outcomes.append({"id": job.id, "queue": its_queue, "revoked": revoked})
        if as_json:
            continue
        if not revoked:
            say(printable(f"{job.id} had already finished."))
        else:
            told = " Its worker is told to stop it." if its_queue and job.state is State.STARTED else ""
            say(printable(f"Revoked {job.id}.{told}"))
    if as_json:
        print_json(outcomes)
