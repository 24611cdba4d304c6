"""The pool's own housekeeping, with real processes under a worker in this one."""

import errno
import os

import pytest

from bullwork import JobFailed, JobRevoked
from bullwork.worker.executors.processes import pool, pool_process
from tests.supervisor import loopless_tasks
from tests.supervisor import pooled_tasks as tasks
from tests.supervisor.helpers import is_gone
from tests.support.waiting import auntil


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 1)


async def test_a_spawn_that_fails_costs_no_job_and_hides_no_cause(start_worker, monkeypatch, tmp_path, caplog):
    await start_worker(tasks.app)
    real, refusals = pool_process.Subprocess, [OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) for _ in range(3)]

    def spawn(*args, **kwargs):
        if refusals:
            raise refusals.pop()
        return real(*args, **kwargs)

    monkeypatch.setattr(pool_process, "Subprocess", spawn)
    with pytest.raises(JobFailed, match="exited with code 7"):
        await tasks.die.delay().aget(30)
    job = tasks.meet.delay(str(tmp_path), 0)
    assert await job.aget(30) != os.getpid()
    assert (job.info().retries, refusals) == (0, [])
    assert f"did not start: [Errno {errno.EAGAIN}]" in caplog.text


async def test_spare_processes_end_and_a_warm_one_stays(start_worker, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "_SPARE_LIFETIME", 0.2)
    await start_worker(tasks.app, concurrency=3)
    pids = [await job.aget(30) for job in tasks.meet.delay_many([(str(tmp_path), 2)] * 3)]
    await auntil(lambda: sum(map(is_gone, pids)) == 2)
    assert await tasks.meet.delay(str(tmp_path), 0).aget(30) in pids


async def test_middleware_and_unusual_errors(start_worker):
    await start_worker(tasks.app)
    assert await tasks.decorated.delay().aget(30) is True
    with pytest.raises(JobRevoked):
        await tasks.reject_in_a_group.delay().aget(30)
    with pytest.raises(JobFailed, match="MemoryError"):
        await tasks.exhaust_memory.delay().aget(30)
    with pytest.raises(JobFailed, match="cannot enqueue on memory://"):
        await tasks.enqueue_another.delay().aget(30)


async def test_starts_under_a_rate_do_not_pile_up_while_processes_start(start_worker):
    """Each permit is granted to a job that has a process ready, so that the start is counted when it is real."""
    worker = await start_worker(tasks.app, concurrency=4)
    processes, ready = await worker._session.executor._open_pool(), []
    take = processes._take

    async def take_and_note():
        ready.append(bool(processes._idle) and processes._idle[-1].started.done())
        return await take()

    processes._take = take_and_note
    for job in tasks.paced.delay_many([()] * 6):
        await job.aget(30)
    assert ready == [True] * 6


async def test_jobs_that_need_no_loop_take_turns_with_those_that_do_and_leave_nothing_behind(start_worker):
    await start_worker(loopless_tasks.app)
    first = await loopless_tasks.look_around.delay().aget(30)
    assert first[:4] == [None, 28, "MainThread", "own loop"]
    job = loopless_tasks.hand_over_a_coroutine.delay(2_000_000)
    assert await job.aget(30) == ["set before", job.id, "x" * 2_000_000]
    with pytest.raises(JobFailed, match="ValueError: as planned"):
        await (failed := loopless_tasks.fail.delay()).aget(30)
    assert failed.info().error.traceback.count("  File ") == 1
    assert await loopless_tasks.look_around.delay().aget(30) == first


async def test_a_process_that_runs_a_loop_takes_and_returns_more_than_its_socket_holds(start_worker):
    await start_worker(tasks.app)
    for text in ("small", "x" * 3_000_000):
        assert await tasks.echo.delay(text).aget(30) == text


async def test_a_process_without_a_loop_outlives_any_error_and_is_replaced_after_a_revoke(start_worker):
    await start_worker(loopless_tasks.app)
    first = await loopless_tasks.look_around.delay().aget(30)
    errors = {"alarm": "ZeroDivision", "exit": "SystemExit", "interrupt": "KeyboardInterrupt", "next": "StopIteration"}
    for how, error in errors.items():
        with pytest.raises(JobFailed, match=error):
            await loopless_tasks.end_by.delay(how).aget(30)
    assert await loopless_tasks.fork.delay().aget(30) == 0
    job = loopless_tasks.hang.delay()
    assert await auntil(lambda: job.info().progress) == first[-1]
    await job.arevoke()
    await auntil(lambda: is_gone(first[-1]))
    assert (await loopless_tasks.look_around.delay().aget(30))[:-1] == first[:-1]
