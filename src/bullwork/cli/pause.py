"""`bullwork pause`: holds a queue's jobs back."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.output import json_option, report


@click.command("pause", cls=AppCommand, examples=["bullwork pause tasks:app emails"])
@click.argument("queue")
@click.option("--force", is_flag=True, help="Pause it even if it has never been used.")
@json_option
def command(app: App, queue: str, force: bool, as_json: bool) -> None:
    """Stop all workers from starting a queue's jobs.

    Running jobs finish, and new jobs can still be sent. The pause lasts until `bullwork resume`.
    """
    chosen = app.queue(queue if force else existing_queue(app, queue, " To pause it anyway, give --force."))
    chosen.pause()
    report(as_json, f"Paused {chosen.name}. Running jobs will finish.", queue=chosen.name, paused=True)
