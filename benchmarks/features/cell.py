"""Measures rows through one interface on one broker, and prints a line of JSON for each size."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager, contextmanager, suppress

import psutil
import uvloop

from benchmarks.features import tasks
from benchmarks.features.rows import ROWS
from benchmarks.trial import TrialFailed
from bullwork.supervisor.logs import DefaultLog
from bullwork.support.main_loop import collect_garbage_less_often
from tests.support.processes import ROOT, run_cli

TIMEOUT = 60


class Cell:
    tasks, app = tasks, tasks.app

    def __init__(self, run, servers):
        self._run, self._servers = run, servers
        #: Of the timed part: seconds elapsed, and seconds of CPU in every process and server.
        self.elapsed = self.cpu = 0.0
        #: How much of the work was in the timed part.
        self.share = 1.0

    def time_calls(self, calls, command=None, stdin=None):
        """A call is an object, the name of its sync method and the arguments, of which a dict holds keywords.

        A generator's work on each call, such as building a chain, is timed too. Returns the last call's answer.
        """
        if tasks.INTERFACE == "cli":
            with self._timed():
                done = run_cli(*command, input=stdin, cwd=ROOT, env={"BULLWORK_APP": f"{tasks.__name__}:app"})
            if done.returncode:
                raise TrialFailed(done.stderr)
            return None
        prefix = "a" if tasks.INTERFACE == "async" else ""
        bound = (
            (getattr(owner, prefix + name), given, given.pop() if given and isinstance(given[-1], dict) else {})
            for owner, name, *given in calls
        )

        async def await_each():
            for method, args, keywords in bound:
                answer = await method(*args, **keywords)
            return answer

        with self._timed():
            if prefix:
                return self._run(await_each())
            for method, args, keywords in bound:
                answer = method(*args, **keywords)
            return answer

    def time_worker(self, jobs, app=tasks.app, concurrency=100, *, failing=False):
        """Until this many jobs have ended. The worker's start is left out."""

        async def drain():
            async with _working(app, concurrency=concurrency) as worker:
                early = await _until_ended(worker, 0)
                with self._timed():
                    await _until_ended(worker, jobs)
                self.share = 1 - early / jobs
            if (failed := worker.counters.get("failure", 0)) != (jobs if failing else 0):
                raise TrialFailed(f"{failed} of {jobs} jobs failed.")

        self._run(drain())

    def work(self, jobs, *, failing):
        self.time_worker(jobs, failing=failing)
        self.share = 1.0

    def time_round_trips(self, calls, queues):
        async def round_trips():
            async with _working(self.app, queues=queues):
                # Only the second pass counts, since a new worker first looks after each of its queues.
                for _ in range(2):
                    with self._timed():
                        for task in calls:
                            await (await task.adelay(0)).aget(TIMEOUT)

        self._run(round_trips())

    @contextmanager
    def _timed(self):
        others, own, began = self._cpu_of_others(), time.process_time(), time.perf_counter()
        yield
        self.elapsed, own = time.perf_counter() - began, time.process_time() - own
        self.cpu = own + self._cpu_of_others() - others

    def _cpu_of_others(self):
        this = psutil.Process()
        seconds = sum(this.cpu_times()[2:4])
        for process in [*self._servers, *(child for each in (this, *self._servers) for child in each.children(True))]:
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])
        return seconds


@asynccontextmanager
async def _working(app, **options):
    worker = app.worker(**options)
    async with asyncio.timeout(TIMEOUT), asyncio.TaskGroup() as group:
        group.create_task(worker.run())
        while not worker.is_ready:
            await asyncio.sleep(0)
        yield worker
        await worker.stop()


async def _until_ended(worker, jobs):
    while (ended := sum(worker.counters.get(state, 0) for state in ("success", "failure"))) < jobs:
        await asyncio.sleep(0.001)
    return ended


def main():
    names, scale, server_ids = json.loads(sys.argv[1])
    # As `bullwork worker` does. Its log is part of what a failure costs.
    DefaultLog("info", None).install()
    collect_garbage_less_often()
    servers = [psutil.Process(pid) for pid in server_ids]
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        # Connections, tables and imports are not part of any row.
        ROWS["plain"].measure(Cell(runner.run, servers), 1)
        for name in names:
            for times in (1, 10):
                cell, size = Cell(runner.run, servers), ROWS[name].scaled(scale) * times
                count = (ROWS[name].measure(cell, size) or size) * cell.share
                print(json.dumps([name, times, {"elapsed": cell.elapsed / count, "cpu": cell.cpu / count}]), flush=True)
                if any(count for state, count in tasks.app.queue().counts().items() if not state.is_final):
                    tasks.app.queue().purge()
                tasks.app.delete_dead_letters()
        runner.run(tasks.app.aclose())


if __name__ == "__main__":
    main()
