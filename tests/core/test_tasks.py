"""Declaring tasks, enqueuing them and finding their jobs."""

import asyncio
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import bullwork
from bullwork import InvalidArguments, InvalidOption, JobNotFound, JobTimeout, Unsupported, durable, schedule, workflow
from tests.support.waiting import auntil


async def test_a_task_is_still_a_plain_function(app):
    @app.task
    async def add(x: int, y: int) -> int:
        """Adds."""
        return x + y

    assert await add(2, 3) == 5
    assert (add.name, add.__name__, add.__doc__) == (f"{__name__}.add", "add", "Adds.")


@pytest.mark.parametrize("command", [["shop/tasks.py"], ["-m", "shop.tasks"], ["-c", "import shop.tasks"]])
def test_a_tasks_name_is_the_same_when_its_module_is_main(tmp_path, command):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/tasks.py").write_text("import bullwork\n@bullwork.App().task\ndef add(): ...\nprint(add.name)")
    assert subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True) == "shop.tasks.add\n"


def test_included_modules_can_import_the_app(tmp_path):
    (tmp_path / "main.py").write_text("import bullwork\napp = bullwork.App('memory://', include=['mail'])")
    (tmp_path / "mail.py").write_text("from main import app\n@app.task\ndef send(): ...")
    program = "from main import app; app.worker(); print(*app.tasks)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "mail.send\n"


def test_celerys_apply_async_names_its_replacement(make_app):
    task = make_app().task("add")(lambda: None)
    with pytest.raises(AttributeError, match=r"using\(countdown=10\)\.delay"):
        task.apply_async()


def test_two_functions_cannot_share_a_name(make_app):
    app = make_app(url="memory://")

    def make(factor):
        return app.task(lambda x: factor * x)

    make(2)
    with pytest.raises(InvalidOption, match="is taken by"):
        make(3)


def test_the_queue_is_the_calls_then_the_routes_then_the_tasks_then_the_apps(make_app):
    routes = {"mail.*": "globbed", re.compile(r"report\.\d+$"): "matched"}
    app = make_app(url="memory://", default_queue="apps", routes=routes)
    routed, own = (app.task(name=name, queue="tasks")(lambda: None) for name in ("mail.send", "other"))
    jobs = [routed.using(queue="calls").delay(), routed.delay(), app.send("report.7"), own.delay(), app.send("x")]
    assert [job.info().queue for job in jobs] == ["calls", "globbed", "matched", "tasks", "apps"]


def test_using_layers_options_and_leaves_the_task_alone(app):
    task = app.task(name="t")(lambda: None)
    eta = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    urgent = task.using(priority=2, countdown=5)
    info = urgent.using(eta=eta, expires=eta).delay().info()
    assert (info.state, info.priority, info.eta, info.expires_at) == ("scheduled", 2, eta, eta)
    assert task.using(eta=eta - timedelta(days=1)).delay().info().state == "pending"
    plain = task.delay().info()
    assert (plain.state, plain.priority, plain.eta) == ("pending", None, None)


def test_ids_are_unique_given_or_numbered_and_find_their_job(app):
    task = app.task(name="t")(lambda n: None)
    made = task.using(queue="far").delay(1)
    assert app.job(made.id).info().queue == "far"
    numbered = task.using(numbered=True)
    first, second = numbered.delay_many([(1,), (2,)])
    assert (first.id, second.id) == ("1", "2")
    assert int(numbered.delay(3).id) > 2
    for queue, n in (("a", 1), ("a", 2), ("b", 3)):
        assert task.using(id="order-7", queue=queue).delay(n).id == "order-7"
    assert app.job("order-7", "a").info().data == {"n": 1}
    with pytest.raises(InvalidOption, match="'a', 'b' each have a job"):
        app.job("order-7").info()


@pytest.mark.parametrize("id", ["invented", "wait", "id", "meta", ""])
def test_an_unknown_id_is_not_found_and_waiting_does_not_hang(app, id):
    app.send("t")
    app.queue("other").pause()
    for job in (app.job(id), app.job(id, "default"), app.job(id, "other")):
        for call in (job.get, job.info, job.revoke, job.logs):
            with pytest.raises(JobNotFound):
                call()


def test_a_wait_that_times_out_says_what_the_job_is_doing(app):
    job = app.send("t")
    for timeout in (0, timedelta(milliseconds=20)):
        with pytest.raises(TimeoutError, match=r"still pending.*Is a worker running") as error:
            job.get(timeout)
        assert isinstance(error.value, JobTimeout)


def test_bulk_enqueue_takes_any_iterable_in_order_and_checks_all_first(app):
    @app.task
    def note(n: int): ...

    with pytest.raises(InvalidArguments, match=r"Nothing was enqueued: see calls\[2500\]"):
        note.delay_many([*((n,) for n in range(2500)), ("bad",)])
    with pytest.raises(InvalidArguments, match=r"\(value,\)"):
        note.delay_many([1])
    assert note.delay_many([]) == []
    jobs = note.delay_many((n,) if n % 2 else {"n": n} for n in range(2500))
    assert app.queue().counts()["pending"] == len({job.id for job in jobs}) == 2500
    page = app.queue().jobs("pending", limit=1000)
    page = app.queue().jobs("pending", limit=1000, cursor=page.cursor)
    assert [(each.id, each.data["n"]) for each in page] == [(jobs[n].id, n) for n in range(1000, 2000)]


