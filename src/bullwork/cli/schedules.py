"""`bullwork schedules`: each schedule with its last and next run, and what an operator can do to one."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import click

from bullwork import App, Job, ScheduleNotFound
from bullwork.cli.common import AppCommand, confirm, yes_option
from bullwork.cli.groups import ListsByDefault
from bullwork.cli.listing import Listing, all_pages, page_size
from bullwork.cli.output import json_option, print_json_array, print_table, remark, report, say
from bullwork.cli.text import duration, excerpt, relative

if TYPE_CHECKING:
    from bullwork import ScheduleInfo

_PAGE = 1000
_MOST_ROWS = 200

_name_argument = click.argument("name")


@click.group("schedules", cls=ListsByDefault)
def command() -> None:
    """List, pause, resume, run or delete schedules.

    With no command, it lists them.
    """


@command.command(
    "list",
    cls=AppCommand,
    examples=["bullwork schedules tasks:app", "bullwork schedules --url redis://localhost --prefix acme: --json"],
)
@click.option("--prefix", default="", metavar="TEXT", help="Only those whose names start with this.")
@click.option(
    "-n", "--limit", type=click.IntRange(0), metavar="N", help=f"0 for all.  [default: {_MOST_ROWS}; all with --json]"
)
@json_option
def list_(app: App, prefix: str, limit: int | None, as_json: bool) -> None:
    """List the schedules, with their last and next runs."""
    limit = (0 if as_json else _MOST_ROWS) if limit is None else limit
    found = Listing(all_pages(partial(app.schedules, prefix=prefix, limit=page_size(limit, _PAGE))), limit)
    if as_json:
        print_json_array(found)
    elif shown := list(found):
        print_table(
            ["NAME", "TASK", "WHEN", "LAST RUN", "RESULT", "NEXT RUN"],
            list(map(_row, shown)),
            shorten=["NAME", "TASK", "WHEN"],
            notes=list(map(_note, shown)),
        )
    elif prefix:
        say(f"No schedule's name starts with {prefix!r}.")
    else:
        say("No schedules in this namespace. Make one with app.schedule(...) or app.save_schedule(...).")
    if found.was_cut_short:
        remark(f"These are the first {limit:,}. Use --prefix to narrow them, or --limit 0 for all.")


@command.command(cls=AppCommand, examples=["bullwork schedules pause tasks:app nightly"])
@_name_argument
@json_option
def pause(app: App, name: str, as_json: bool) -> None:
    """Stop a schedule from firing until it is resumed."""
    app.pause_schedule(name)
    report(as_json, f"Paused {name.strip()}.", schedule=name.strip(), paused=True)


@command.command(cls=AppCommand, examples=["bullwork schedules resume tasks:app nightly"])
@_name_argument
@json_option
def resume(app: App, name: str, as_json: bool) -> None:
    """Let a paused schedule fire again, from its next tick."""
    app.resume_schedule(name)
    report(as_json, f"Resumed {name.strip()}.", schedule=name.strip(), paused=False)


@command.command(cls=AppCommand, examples=["bullwork schedules run tasks:app nightly"])
@_name_argument
@json_option
def run(app: App, name: str, as_json: bool) -> None:
    """Enqueue one run now, and print its id."""
    started = app.run_schedule(name)
    queue = started.queue if isinstance(started, Job) else None
    report(as_json, started.id, schedule=name.strip(), id=started.id, queue=queue)


@command.command(cls=AppCommand, examples=["bullwork schedules delete tasks:app acme:digest --yes"])
@_name_argument
@yes_option
@json_option
def delete(app: App, name: str, yes: bool, as_json: bool) -> None:
    """Delete a saved schedule for good."""
    confirm(f"Delete the schedule {name.strip()} for good?", yes)
    if not app.delete_schedule(name):
        raise ScheduleNotFound(f"There is no schedule {name.strip()!r}. `bullwork schedules` lists them.")
    report(as_json, f"Deleted {name.strip()}.", schedule=name.strip(), deleted=True)


def _row(schedule: ScheduleInfo) -> list[str]:
    return [
        schedule.name,
        schedule.task if schedule.queue else f"{schedule.task} (workflow)",
        f"every {_interval(schedule.every)}" if schedule.every else f"{schedule.cron} {schedule.tz}",
        relative(schedule.last_run) or "never",
        schedule.last_state or "",
        "paused" if schedule.paused else _next_run(schedule),
    ]


def _next_run(schedule: ScheduleInfo) -> str:
    if (moment := schedule.next_run) is None:
        return "-"
    if schedule.cron and schedule.tz:
        return f"{relative(moment)} ({moment.astimezone(ZoneInfo(schedule.tz)):%Y-%m-%d %H:%M %Z})"
    return relative(moment)


def _note(schedule: ScheduleInfo) -> str:
    notes = ("" if schedule.active else "no running worker declares it", excerpt(str(schedule.last_error or "")))
    return "; ".join(filter(None, notes))


def _interval(seconds: float) -> str:
    return duration(seconds, units=4) if seconds % 1 == 0 else f"{seconds}s"
