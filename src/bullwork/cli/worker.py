"""`bullwork worker`."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

from bullwork.cli.text import printable
from bullwork.cli.values import seconds
from bullwork.supervisor import output
from bullwork.supervisor.logs import DefaultLog
from bullwork.supervisor.protocol import Plan
from bullwork.support import checks
from bullwork.support.subprocesses import usable_cores

F = TypeVar("F", bound=Callable[..., Any])

_MOST_PROCESSES = 1024
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?)\s*(?:([kmg])i?b?)?")
_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def count(text: str, least: int = 0) -> int:
    return checks.count("It", int(text) if text.strip().isdecimal() else text, least=least)


def positive(text: str) -> int:
    return count(text, least=1)


def timeout(text: str) -> float:
    return checks.seconds("It", seconds(text))


def size(text: str) -> int:
    found = _SIZE.fullmatch(text.strip().lower())
    amount = int(float(found[1]) * _UNITS[found[2] or "m"]) if found else 0
    if not 1 << 20 <= amount <= 1 << 44:
        raise click.BadParameter(f"{text!r} is not a size from 1 MB to 16 TB, such as 512 (megabytes), 512MB or 2GB.")
    return amount


class MemoryLimit(NamedTuple):
    bytes: int
    has_unit: bool


def memory_limit(text: str) -> MemoryLimit:
    return MemoryLimit(size(text), has_unit=text.strip()[-1].isalpha())


def process_count(text: str) -> int:
    word = str(text).strip().lower()
    if word == "auto":
        return usable_cores()
    if not (word.isdecimal() and 1 <= int(word) <= _MOST_PROCESSES):
        raise click.BadParameter(f"{text!r} is not 'auto' or a whole number from 1 to {_MOST_PROCESSES}.")
    return int(word)


def limiter(text: str) -> dict[str, int]:
    most, _, period = (part.strip().lower() for part in text.partition("/"))
    if not (most.isdecimal() and period):
        raise click.BadParameter(f"{text!r} is not jobs per period, such as 100/5s or 10/s.")
    return {"max": int(most), "duration": round(1000 * seconds(f"1{period}" if period.isalpha() else period))}


def _duration(*names: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(*names, type=timeout, metavar="SECONDS", default=default, show_default=True, help=help)


@click.command("worker", short_help="Run an app's jobs.")
@click.argument("target", metavar="APP", envvar="BULLWORK_APP")
@click.option(
    "-q", "--queues", "--queue", multiple=True, metavar="NAMES",
    help="Queues to work on, with commas between. An earlier one is drained first.  [default: the app's]",
)  # fmt: skip
@click.option(
    "-c",
    "--concurrency",
    type=positive,
    metavar="N",
    help="Jobs in progress in each process.  [default: 1]",
)
@click.option(
    "-p", "--processes", type=process_count, default="1", show_default=True, metavar="N|auto",
    help="Worker processes; auto is one for each core.",
)  # fmt: skip
@click.option("--burst", is_flag=True, help="Exit once the queues are drained.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@_duration("--shutdown-timeout", default="25", help="How long running jobs get after SIGTERM or Ctrl-C.")
@click.option("--max-jobs", type=positive, metavar="N", help="Replace a process after N jobs.")
@click.option(
    "--max-memory", type=memory_limit, metavar="SIZE",
    help="Replace a process that grows past this, as in 512MB or 2GB. A plain number means megabytes.",
)  # fmt: skip
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    help="The least severe records to show.  [default: the app's, or else info]",
)  # fmt: skip
@click.option(
    "--log-format", type=click.Choice(["text", "json"], case_sensitive=False),
    help="Lines for people, or one JSON object a line.  [default: the app's, or else text]",
)  # fmt: skip
@click.option("--health-port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve /livez, /readyz, /metrics.")
@click.option(
    "--health-host", default="127.0.0.1", show_default=True, metavar="HOST",
    help="The address for --health-port. Kubernetes needs 0.0.0.0.",
)  # fmt: skip
@_duration("--frozen-after", default="60", help="/livez fails once a process is blocked and idle for this long.")
@click.option("--id", metavar="NAME", help="The worker's name in events and logs.  [default: <hostname>:<pid>]")
@_duration("--visibility-timeout", help="The length of a job's lease.  [default: the app's]")
@_duration("--reserve-timeout", help="The longest that one wait for work lasts.  [default: 5]")
@_duration("--heartbeat-interval", help="The time between heartbeats.  [default: 10]")
@click.option("--dead-letter-queue", metavar="NAME", help="Where jobs that failed for good go.  [default: dead_letter]")
@click.option("--no-dead-letter-queue", is_flag=True, help="Keep no dead letters.")
@click.option("--max-requeues", type=count, metavar="N", help="Requeues before a job is dead-lettered.  [default: 10]")
@click.option(
    "--max-redeliveries", type=count, metavar="N",
    help="Deaths of its worker before a job is dead-lettered.  [default: 5]",
)  # fmt: skip
@_duration("--unknown-task-backoff", help="The first delay for a job of an unknown task.  [default: 1]")
@click.option("--bull-limiter", type=limiter, metavar="N/PERIOD", help="Share Bull's queue limiter, as in 100/5s.")
def command(queues: tuple[str, ...], no_dead_letter_queue: bool, **given: Any) -> None:
    """Run the jobs of APP, which is named as in tasks:app, package.tasks or tasks.py.

    SIGTERM or Ctrl-C lets running jobs finish. A second signal stops at once, and they are delivered again.
    """
    for_supervisor = {name: given.pop(name) for name in Plan.__struct_fields__ if name != "options"}
    if memory := for_supervisor["max_memory"]:
        for_supervisor["max_memory"] = memory.bytes
    options = {name: value for name, value in given.items() if value is not None}
    if queues:
        options["queues"] = ",".join(queues)
    if no_dead_letter_queue:
        if "dead_letter_queue" in options:
            raise click.UsageError("Give --dead-letter-queue or --no-dead-letter-queue, not both.")
        options["dead_letter_queue"] = None
    if for_supervisor["reload"] and options["burst"]:
        raise click.UsageError("--burst exits when the queues are drained, so it cannot go with --reload.")
    if for_supervisor["frozen_after"] < 1:
        raise click.UsageError("--frozen-after must be at least 1 second.")
    with output.guarded():
        raise SystemExit(_supervise(Plan(options=options, **for_supervisor), memory))


def _warn_if_meant_as_kilobytes(memory: MemoryLimit) -> None:
    import psutil

    if not memory.has_unit and memory.bytes > psutil.virtual_memory().total:
        number = memory.bytes >> 20
        logging.getLogger("bullwork.supervisor").warning(
            "--max-memory %d means megabytes, and is more than this machine has, so it will never apply. "
            "If you meant kilobytes, as in Celery, write %dKB.", number, number,
        )  # fmt: skip


def _supervise(plan: Plan, memory: MemoryLimit | None) -> int:
    from bullwork.supervisor.supervisor import Supervisor

    default_log = DefaultLog(plan.log_level, plan.log_format)
    default_log.stand_by()
    default_log.install()
    if memory is not None:
        _warn_if_meant_as_kilobytes(memory)
    supervisor = Supervisor(plan)
    code = asyncio.run(supervisor.run())
    if supervisor.error is not None and plan.log_format == "json":
        logging.getLogger("bullwork.supervisor").critical("%s", supervisor.error)
    elif supervisor.error is not None:
        click.ClickException(printable(supervisor.error, lines=True)).show()
    return code
