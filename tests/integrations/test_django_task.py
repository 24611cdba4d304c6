"""`@task`, and a project's own tests, on Django 5.2 and 6."""

import pytest

from tests.integrations.django_support import PYTHONS, SITE, Project
from tests.support.postgres import run_sql

CASES = ("store.task_cases", "store.database_cases")


@pytest.mark.parametrize(
    ("version", "flags", "settings"),
    [
        ("5.2", ["--parallel=2"], ""),
        ("6", ["--keepdb"], "DATABASES['default']['TEST'] = {'NAME': BASE_DIR / 'kept.sqlite'}"),
    ],
)
def test_djangos_runner_on_sqlite(tmp_path, version, flags, settings):
    project = Project(SITE, tmp_path, version, settings)
    assert "\nOK" in project.manage("test", *CASES, *flags)
    assert list(project.path.glob("*.db*")) == []


@pytest.mark.parametrize(("version", "flags"), [("5.2", []), ("6", ["--parallel=2"])])
def test_djangos_runner_on_postgres(tmp_path, postgres_url, version, flags):
    project = Project(SITE, tmp_path, version)
    project.use_postgres(postgres_url)
    assert "\nOK" in project.manage("test", "store.database_cases", "--noinput", *flags)
    assert run_sql(postgres_url, "SELECT 1 FROM pg_namespace WHERE nspname = 'bullwork'") == []


PYTEST = """
import pytest
from store import tasks
from store.database_cases import InTestCase
from store.models import Note

@pytest.mark.parametrize("again", range(2))
def test_the_fixture_finds_the_projects_app(db, bullwork_sandbox, again):
    Note.objects.create(text="first")
    job = tasks.write.delay("second")
    bullwork_sandbox.drain()
    assert job.get(0) == 2

@pytest.mark.parametrize("again", range(2))
def test_no_job_is_left_even_without_a_database(again):
    tasks.add.delay(1, 2)
    assert tasks.add.app.queue().counts()["pending"] == 1
"""


def test_pytest_django(tmp_path):
    project = Project(SITE, tmp_path, "6")
    (project.path / "test_store.py").write_text(PYTEST)
    assert " passed" in project.run("-m", "pytest", "-p", "no:asyncio", "-p", "no:hypothesispytest", "test_store.py")
    assert list(project.path.glob("*.db*")) == []


BEFORE_SETTINGS = """
import os
del os.environ["DJANGO_SETTINGS_MODULE"]
from bullwork.integrations.django import task

@task(retries=1)
def double(x: int) -> int:
    return 2 * x

assert double(2) == 4

import django
from django.conf import settings

settings.configure(TASKS={"default": {
    "BACKEND": "bullwork.integrations.django.Backend",
    "OPTIONS": {"url": "sqlite:///jobs.db", "task_options": {"*": {"queue": "late"}}},
}})
django.setup()
print(double.delay(2).queue, os.path.exists("jobs.db"))
"""


@pytest.mark.parametrize("version", PYTHONS)
def test_a_task_can_be_declared_before_there_are_settings(tmp_path, version):
    project = Project(SITE, tmp_path, version)
    (project.path / "early.py").write_text(BEFORE_SETTINGS)
    assert project.run("early.py").split() == ["late", "True"]


@pytest.mark.parametrize("version", PYTHONS)
def test_without_the_setting_a_task_can_be_declared_but_not_enqueued(tmp_path, version):
    project = Project(SITE, tmp_path, version, "del TASKS")
    output = project.script(
        "from store import tasks\nprint(tasks.add(1, 2), flush=True)\ntasks.add.delay(1, 2)", code=1
    )
    assert output.startswith("3\n") and "has no TASKS setting" in output.splitlines()[-1]


OWN_WORKER = """
import asyncio, os
from django.core.management import call_command
from bullwork.integrations.django import get_app
from store import tasks

call_command("migrate", run_syncdb=True, verbosity=0)
job = tasks.in_a_process.delay()
asyncio.run(get_app().worker(burst=True).run())
pid, notes = job.get(0)
print(pid != os.getpid(), notes)
"""


def test_the_process_executor_works_in_a_worker_that_the_project_starts(tmp_path):
    assert Project(SITE, tmp_path, "5.2").script(OWN_WORKER).split() == ["True", "0"]
