"""An `App` of its own in a Django project, as after a port from Celery. It needs no `django.tasks`."""

import subprocess
import sys

from tests.support.processes import ROOT

TASKS = """
import asyncio, os, django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection
from bullwork import App

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}})
django.setup()
app = App("memory://")

def query_and_lose_the_connection(who):
    connection.cursor().execute("SELECT 1")
    os.write(1, f"{who} ".encode())
    connection.connection.close()

async def aquery(who):
    await sync_to_async(query_and_lose_the_connection)(who)

app.task(name="thread")(query_and_lose_the_connection)
app.task(name="process", executor="process")(query_and_lose_the_connection)
app.task(name="loop")(aquery)

two_at_once = asyncio.Barrier(2)

async def async_hook(message, result):
    await two_at_once.wait()
    await aquery("async-hook")

def work():
    worker = app.worker(burst=True, concurrency=1)
    worker.on_success(lambda message, result: query_and_lose_the_connection("def-hook"))
    worker.on_success(async_hook)
    for name in ["thread", "process", "loop"] * 2:
        app.send(name, {"who": name})
    asyncio.run(worker.run())
"""


def test_handlers_and_hooks_use_the_orm_and_outlive_dropped_connections(tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS)
    command = [sys.executable, "-c", "import tasks; tasks.work()"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    expected = ["thread", "process", "loop"] * 2 + ["def-hook", "async-hook"] * 6
    assert (sorted(done.stdout.split()), done.stderr) == (sorted(expected), "")


TRANSACTIONS = """
import asyncio, django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection
from bullwork import App

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}})
django.setup()
app = App("memory://")

RECIPE

def write(note):
    connection.cursor().execute("INSERT INTO notes VALUES (%s)", [note])
    if note.endswith("fails"):
        raise ValueError

async def awrite(note):
    await sync_to_async(write)(note)
    if note.endswith("overruns"):
        await asyncio.sleep(60)

app.task(name="thread")(write)
app.task(name="process", executor="process")(write)
app.task(name="loop")(awrite)
app.task(name="async-process", executor="process")(awrite)

def work():
    connection.cursor().execute("CREATE TABLE notes (note)")
    app.send("loop", {"note": "loop-overruns"}, time_limit=0.3)
    for name in app.tasks:
        app.send_many(name, [{"note": f"{name}-fails"}, {"note": name}])
    asyncio.run(app.worker(burst=True).run())
    print(*[note for (note,) in connection.cursor().execute("SELECT note FROM notes")])
    print(*sorted({info.error.type for info in app.dead_letters()}))
"""


def test_the_documented_transaction_commits_or_rolls_back_on_every_executor(tmp_path):
    section = (ROOT / "docs/django.md").read_text().partition("### A transaction around each job")[2]
    recipe = section.partition("```python")[2].partition("```")[0]
    (tmp_path / "tasks.py").write_text(TRANSACTIONS.replace("RECIPE", recipe))
    command = [sys.executable, "-c", "import tasks; tasks.work()"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["thread process loop async-process", "TimeLimitExceeded ValueError"], (
        done.stderr
    )
