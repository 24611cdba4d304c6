"""`bullwork send`: enqueues one job, or one for each line of standard input."""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import click
import msgspec

from bullwork import App, BrokerUnavailable, InvalidArguments, InvalidOption, Job, JobFailed, JobRevoked, JobTimeout
from bullwork.admin import Admin
from bullwork.cli import json_lines, values
from bullwork.cli.common import AppCommand, queue_hint
from bullwork.cli.output import json_option, print_json, remark, report
from bullwork.errors import did_you_mean
from bullwork.support.words import counted

_BATCH_JOBS = 1000
_BATCH_BYTES = 4 * 1024 * 1024


@click.command(
    "send",
    cls=AppCommand,
    creates=True,
    examples=[
        """bullwork send tasks:app tasks.add '{"x": 2, "y": 3}' --wait""",
        "bullwork send tasks:app tasks.add --countdown 5m < sums.jsonl",
        """bullwork send --url redis://localhost resize '{"id": 7}' -q images""",
    ],
)
@click.argument("task")
@click.argument("data", required=False)
@click.option("-q", "--queue", metavar="NAME", help="The queue, in place of the task's own.")
@click.option("--countdown", type=values.seconds, metavar="DURATION", help="Start after this long: 90, 5m, 2h, 1d.")
@click.option("--eta", type=values.moment, metavar="TIME", help="Start at this time: 2030-01-31T09:00+01:00.")
@click.option(
    "--expires", type=values.seconds_or_moment, metavar="WHEN", help="Never start after this duration or time."
)
@click.option("--priority", type=int, metavar="N", help="1 is the most urgent.")
@click.option("--lifo", is_flag=True, help="Go ahead of the jobs that are waiting.")
@click.option("--fair-key", metavar="KEY", help="Take turns with the jobs of other keys.")
@click.option("--order-key", metavar="KEY", help="Run after the unfinished jobs with this key.")
@click.option("--id", metavar="ID", help="The job's id. If it is taken, nothing is added.")
@click.option("--numbered", is_flag=True, help="Take ids from the queue's counter, as Bull does.")
@click.option("--dedupe-key", metavar="KEY", help="Add nothing while a job with this key is unfinished.")
@click.option("--debounce", type=values.seconds, metavar="DURATION", help="Start this long after the key's last call.")
@click.option("--debounce-max", type=values.seconds, metavar="DURATION", help="But at most this long after its first.")
@click.option("--retries", type=int, metavar="N", help="Retries, in place of the task's own.")
@click.option("--time-limit", type=values.seconds, metavar="DURATION", help="The limit, in place of the task's own.")
@click.option("--raw", is_flag=True, help="Allow data that is not a JSON object.")
@click.option("--force", is_flag=True, help="Send even if the task or queue looks misspelt.")
@click.option("--wait", is_flag=True, help="Wait, and print results in place of ids.")
@click.option("--timeout", type=values.seconds, metavar="DURATION", help="Like --wait, but for at most this long.")
@json_option
def command(
    app: App,
    task: str,
    data: str | None,
    raw: bool,
    force: bool,
    wait: bool,
    timeout: float | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Enqueue jobs, and print their ids.

    DATA is a JSON object of arguments by name. Without it, or with -, each line of standard input is one job.
    Every line is checked before any is enqueued.
    """
    task = task.strip()
    options = {name: value for name, value in given.items() if value is not None and value is not False}
    wait = wait or timeout is not None
    if task.startswith("{"):
        raise click.UsageError("Give the task's name before its data.")
    if app.connection[0].startswith("memory://"):
        raise InvalidOption("A job sent to memory:// would be lost as this command ends. Use SQLite or a server.")
    # Sending no jobs checks the name and the options, so that a mistake in them shows before any input is read.
    app.send_many(task, (), **options)
    if wait:
        Admin(app).require_results("--wait")
        if task in app.tasks and not app.tasks[task].options.store_result:
            raise InvalidOption(f"--wait has no result to print: {task} has store_result=False.")
    if not force:
        _check_spelling(app, task, options.get("queue"))
    sending = _Sending(app, task, options, any_value=raw or (task in app.tasks and app.tasks[task].options.raw))
    single = data != "-" and (data is not None or not _has_input())
    try:
        if single:
            sending.send_one("{}" if data is None else data)
        else:
            sending.send_lines(sys.stdin.buffer, may_be_empty=data == "-")
    except (BrokerUnavailable, KeyboardInterrupt):
        _print_ids(sending.jobs, as_json)
        raise
    if wait:
        _print_results(sending.jobs, timeout, as_json)
    elif single or as_json or not sys.stdout.isatty():
        # The ids are printed last, so that a reader that stops early, as `head` does, cannot cut the sending short.
        _print_ids(sending.jobs, as_json)


@dataclass
class _Sending:
    app: App
    task: str
    options: dict[str, Any]
    any_value: bool
    jobs: list[Job[Any]] = field(default_factory=list)

    def send_one(self, text: str) -> None:
        self.jobs.append(self.app.send(self.task, msgspec.Raw(self._checked(text, "DATA")), **self.options))

    def send_lines(self, source: IO[bytes], *, may_be_empty: bool) -> None:
        shown = sys.stderr.isatty() and not source.isatty()
        with SpooledTemporaryFile(_BATCH_BYTES) as spool:
            total = 0
            with _progress("Checking", None, shown) as advance:
                for number, text in json_lines.texts(source):
                    spool.write(b"%d %s\n" % (number, self._checked(text, f"line {number}")))
                    total += 1
                    advance(1)
            if not total and not may_be_empty:
                raise InvalidArguments(
                    "Standard input was empty. For one job without arguments, give '{}'. To allow no jobs, give -."
                )
            if total > 1 and self.options.keys() & {"id", "dedupe_key"}:
                raise InvalidOption(f"--id and --dedupe-key are for one job, and there are {total:,}. None was sent.")
            spool.seek(0)
            with _progress("Sending", total, shown) as advance:
                for batch in _batches(spool):
                    self._send_batch(batch, total)
                    advance(len(batch))
        remark(f"Sent {counted(total, 'job')}" + (f" to the queue {self.jobs[0].queue}." if total else "."))

    def _checked(self, text: str, where: str) -> bytes:
        try:
            return self.app.encode_data(self.task, json_lines.parse(text, any_value=self.any_value))
        except InvalidArguments as error:
            raise InvalidArguments(f"Nothing was enqueued: see {where}. {error}") from None

    def _send_batch(self, batch: list[tuple[int, msgspec.Raw]], total: int) -> None:
        try:
            self.jobs += self.app.send_many(self.task, [data for _, data in batch], **self.options)
        except (BrokerUnavailable, KeyboardInterrupt) as error:
            stored = getattr(error, "enqueued", ())
            self.jobs += stored
            remark(
                f"Stored {len(self.jobs):,} of {counted(total, 'job')}: all before line {batch[len(stored)][0]}. "
                f"Lines {batch[len(stored)][0]} to {batch[-1][0]} were not confirmed, and may be stored. "
                "None after them was sent."
            )
            raise


def _batches(spool: IO[bytes]) -> Iterator[list[tuple[int, msgspec.Raw]]]:
    """Reads back the lines that were checked, in batches. Each item is a line's number and its data."""
    while lines := spool.readlines(_BATCH_BYTES):
        for start in range(0, len(lines), _BATCH_JOBS):
            parts = (line[:-1].split(b" ", 1) for line in lines[start : start + _BATCH_JOBS])
            yield [(int(number), msgspec.Raw(data)) for number, data in parts]


def _has_input() -> bool:
    """False for a terminal, and for the /dev/null that cron and systemd give."""
    return sys.stdin is not None and not stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode)


