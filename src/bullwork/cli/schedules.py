"""`bullwork schedules`: each schedule with its last and next run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from bullwork import App
from bullwork.cli.common import AppCommand
from bullwork.cli.output import json_option, print_json, print_table, say
from bullwork.cli.text import duration, relative

if TYPE_CHECKING:
    from bullwork.schedule import ScheduleInfo


@click.command(
    "schedules",
    cls=AppCommand,
    examples=["bullwork schedules tasks:app", "bullwork schedules --url redis://localhost --namespace shop --json"],
)
@json_option
def command(app: App, as_json: bool) -> None:
    """List the schedules, with their last and next runs."""
    schedules = app.schedules()
    if as_json:
        print_json(schedules)
    elif not schedules:
        say("No schedules in this namespace. Declare one with app.schedule(...).")
    else:
        print_table(
            ["NAME", "TASK", "WHEN", "LAST RUN", "NEXT RUN"],
            list(map(_row, schedules)),
            shorten=["NAME", "TASK", "WHEN"],
            notes=["" if each.active else "no running worker declares it" for each in schedules],
        )


def _row(schedule: ScheduleInfo) -> list[str]:
    return [
        schedule.name,
        schedule.task if schedule.queue else f"{schedule.task} (workflow)",
        f"every {_interval(schedule.every)}" if schedule.every else f"{schedule.cron} {schedule.tz}",
        relative(schedule.last_run) or "never",
        relative(schedule.next_run) or "-",
    ]


def _interval(seconds: float) -> str:
    return duration(seconds, units=4) if seconds % 1 == 0 else f"{seconds}s"
