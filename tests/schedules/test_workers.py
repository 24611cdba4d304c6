"""Schedules in running workers, by the real clock."""

import contextlib
import json
import time
from datetime import datetime
from itertools import pairwise

import pytest

from bullwork import current
from tests.support.processes import WorkerProcess, run_cli
from tests.support.waiting import auntil, until

TASKS = """
import os, time
real_time, skew = time.time, float(os.environ.get("SKEW", 0))
time.time = lambda: real_time() + skew

from bullwork import App, current

app = App(**{setup!r})

@app.task(name="beat")
async def beat() -> None:
    with open("ticks", "a") as log:
        log.write(f"{{current().headers['scheduled_for']}} {{real_time()}}\\n")

app.schedule("pulse", beat.s(), every=0.25, missed="all")
app.schedule("new year", beat.s(), cron="0 0 1 1 *", tz="Asia/Tokyo")
"""


async def test_workers_fire_a_schedule(make_app, setup, start_worker):
    app, ticks = make_app(**setup), []

    @app.task
    async def beat() -> None:
        ticks.append(datetime.fromisoformat(current().headers["scheduled_for"]))

    app.schedule("pulse", beat.s(), every=0.05, missed="all")
    workers = [await start_worker(app) for _ in range(2)]
    await auntil(lambda: len(ticks) >= 5)
    for worker in workers:
        await worker.stop()
    await app.worker(burst=True).run()
    assert {(later - earlier).total_seconds() for earlier, later in pairwise(sorted(ticks))} == {0.05}


@pytest.mark.parametrize("setup", ["redis"], indirect=True)
def test_five_workers_with_skewed_clocks_and_the_listing(setup, tmp_path, make_app):
    (tmp_path / "pulse.py").write_text(TASKS.format(setup=setup))
    (log := tmp_path / "ticks").touch()

    def listed(*target):
        result = run_cli("schedules", *target, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def runs():
        lines = map(str.split, log.read_text().splitlines())
        return sorted((datetime.fromisoformat(tick).timestamp(), float(at)) for tick, at in lines)

    table = listed("pulse:app")
    assert all(text in table for text in ("every 0.25s", "0 0 1 1 * Asia/Tokyo", "never", "no running worker"))
    with contextlib.ExitStack() as stack:
        for skew in (-3600, -7, 0, 2.5, 3600):
            stack.enter_context(WorkerProcess("pulse:app", cwd=tmp_path, env={"SKEW": skew}))
        app = make_app(**setup)
        until(lambda: len(app.workers()) == 5, 60)
        enough = len(runs()) + 8
        until(lambda: len(runs()) >= enough)
        _, pulse = json.loads(listed("--url", setup["url"], "--namespace", setup["namespace"], "--json"))
    assert {later - earlier for (earlier, _), (later, _) in pairwise(runs()[:enough])} == {0.25}
    assert all(tick <= ran_at < tick + 60 for tick, ran_at in runs())
    last, upcoming = (datetime.fromisoformat(pulse[key]).timestamp() for key in ("last_run", "next_run"))
    assert pulse["active"] and time.time() - 60 < last < upcoming
