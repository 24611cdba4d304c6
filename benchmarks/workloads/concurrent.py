"""Many coroutines or threads of one process each enqueue one job at a time, as in a web server. No worker runs."""

import sqlite3
from contextlib import closing
from functools import partial

from benchmarks.catalog import ON_POSTGRES, PYTHON_PEERS
from benchmarks.figures import Beat, Measure, Row
from benchmarks.trial import TrialFailed
from benchmarks.workloads import postgres
from benchmarks.workloads.enqueue import WITH_ASYNC, WITH_SYNC, enqueue

COROUTINES, THREADS = 100, 32
_AHEAD = (Beat(3, PYTHON_PEERS, "the best Python peer"),)
_SQLITE_WAITING = {"bullwork": "SELECT count(*) FROM bullwork_jobs", "huey": "SELECT count(*) FROM task"}


def on_sqlite(measure, request, variations, run, peer):
    with run.trial(peer) as trial:
        trial.settings["url"] = f"sqlite:///{(file := trial.folder / 'jobs.db')}"
        reply = trial.start_producer().request(request, seconds=run.seconds / 4, **variations[0])
        with closing(sqlite3.connect(file)) as database:
            [(found,)] = database.execute(_SQLITE_WAITING[peer.name])
        if found != reply["stored"]:
            raise TrialFailed(f"{found} jobs are waiting, of {reply['stored']} enqueued")
        return {measure: reply["rate"]}


def _rows(kind, callers, redis_peers, sqlite_peers, postgres_peers):
    def trial(function, store, note="", **settings):
        measure = Measure(f"{store}, {callers} {kind} enqueuing one by one{note}", "jobs/s", _AHEAD)
        return partial(function, measure, f"enqueue_from_{kind}", [{"callers": callers}], **settings)

    on_redis = trial(enqueue, "Redis", goal="concurrent")
    on_file = trial(on_sqlite, "SQLite", ", bullwork synced and huey not" if "huey" in sqlite_peers else ", synced")
    on_postgres = postgres.in_turns(kind, trial(postgres.enqueue, "PostgreSQL", goal="concurrent"), postgres_peers)
    return (
        Row(f"concurrent-redis-{kind}", redis_peers, lambda run: run.interleave(on_redis)),
        Row(f"concurrent-sqlite-{kind}", sqlite_peers, lambda run: run.interleave(on_file)),
        Row(f"concurrent-postgres-{kind}", postgres_peers, on_postgres.measure),
    )


ROWS = (
    *_rows("coroutines", COROUTINES, WITH_ASYNC, ("bullwork",), ON_POSTGRES),
    *_rows("threads", THREADS, WITH_SYNC, ("bullwork", "huey"), ("bullwork", "pgqueuer")),
)
