"""`bullwork purge`: deletes a queue's waiting jobs."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.cli.common import AppCommand, confirm, existing_queue, yes_option
from bullwork.cli.output import json_option, print_json, say
from bullwork.cli.text import counted
from bullwork.model.message import WAITING_STATES


@click.command("purge", cls=AppCommand, examples=["bullwork purge tasks:app emails --yes"])
@click.argument("queue")
@yes_option
@json_option
def command(app: App, queue: str, yes: bool, as_json: bool) -> None:
    """Delete a queue's waiting jobs.

    Those are the pending, scheduled and retry jobs. Running jobs, results and dead letters stay.
    """
    chosen = app.queue(existing_queue(app, queue))
    waiting = sum(count for state, count in chosen.counts().items() if state in WAITING_STATES)
    confirm(f"Delete the waiting jobs of {chosen.name} ({waiting:,} now) for good?", yes)
    purged = chosen.purge()
    if as_json:
        print_json({"queue": chosen.name, "purged": purged})
    else:
        say(f"Deleted {counted(purged, 'waiting job')} from {chosen.name}.")
