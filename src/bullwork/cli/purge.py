"""`bullwork purge`: deletes a queue's waiting jobs."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.admin import Admin
from bullwork.cli.common import AppCommand, confirm, existing_queue, yes_option
from bullwork.cli.output import json_option, report
from bullwork.support.bridge import run_blocking
from bullwork.support.words import counted


@click.command("purge", cls=AppCommand, examples=["bullwork purge tasks:app emails --yes"])
@click.argument("queue")
@yes_option
@json_option
def command(app: App, queue: str, yes: bool, as_json: bool) -> None:
    """Delete a queue's waiting jobs.

    Those are the pending, scheduled and retry jobs. Running jobs, results and dead letters stay.
    """
    chosen = app.queue(existing_queue(app, queue))
    if yes:
        purged = chosen.purge()
    else:
        seen = run_blocking(Admin(app).backlog(chosen.name))
        confirm(f"Delete the waiting jobs of {chosen.name} ({seen.waiting:,} now) for good?", yes)
        purged = run_blocking(Admin(app).purge(chosen.name, seen))
    report(as_json, f"Deleted {counted(purged, 'waiting job')} from {chosen.name}.", queue=chosen.name, purged=purged)