def test_calls_work_from_threads_and_from_one_loop_after_another(app):
    task = app.task(name="t")(lambda n: n)
    worker = app.worker(concurrency=4)
    working = threading.Thread(target=asyncio.run, args=(worker.run(),))
    working.start()

    async def round_trip(n):
        return await (await task.adelay(n)).aget(30), task.delay(n).get(30)

    try:
        assert [asyncio.run(round_trip(n)) for n in range(3)] == [(0, 0), (1, 1), (2, 2)]
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda n: task.delay(n).get(30), range(40))) == list(range(40))
    finally:
        asyncio.run(worker.stop())
        working.join()


FORKING = """
import asyncio, os, sys, threading, warnings
from bullwork import App
warnings.simplefilter("ignore", DeprecationWarning)
app = App(sys.argv[1], namespace=sys.argv[2])
double = app.task(name="double")(lambda n: 2 * n)
worker = app.worker()
threading.Thread(target=asyncio.run, args=(worker.run(),), daemon=True).start()

async def ask(n):
    return await (await double.adelay(n)).aget(30)

def use(n):
    assert double.delay(n).get(30) == asyncio.run(ask(n)) == 2 * n

use(0)
children = []
for n in range(1, 4):
    if not (pid := os.fork()):
        for _ in range(5):
            use(n)
        os._exit(0)
    children.append(pid)
use(4)
print([os.waitpid(pid, 0)[1] for pid in children], app.queue().counts()["success"])
"""


def test_calls_work_in_parent_and_children_after_a_fork(shared_url, namespace):
    output = subprocess.check_output([sys.executable, "-c", FORKING, shared_url, namespace], text=True, timeout=120)
    assert output == "[0, 0, 0] 34\n"


async def test_a_thousand_concurrent_calls_share_the_connections(app, start_worker):
    @app.task
    async def echo(n: int) -> int:
        return n

    await start_worker(app, concurrency=50)
    jobs = await asyncio.gather(*(echo.adelay(n) for n in range(1000)))
    assert await asyncio.gather(*(job.aget(60) for job in jobs)) == list(range(1000))


async def test_results_can_be_turned_off_for_a_task_or_an_app(make_app, url, start_worker):
    app = make_app(url=url)
    job = await app.task(name="t", store_result=False)(lambda: object()).adelay()
    worker = await start_worker(app)
    with pytest.raises(Unsupported, match="store_result=False"):
        await job.aget(30)
    assert ((await job.ainfo()).state, (await job.ainfo()).value) == ("success", None)
    await worker.stop()

    forgetful = make_app(url=url, results=False)
    job = await forgetful.task(name="t")(lambda: 1).adelay()
    with pytest.raises(Unsupported, match="results="):
        await job.aget(30)
    worker = await start_worker(forgetful)
    await auntil(lambda: worker.counters["success"])
    with pytest.raises(JobNotFound):
        await job.ainfo()
    assert worker.counters.get("lost", 0) == 0


def test_events_can_be_read_without_a_loop(app):
    with app.events() as stream:
        job = app.send("t")
        job.revoke()
        app.queue().pause()
        seen = [next(stream), next(stream)]
    assert [(each.type, each.id, each.queue) for each in seen] == [
        ("task_revoked", job.id, "default"), ("queue_paused", None, "default"),
    ]  # fmt: skip
    assert abs(seen[0].time - time.time()) < 60


def test_declaring_a_task_loads_no_client_library():
    program = "import sys, bullwork; bullwork.App().task(name='t')(lambda: 1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, env=os.environ).split()
    assert not {"asyncio", "redis", "sqlite3", "rich", "click", "pika", "cronsim", "bullwork.worker"} & set(loaded)


def test_packages_that_threads_may_first_import_together_load_none_of_their_modules():
    """Otherwise a thread that imports the package and one that imports such a module can fail with an ImportError."""
    packages = ("bullwork.workflow", "bullwork.schedule", "bullwork.durable")
    program = f"import sys, {', '.join(packages)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in loaded if name.rpartition(".")[0] in packages] == []


def test_every_public_name_can_be_imported():
    for package in (bullwork, durable, schedule, workflow):
        assert all(getattr(package, name).__name__ == name for name in package.__all__)
    assert set(bullwork.__all__) <= set(dir(bullwork))


def test_the_first_enqueue_can_come_while_the_program_exits(tmp_path, make_app):
    url = f"sqlite:///{tmp_path}/jobs.db"
    program = f"import atexit, bullwork; atexit.register(bullwork.App({url!r}, namespace='n').send, 't')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert make_app(url, namespace="n").queue().counts()["pending"] == 1


def test_jobs_can_be_listed_by_the_task_itself(app):
    task = app.task(name="one")(lambda: 1)
    job = task.delay()
    assert [info.id for info in app.queue().jobs("pending", task=task)] == [job.id]


def test_pools_and_frameworks_can_take_a_task_for_its_function(tmp_path):
    program = """
import bullwork, inspect, pickle, sys
@bullwork.App("memory://").task
async def add(self): return self
assert pickle.loads(pickle.dumps(add)) is add
assert inspect.iscoroutinefunction(add if sys.version_info >= (3, 12) else add.__call__)
add(self=1).close()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
