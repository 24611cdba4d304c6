"""With no room, an enqueue raises, nothing stored is harmed, and workers carry on once there is room."""

import resource
import sqlite3
from collections import Counter
from contextlib import closing

import psutil
import pytest

from bullwork import BrokerUnavailable
from tests.chaos.rig import LONG_LEASE, on


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="only Linux sets another process's limits")
@on("sqlite")
def test_a_full_disk_under_sqlite(rig):
    """A limit on file size fails writes as a full disk does, and needs no root."""
    worker = rig.worker(LONG_LEASE, queues="default,later")
    process = psutil.Process(worker.pid)
    unlimited = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (1_000_000, unlimited[1]))
    job = rig.send("fill")
    assert "free space" in worker.wait_for_output("Refused: ")
    worker.wait_for_output("Could not settle")
    stored = list(rig.tally("enqueued"))
    assert stored
    assert rig.counts("later") == {"pending": len(stored)}
    assert job.info().state == "started"

    process.rlimit(resource.RLIMIT_FSIZE, unlimited)
    assert job.get(30) == "x" * 100_000
    rig.assert_drained(len(stored), queue="later")
    assert rig.tally("started") == Counter(["job", *stored])
    with closing(sqlite3.connect(rig.folder / "jobs.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def fill(rig, server):
    """Enqueues until Redis refuses. Returns the names of the jobs that it took."""
    server.command("CONFIG", "SET", "maxmemory", server.command("INFO", "memory")["used_memory"] + 1_000_000)
    stored = []
    with pytest.raises(BrokerUnavailable, match="maxmemory"):
        for number in range(1000):
            rig.send("quick", f"stored{number}", padding="x" * 20_000)
            stored.append(f"stored{number}")
    assert stored
    # Buffers come and go, so just over the limit is not reliably over it.
    server.command("CONFIG", "SET", "maxmemory", 1)
    return stored


@on("redis", "rabbitmq")
def test_redis_at_maxmemory(rig, own_store):
    rig.worker(LONG_LEASE)
    running = rig.send("gated")
    rig.wait_for("started")
    stored = fill(rig, own_store)
    assert rig.counts() == {"pending": len(stored), "started": 1}
    rig.open_gate()
    rig.wait_for("returned")

    own_store.command("CONFIG", "SET", "maxmemory", 0)
    running.get(30)
    rig.send("quick", "afterwards")
    rig.assert_drained(len(stored) + 2)
    assert rig.tally("started") == Counter(["job", *stored, "afterwards"])


@on("redis", "rabbitmq")
def test_a_worker_that_starts_at_maxmemory_drains_the_queue_and_so_makes_room(rig, own_store):
    """Only workers free memory, so a full Redis that stopped them would stay full."""
    stored = fill(rig, own_store)
    rig.worker(LONG_LEASE, app={"result_ttl": 0.2}, concurrency=4, ready=False)
    rig.wait_for("recorded", None, len(stored), timeout=20)
    assert rig.tally("started") == Counter(stored)
    rig.assert_drained(0)
