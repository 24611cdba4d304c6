"""`bullwork signal`: sends a signal to a durable job."""

from __future__ import annotations

import click

from bullwork import App, InvalidArguments, InvalidOption
from bullwork.cli import json_lines
from bullwork.cli.common import AppCommand
from bullwork.cli.output import json_option, print_json, remark, say
from bullwork.cli.show import find_job, queue_option
from bullwork.cli.text import printable
from bullwork.errors import did_you_mean
from bullwork.model import signals


@click.command(
    "signal",
    cls=AppCommand,
    examples=[
        """bullwork signal tasks:app order-1041 decision '{"ok": true}'""",
        "bullwork signal tasks:app order-1041 paid --id webhook-77",
    ],
)
@click.argument("job_id", metavar="ID")
@click.argument("name")
@click.argument("value", required=False)
@queue_option
@click.option("--id", metavar="ID", help="Names this signal, so that sending it again changes nothing.")
@click.option("--force", is_flag=True, help="Send even if the name looks wrong, or the task is not durable.")
@json_option
def command(
    app: App, job_id: str, name: str, value: str | None, queue: str | None, id: str | None, force: bool, as_json: bool
) -> None:
    """Send a signal to a durable job.

    VALUE is JSON, and is null if left out. A signal that the job is not waiting for is kept until it is.
    """
    name = name.strip()
    try:
        data = None if value is None else json_lines.parse(value, any_value=True)
    except InvalidArguments as error:
        raise InvalidArguments(f"Nothing was sent. VALUE must be JSON, with text in double quotes. {error}") from None
    job = find_job(app, job_id, queue)
    awaited = job.waiting_for.name if job.waiting_for and job.waiting_for.kind == "signal" else None
    if not force:
        anyway = " To send it anyway, give --force."
        if job.task in app.tasks and not app.tasks[job.task].options.durable:
            raise InvalidOption(f"{job.task} does not have durable=True, so its jobs receive no signals.{anyway}")
        if awaited not in (None, name) and (hint := did_you_mean(name, [awaited or ""])):
            raise InvalidOption(f"Job {job.id!r} is not waiting for the signal {name!r}.{hint}{anyway}")
        if name.startswith(("{", "[", '"')):
            raise InvalidOption(f"{name} looks like a value. Put the signal's name before it.{anyway}")
        known = sorted({signal.name for signal in signals.declared()})
        if job.task in app.tasks and name not in (awaited, *known):
            hint = did_you_mean(name, known) or (f" The job waits for {awaited!r}." if awaited else "")
            raise InvalidOption(f"The app has no signal {name!r}.{hint}{anyway}")
    app.job(job.id, job.queue).signal(name, data, id=id)
    if as_json:
        print_json({"id": job.id, "queue": job.queue, "signal": name, "was_awaited": awaited == name})
        return
    say(printable(f"Sent {name} to {job.id}."))
    if awaited != name and not job.state.is_final:
        remark("The job was not waiting for it. The signal is kept until the job asks for it.")
