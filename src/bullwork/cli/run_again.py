"""`bullwork run-again`: repeats a finished job."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.cli.common import AppCommand
from bullwork.cli.output import json_option, report
from bullwork.cli.show import queue_option


@click.command("run-again", cls=AppCommand, examples=["bullwork run-again tasks:app order-1041"])
@click.argument("id")
@queue_option
@json_option
def command(app: App, id: str, queue: str | None, as_json: bool) -> None:
    """Enqueue a copy of a finished job.

    The copy has a new id, and the same task, data, queue and options. For a dead letter, use `bullwork dead replay`.
    """
    copy = app.run_again(app.job(id, queue).info())
    report(as_json, copy.id, id=copy.id, queue=copy.queue)
