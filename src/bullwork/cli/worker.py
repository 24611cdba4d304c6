"""`bullwork worker`."""

from __future__ import annotations

import asyncio
import logging
import math
import re
from typing import Any

import click

from bullwork.subprocesses import usable_cores
from bullwork.supervisor import logs
from bullwork.supervisor.protocol import Plan

_MOST_PROCESSES = 1024
_NUMBER_AND_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1 << 20} | {
    prefix + suffix: 1 << shift
    for prefix, shift in (("k", 10), ("m", 20), ("g", 30))
    for suffix in ("", "b", "i", "ib")
}


def _quantity(text: str, units: dict[str, Any], examples: str) -> float:
    found = _NUMBER_AND_UNIT.fullmatch(str(text).lower())
    if not found or found[2] not in units or not math.isfinite(float(found[1])):
        raise click.BadParameter(f"{text!r} is not {examples}.")
    return float(float(found[1]) * units[found[2]])


def seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a duration such as 30, 0.5, 500ms, 2m or 1h")


def size(text: str) -> int:
    amount = int(_quantity(text, _BYTES, "a size such as 512 (megabytes), 512MB or 2GB"))
    if not 1 << 20 <= amount <= 1 << 44:
        raise click.BadParameter(f"{text!r} is not between 1 MB and 16 TB. A plain number counts megabytes.")
    return amount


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


def _duration(*names: str, help: str, default: str | None = None) -> Any:
    return click.option(*names, type=seconds, metavar="SECONDS", default=default, show_default=True, help=help)


@click.command("worker", short_help="Run an app's jobs.")
@click.argument("target", metavar="APP", envvar="BULLWORK_APP")
@click.option(
    "-q", "--queues", "--queue", multiple=True, metavar="NAMES",
    help="Queues to work on, with commas between. An earlier one is drained first.  [default: the app's]",
)  # fmt: skip
@click.option("-c", "--concurrency", type=int, metavar="N", help="Jobs in progress in each process.  [default: 1]")
@click.option(
    "-p", "--processes", type=process_count, default="1", show_default=True, metavar="N|auto",
    help="Worker processes; auto is one for each core.",
)  # fmt: skip
@click.option("--burst", is_flag=True, help="Exit once the queues are drained.")
@click.option("--reload", is_flag=True, help="Restart when a Python file changes. For development.")
@_duration("--shutdown-timeout", default="25", help="How long running jobs get after SIGTERM or Ctrl-C.")
@click.option("--max-jobs", type=click.IntRange(1, 10**15), metavar="N", help="Replace a process after N jobs.")
@click.option("--max-memory", type=size, metavar="SIZE", help="Replace a process that grows past this, as in 512MB.")
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    default="info", show_default=True, help="The least severe records to show.",
)  # fmt: skip
@click.option(
    "--log-format", type=click.Choice(["text", "json"], case_sensitive=False), default="text", show_default=True,
    help="Lines for people, or one JSON object a line.",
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
@click.option("--max-requeues", type=int, metavar="N", help="Requeues before a job is dead-lettered.  [default: 10]")
@click.option(
    "--max-redeliveries", type=int, metavar="N",
    help="Deaths of its worker before a job is dead-lettered.  [default: 5]",
)  # fmt: skip
@_duration("--unknown-task-backoff", help="The first delay for a job of an unknown task.  [default: 1]")
@click.option("--bull-limiter", type=limiter, metavar="N/PERIOD", help="Share Bull's queue limiter, as in 100/5s.")
def command(queues: tuple[str, ...], no_dead_letter_queue: bool, **given: Any) -> None:
    """Run the jobs of APP, which is named as in tasks:app, package.tasks or tasks.py.

    SIGTERM or Ctrl-C lets running jobs finish. A second signal stops at once, and they are delivered again.
    """
    from bullwork.supervisor.supervisor import Supervisor, WorkerFailed

    ours = {name: given.pop(name) for name in Plan.__struct_fields__ if name != "options"}
    options = {name: value for name, value in given.items() if value is not None}
    if queues:
        options["queues"] = ",".join(queues)
    if no_dead_letter_queue:
        if "dead_letter_queue" in options:
            raise click.UsageError("Give --dead-letter-queue or --no-dead-letter-queue, not both.")
        options["dead_letter_queue"] = None
    if ours["reload"] and options["burst"]:
        raise click.UsageError("--burst exits when the queues are drained, so it cannot go with --reload.")
    if ours["frozen_after"] < 1:
        raise click.UsageError("--frozen-after must be at least 1 second.")
    plan = Plan(options=options, **ours)
    logs.configure(plan.log_level, plan.log_format)
    try:
        code = asyncio.run(Supervisor(plan).run())
    except WorkerFailed as error:
        if plan.log_format != "json":
            raise
        logging.getLogger("bullwork.supervisor").critical("%s", error)
        code = 1
    raise SystemExit(code)
