"""`bullwork events`: what is happening, as it happens."""

from __future__ import annotations

import time
from itertools import islice

import click
import msgspec

from bullwork import App, Event
from bullwork.cli.common import AppCommand, queue_hint
from bullwork.cli.output import as_json_text, json_option, print_json, remark, say
from bullwork.cli.text import excerpt, printable
from bullwork.errors import did_you_mean


@click.command(
    "events",
    cls=AppCommand,
    examples=[
        "bullwork events tasks:app --type task_failed,task_retried",
        "bullwork events tasks:app --type 'worker_*' --json",
    ],
)
@click.option("--type", "types", metavar="TYPE", multiple=True, help="Only these types; * is a wildcard.")
@click.option("-q", "--queue", metavar="NAME", help="Only events about this queue.")
@click.option("-t", "--task", metavar="NAME", help="Only events about this task.")
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), metavar="N", help="Exit after this many.")
@json_option
def command(
    app: App, types: tuple[str, ...], queue: str | None, task: str | None, limit: int | None, as_json: bool
) -> None:
    """Follow events from every process, until Ctrl-C."""
    queue, task = queue and queue.strip(), task and task.strip()
    stream = app.events(type=types, queue=queue or None, task=task or None)
    if queue and (hint := queue_hint(app, queue)) is not None:
        remark(f"There is no queue {queue!r} yet.{hint}")
    if task and app.tasks and task not in app.tasks:
        remark(f"The app has no task {task!r}.{did_you_mean(task, app.tasks)}")
    with stream:
        remark("Listening for events. Ctrl-C ends it.")
        for event in islice(stream, limit):
            if as_json:
                print_json(msgspec.structs.asdict(event))
            else:
                say(printable(_line(event)))


def _line(event: Event) -> str:
    if event.id is not None:
        about = [event.id, event.task, *(_detail(key, value) for key, value in event.data.items())]
    else:
        about = [event.queue or event.worker, f"running={event.data['running']}" if "running" in event.data else None]
    clock = time.strftime("%H:%M:%S", time.localtime(event.time))
    return f"{clock} {event.type:<16} {' '.join(part for part in about if part)}"


def _detail(key: str, value: object) -> str:
    if key == "runtime" and isinstance(value, float):
        return f"{value:.3f}s"
    return f"{key}={excerpt(as_json_text(round(value, 3) if isinstance(value, float) else value))}"
