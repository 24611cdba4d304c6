"""A drain of a SQLite file, and how soon an idle worker starts a new job."""

import sqlite3
from contextlib import closing
from functools import partial
from statistics import median

from benchmarks.figures import AtMost, Beat, Measure, Row
from benchmarks.watch import confirm_stored, time_drain

DRAIN = Measure("SQLite drain, bullwork synced and huey not", "jobs/s", (Beat(5, ("huey",), "huey"),))
PICK_UP = Measure("SQLite, idle worker, enqueue to start, p50", "ms", (AtMost(10),))
SLOWEST_PICK_UP = Measure("SQLite, idle worker, enqueue to start, slowest", "ms")


def drain(run, peer):
    with run.trial(peer) as trial:
        file, jobs, rows = trial.folder / "jobs.db", run.job_count(peer), peer.sqlite
        trial.settings["url"] = f"sqlite:///{file}"
        producer = trial.start_producer()
        producer.request("load", count=jobs)
        database = trial.enter_context(closing(sqlite3.connect(file)))
        worker = trial.start_worker()
        rate = time_drain(worker, partial(rows.count, database, rows.finished), jobs).jobs_a_second
        confirm_stored(worker, partial(rows.count, database, rows.stored), jobs)
        producer.request("check")
        run.note_rate(peer, rate)
        return {DRAIN: rate}


def pick_up(run, peer):
    with run.trial(peer, task="clock", goal="latency") as trial:
        trial.settings["url"] = f"sqlite:///{trial.folder / 'jobs.db'}"
        trial.start_worker()
        times = trial.start_producer().request("round_trips", seconds=run.seconds, pause=0.1)
        return {PICK_UP: median(times), SLOWEST_PICK_UP: max(times)}


ROWS = (
    Row("sqlite", ("bullwork", "huey"), lambda run: run.interleave(drain)),
    Row("sqlite-idle", ("bullwork", "huey"), lambda run: run.interleave(pick_up)),
)
