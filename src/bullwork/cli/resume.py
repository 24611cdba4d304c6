"""`bullwork resume`: ends a pause."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.output import json_option, report


@click.command("resume", cls=AppCommand, examples=["bullwork resume tasks:app emails"])
@click.argument("queue")
@json_option
def command(app: App, queue: str, as_json: bool) -> None:
    """Let workers start a paused queue's jobs again."""
    chosen = app.queue(queue)
    if not (was_paused := chosen.status().paused):
        existing_queue(app, queue)
    chosen.resume()
    text = f"Resumed {chosen.name}." if was_paused else f"{chosen.name} was not paused."
    report(as_json, text, queue=chosen.name, paused=False)
