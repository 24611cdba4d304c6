"""PostgreSQL as shipped, with every commit synced. A row has one cluster, and each trial a new database in it."""

import time
from contextlib import contextmanager
from functools import partial
from statistics import median

import psycopg

from benchmarks.catalog import ON_POSTGRES, PEERS, PYTHON_PEERS
from benchmarks.figures import AtMost, Beat, Measure, Row
from benchmarks.trial import TrialFailed
from benchmarks.watch import LAST, confirm_stored, time_drain, wait_for_count
from benchmarks.workloads.enqueue import BULK_SIZES
from tests.support.servers import PostgresServer

_LEVEL = (Beat(1, PYTHON_PEERS, "the best Python peer"),)
DRAIN = Measure("PostgreSQL drain, concurrency 100", "jobs/s", (Beat(2, PYTHON_PEERS, "the best Python peer"),))
ASYNC = Measure("PostgreSQL, enqueue one by one, async", "jobs/s", _LEVEL)
SYNC = Measure("PostgreSQL, enqueue one by one, sync", "jobs/s", _LEVEL)
BULK = Measure("PostgreSQL, bulk enqueue", "jobs/s", _LEVEL)
PICK_UP = Measure("PostgreSQL, idle worker, enqueue to start, p50", "ms", _LEVEL)
BUSY_PICK_UP = Measure("PostgreSQL, a job every 10 ms, enqueue to start, p50", "ms")
CONNECTIONS = Measure("PostgreSQL, a worker at concurrency 1,000", "connections", (AtMost(6),))
FRESH, FINISHED, SNAPSHOT = "fresh", "many finished", "old snapshot"
BY_FINISHED = Measure("PostgreSQL drain, by jobs finished", "jobs/s", (Beat(0.8, (FRESH,), "the rate", FINISHED),))
BY_SNAPSHOT = Measure("PostgreSQL drain, under a snapshot", "jobs/s", (Beat(0.5, (FRESH,), "the rate", SNAPSHOT),))
BULLWORK = PEERS["bullwork"]


class Database:
    """One library's tables and its producer."""

    def __init__(self, trial, connection):
        self.trial, self.connection, self.rows = trial, connection, trial.peer.postgres
        # So that a probe keeps to its index, even if the tables were analysed while small.
        connection.execute("SET enable_seqscan = off; SET jit = off")
        self.loaded = 0
        self.producer = trial.start_producer()
        self.producer.request("install")

    def count(self, query):
        return self.connection.execute(query).fetchone()[0] or 0

    def finished(self):
        return self.count(self.rows.finished)

    def load(self, jobs):
        for first in range(0, jobs, 500_000):
            self.producer.request("load", count=min(500_000, jobs - first))
        self.loaded += jobs
        # What the server would get round to by itself, at a moment that would differ from one trial to the next.
        self.connection.execute("VACUUM ANALYZE")
        self.connection.execute("CHECKPOINT")

    def drain(self, jobs, **settings):
        before = self.loaded
        self.load(jobs)
        worker = self.trial.start_worker(**settings)
        rate = time_drain(worker, lambda: self.finished() - before, jobs).jobs_a_second
        confirm_stored(worker, partial(self.count, self.rows.stored), self.loaded)
        if self.rows.has_results:
            self.producer.request("check")
        worker.close()
        return rate


@contextmanager
def _database(server, run, peer, **settings):
    url = server.new_database()
    try:
        with run.trial(peer, url=url, **settings) as trial:
            yield Database(trial, trial.enter_context(psycopg.connect(url, autocommit=True)))
    finally:
        server.drop_database(url)


def drain(server, run, peer):
    with _database(server, run, peer) as database:
        run.note_rate(peer, rate := database.drain(run.job_count(peer, 4 / 3)))
        return {DRAIN: rate}


def enqueue(measure, request, variations, server, run, peer, **settings):
    with _database(server, run, peer, **settings) as database:
        replies = [database.producer.request(request, seconds=run.seconds / 4, **each) for each in variations]
        sent, found = sum(reply["stored"] for reply in replies), database.count(database.rows.waiting)
        if found != sent:
            raise TrialFailed(f"{found} jobs are waiting, of {sent} enqueued")
        return {measure: max(reply["rate"] for reply in replies)}


