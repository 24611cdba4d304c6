"""`bullwork status`: every queue and every live worker."""

from __future__ import annotations

import time

import click

from bullwork import App, JobInfo, State, WorkerInfo
from bullwork.admin import Admin, KeyBacklog, QueueStatus, alerts
from bullwork.cli.common import AppCommand, chosen_queues
from bullwork.cli.output import UNKNOWN, json_option, print_json, print_table, say
from bullwork.cli.text import duration, printable
from bullwork.model.message import WAITING_STATES
from bullwork.support.bridge import run_blocking

_KEYS_SHOWN = _RUNNING_SHOWN = 5
# The table of queues already shows the other kinds.
_ALERTS_SHOWN = ("no_worker", "failing")


@click.command(
    "status",
    cls=AppCommand,
    examples=["bullwork status tasks:app", "bullwork status --url redis://localhost --namespace shop --json"],
)
@click.option("-q", "--queue", metavar="NAME", help="Only this queue and its workers.")
@click.option("--discover", is_flag=True, help="First search all of Redis for queues that only Node has used.")
@json_option
def command(app: App, queue: str | None, discover: bool, as_json: bool) -> None:
    """Show the queues, their largest and oldest keys, the live workers, the oldest running jobs, and alerts."""
    if discover:
        app.queues(discover=True)
    queues = chosen_queues(app, queue)
    statuses = run_blocking(Admin(app).statuses(queues))
    running = _longest_running(app, statuses)
    workers = [worker for worker in app.workers() if queue is None or queues[0] in worker.queues]
    busy = [each.name for each in statuses if any(map(each.counts.get, WAITING_STATES))]
    keys = {name: run_blocking(Admin(app).top_keys(name, _KEYS_SHOWN)) for name in busy}
    found = run_blocking(alerts.find(app, statuses, workers))
    if as_json:
        plain = [{**_as_plain(each), "keys": keys.get(each.name, [])} for each in statuses]
        more = {"longest_running": running, "alerts": found}
        print_json({"namespace": app.namespace, "queues": plain, "workers": workers, **more})
        return
    say(f"{Admin(app).label}, namespace {app.namespace}\n")
    if statuses:
        print_table(
            ["QUEUE", *(state.upper() for state in State), "DEAD"],
            [
                [each.name, *(each.counts.get(state, UNKNOWN) for state in State), each.dead_letters]
                for each in statuses
            ],
            notes=[_note(each, workers) for each in statuses],
        )
    else:
        say("No queues in this namespace.")
    say()
    if any(keys.values()):
        _print_keys(keys)
        say()
    if workers:
        _print_workers(workers)
    else:
        say("No bullwork workers are running.")
    if running:
        say()
        _print_running(running, workers)
    if lines := [f"Alert: {printable(str(alert))}" for alert in found if alert.kind in _ALERTS_SHOWN]:
        say("\n".join(["", *lines]))


def _longest_running(app: App, statuses: list[QueueStatus]) -> list[JobInfo]:
    busy = [each.name for each in statuses if each.counts.get(State.STARTED) and Admin(app).has_store]
    jobs = [job for name in busy for job in app.queue(name).longest_running(limit=_RUNNING_SHOWN)]
    return sorted(jobs, key=_running_for, reverse=True)[:_RUNNING_SHOWN]


def _running_for(job: JobInfo) -> float:
    return max(time.time() - job.started_at.timestamp(), 0) if job.started_at else 0


def _print_running(jobs: list[JobInfo], workers: list[WorkerInfo]) -> None:
    names = {worker.holder: worker.id for worker in workers}
    rows = [
        [
            job.id,
            job.task,
            job.queue,
            duration(_running_for(job)),
            names.get(job.holder, "lost") if job.holder else UNKNOWN,
        ]
        for job in jobs
    ]
    notes = ["a stop was asked for" if job.stop_requested else "" for job in jobs]
    print_table(["LONGEST RUNNING", "TASK", "QUEUE", "FOR", "WORKER"], rows, shorten=["TASK"], notes=notes)


def _oldest_age(status: QueueStatus) -> float | None:
    return None if status.waiting_since is None else max(0.0, round(time.time() - status.waiting_since, 3))


def _as_plain(status: QueueStatus) -> dict[str, object]:
    return {
        "name": status.name,
        "counts": status.counts,
        "dead_letters": status.dead_letters,
        "paused": status.paused,
        "oldest_age": _oldest_age(status),
    }


def _note(status: QueueStatus, workers: list[WorkerInfo]) -> str:
    notes = ["paused"] if status.paused else []
    if (age := _oldest_age(status)) is not None:
        notes.append(f"oldest pending for {duration(age)}")
    if workers and status.counts.get(State.PENDING) and not any(status.name in each.queues for each in workers):
        notes.append("no bullwork worker takes from it")
    return "; ".join(notes)


def _print_keys(keys: dict[str, list[KeyBacklog]]) -> None:
    now = time.time()
    rows = [
        [queue, each.key, each.kind, each.waiting, duration(max(now - each.waiting_since, 0))]
        for queue, backlogs in keys.items()
        for each in backlogs
    ]
    print_table(["QUEUE", "KEY", "KIND", "WAITING", "OLDEST"], rows, shorten=["KEY"])


def _print_workers(workers: list[WorkerInfo]) -> None:
    now = time.time()
    rows = [
        [
            worker.id,
            ",".join(worker.queues),
            f"{worker.running}/{worker.concurrency}",
            worker.counters.get(State.SUCCESS, 0),
            worker.counters.get(State.FAILURE, 0),
            duration(now - worker.started_at),
            f"{duration(now - worker.seen_at, 1)} ago",
        ]
        for worker in workers
    ]
    print_table(
        ["WORKER", "QUEUES", "BUSY", "SUCCESS", "FAILURE", "UP", "SEEN"],
        rows,
        shorten=["QUEUES"],
        notes=["draining" if worker.draining else "" for worker in workers],
    )
