"""huey on SQLite, unsynced. It deletes a job before running it, so it is at-most-once."""

from common import GOAL, RESULT_TIMEOUT, SYNC_BODY, URL
from huey import SqliteHuey

huey = SqliteHuey(filename=URL.removeprefix("sqlite:///"), fsync=False)
task = huey.task(name="bench")(SYNC_BODY)

enqueue_sync = task


def result_sync(job):
    return job.get(blocking=True, timeout=RESULT_TIMEOUT, backoff=1, max_delay=0.001, preserve=True)


def work():
    polling = {"initial_delay": 0.001, "max_delay": 0.001} if GOAL == "latency" else {}
    huey.create_consumer(workers=1, periodic=False, **polling).run()
