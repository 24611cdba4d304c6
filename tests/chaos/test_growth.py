"""Memory and storage level off."""

import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from tests.chaos.rig import LONG_LEASE, RABBITMQ, WITH_STORE, on, sized
from tests.properties.leftovers import everything_stored


@pytest.mark.timeout(sized(900, 180))
def test_200000_jobs_due_tomorrow_cost_a_worker_no_memory_and_hold_up_none_that_is_due(rig):
    worker = psutil.Process(rig.worker(LONG_LEASE, concurrency=50).pid)
    rig.send("quick", "warm-up", options={"countdown": 0.05})
    rig.wait_for("recorded", "warm-up")
    before = worker.memory_info().rss
    # Either way, at least 20 MB wait.
    total, padding = sized((200_000, 100), (2000, 10_000) if rig.kind in RABBITMQ else (40_000, 500))
    rig.send_many("quick", total, options={"countdown": 86_400}, padding="x" * padding)
    sent_at = time.time()
    rig.send("quick", "due")
    rig.send("quick", "soon", options={"countdown": 0.1})
    assert max(rig.wait_for("started", name).time for name in ("due", "soon")) - sent_at < 10
    assert worker.memory_info().rss - before < 5_000_000
    rig.until(lambda: rig.counts().get("scheduled") == total)
    assert len(rig.notes("started")) == 3
    assert rig.app.queue().purge() == total


def stored_bytes(rig, server):
    if rig.kind == "postgres":
        # Of live rows. tests/postgres shows that the space of dead ones is used again.
        return sum(map(len, everything_stored(rig.settings["url"], rig.settings["namespace"])))
    if rig.kind == "sqlite":
        with closing(sqlite3.connect(rig.folder / "jobs.db")) as db:
            pages, free, size = (
                db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
            )
        return (pages - free) * size
    with server.client() as client:
        return sum(len(key) + len(client.dump(key) or b"") for key in client.scan_iter(count=10_000))


@pytest.mark.timeout(sized(1800, 180))
@on(*WITH_STORE)
def test_500000_jobs_leave_nothing_after_the_retention_period_and_nothing_unfinished_is_dropped(rig, own_store):
    rig.worker(LONG_LEASE, app={"result_ttl": 0.5}, concurrency=200)
    kept = {
        "scheduled": rig.send("quick", "tomorrow", options={"countdown": 86_400}),
        "pending": rig.send("quick", "unserved", options={"queue": "unserved"}),
        "started": rig.send("gated"),
        "failure": rig.app.send("quick", {"name": 5}),
    }
    left = {"scheduled": 1, "started": 1, "failure": 1}
    rig.until(lambda: rig.counts() == left)
    before = stored_bytes(rig, own_store)
    total = sized(500_000, 3000 if rig.kind in RABBITMQ else 20_000)
    rig.send_many("quick", total)
    rig.wait_for("recorded", None, total, timeout=sized(1200, 120))
    rig.until(lambda: rig.counts() == left, sized(300, 45))
    # Statistics stay. A leak of even one id for each job would be several times this.
    rig.until(lambda: stored_bytes(rig, own_store) - before < (65_536 if rig.kind == "sqlite" else 16_384))
    assert {state: job.info().state for state, job in kept.items()} == {state: state for state in kept}