def _check_spelling(app: App, task: str, queue: str | None) -> None:
    anyway = " To send it anyway, give --force."
    if app.tasks and task not in app.tasks:
        hint = did_you_mean(task, app.tasks) or f" Its tasks include: {', '.join(sorted(app.tasks)[:10])}."
        raise InvalidOption(f"The app has no task {task!r}.{hint}{anyway}")
    if queue is not None and (near := queue_hint(app, queue.strip())):
        raise InvalidOption(f"There is no queue {queue!r} yet.{near}{anyway}")
    if not app.tasks:
        # Only a warning: Node's workers, and stopped ones, do not say which tasks they know.
        known = {name for worker in app.workers() for name in worker.tasks}
        if known and task not in known:
            remark(f"Warning: no running worker knows the task {task!r}.{did_you_mean(task, known)}")


@contextmanager
def _progress(label: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task(label, total=total)
        yield lambda count: progress.advance(bar, count)


def _print_ids(jobs: list[Job[Any]], as_json: bool) -> None:
    for job in jobs:
        report(as_json, job.id, id=job.id, queue=job.queue)


def _print_results(jobs: list[Job[Any]], timeout: float | None, as_json: bool) -> None:
    """One line for each job, in the order they were sent."""
    deadline = None if timeout is None else time.monotonic() + timeout
    failures = 0
    for index, job in enumerate(jobs):
        value, state, error = None, "success", None
        try:
            value = job.get(None if deadline is None else max(0, deadline - time.monotonic()))
        except (JobFailed, JobRevoked) as failure:
            failures += 1
            state, error = "failure" if isinstance(failure, JobFailed) else "revoked", str(failure)
            if not as_json:
                remark(f"{job.id}: {error}")
        except JobTimeout:
            raise JobTimeout(
                f"Job {job.id!r} had not finished after {timeout:g} s, and is still enqueued"
                + (f", like any of the {len(jobs) - index - 1:,} after it." if index + 1 < len(jobs) else ".")
                + f" Is a worker running on the queue {job.queue!r}?"
            ) from None
        if as_json:
            print_json({"id": job.id, "queue": job.queue, "state": state, "value": value, "error": error})
        elif error is None:
            print_json(value)
    if failures:
        raise click.ClickException(f"{failures:,} of {counted(len(jobs), 'job')} did not succeed.")