def pick_up(server, run, peer):
    """Most of these libraries keep no result, so the handler notes its start in a file."""
    with _database(server, run, peer, task="stamp", goal="latency") as database:
        (starts := database.trial.folder / "starts").touch()
        worker = database.trial.start_worker()

        def delays(count, pause):
            starts.write_text("")
            sent = database.producer.request("enqueue_spaced", count=count, pause=pause)
            wait_for_count(worker, lambda: starts.read_text().count("\n"), count)
            started = dict(line.split() for line in starts.read_text().splitlines())
            return [(float(started[str(x)]) - at) * 1000 for x, at in enumerate(sent)]

        # The first waits for the worker to start, and the second warms it up.
        delays(1, 0)
        delays(100, 0.002)
        count = max(round(run.seconds * 15), 5)
        return {PICK_UP: median(delays(count, 0.06)), BUSY_PICK_UP: median(delays(2 * count, 0.01))}


def connections(server, run):
    """The most that are seen during a drain of jobs that wait, those of the supervisor included."""
    with _database(server, run, BULLWORK, task="mix", concurrency=1000) as database:
        database.load(run.backlog // 2)
        database.producer.close()
        seen = []

        def finished():
            seen.append(database.count(_OTHER_SESSIONS))
            return database.finished()

        wait_for_count(database.trial.start_worker(), finished, database.loaded * LAST)
        run.record(CONNECTIONS, "bullwork", max(seen))


_OTHER_SESSIONS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


def _fresh_rate(server, run):
    with _database(server, run, BULLWORK) as database:
        return database.drain(run.backlog // 2)


def many_finished(server, run):
    with _database(server, run, BULLWORK) as database:
        database.drain(run.backlog * 10, concurrency=1000)
        for _ in range(run.rounds):
            run.record(BY_FINISHED, FRESH, _fresh_rate(server, run))
            run.record(BY_FINISHED, FINISHED, database.drain(run.backlog // 2))


def old_snapshot(server, run):
    """Dead rows pile up for as long as the snapshot is held, so only the last quarter of that time is measured."""
    fresh, seconds = _fresh_rate(server, run), run.seconds * 40
    run.record(BY_SNAPSHOT, FRESH, fresh)
    with _database(server, run, BULLWORK) as database:
        database.load(int(fresh * seconds))
        with psycopg.connect(database.trial.settings["url"]) as reader:
            reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            reader.execute("SELECT 1")
            wait_for_count(database.trial.start_worker(), database.finished, 1)
            samples = [(time.monotonic(), 0)]
            while samples[-1][0] < samples[0][0] + seconds and samples[-1][1] < database.loaded * LAST:
                time.sleep(0.1)
                samples.append((time.monotonic(), database.finished()))
    (began, before), (ended, after) = samples[len(samples) * 3 // 4 - 1], samples[-1]
    run.record(BY_SNAPSHOT, SNAPSHOT, (after - before) / (ended - began))


def _row(name, peers, measure):
    def on_one_cluster(run):
        with PostgresServer(stock=True) as server:
            run.software.add(f"PostgreSQL {server.sql('SHOW server_version')[0][0].split()[0]}")
            measure(server, run)

    return Row(f"postgres-{name}", peers, on_one_cluster)


def in_turns(name, measure, peers=ON_POSTGRES):
    return _row(name, peers, lambda server, run: run.interleave(partial(measure, server)))


ROWS = (
    in_turns("drain", drain),
    in_turns("enqueue-async", partial(enqueue, ASYNC, "enqueue_async", [{}])),
    in_turns("enqueue-sync", partial(enqueue, SYNC, "enqueue_sync", [{}]), ("bullwork", "pgqueuer")),
    in_turns("enqueue-bulk", partial(enqueue, BULK, "enqueue_bulk", [{"size": size} for size in BULK_SIZES])),
    in_turns("idle", pick_up),
    _row("connections", ("bullwork",), connections),
    _row("finished", ("bullwork",), many_finished),
    _row("snapshot", ("bullwork",), old_snapshot),
)
