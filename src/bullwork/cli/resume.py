"""`bullwork resume`: ends a pause."""

from __future__ import annotations

import click

from bullwork import App
from bullwork.cli.common import AppCommand, existing_queue
from bullwork.cli.output import json_option, print_json, say


@click.command("resume", cls=AppCommand, examples=["bullwork resume tasks:app emails"])
@click.argument("queue")
@json_option
def command(app: App, queue: str, as_json: bool) -> None:
    """Let workers start a paused queue's jobs again."""
    chosen = app.queue(queue)
    if not (was_paused := chosen.status().paused):
        existing_queue(app, queue)
    chosen.resume()
    if as_json:
        print_json({"queue": chosen.name, "paused": False})
    else:
        say(f"Resumed {chosen.name}." if was_paused else f"{chosen.name} was not paused.")
