"""A real Django 6 project, run by the interpreter that scripts/setup makes for it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Process

PYTHON = ROOT / ".venv-django/bin/python"


@pytest.fixture
def project(tmp_path):
    assert PYTHON.exists(), "Run scripts/setup, which makes .venv-django."
    return shutil.copytree(Path(__file__).with_name("django_project"), tmp_path / "project")


def manage(project, *args, env=None, code=0):
    # From another folder, so that nothing works only because of the working directory.
    command, env = [PYTHON, project / "manage.py", *args], {**os.environ, **(env or {})}
    done = subprocess.run(command, cwd=project.parent, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def shell(project, code, env):
    return json.loads(manage(project, "shell", "-v", "0", "-c", f"import json\n{code}", env=env).stdout)


def test_the_backend_under_djangos_test_runner(project):
    output = manage(project, "test", "shop.cases", "--noinput").stderr
    count = (project / "shop/cases.py").read_text().count("def test_")
    assert f"Ran {count} tests" in output
    assert not (project / "bullwork.db").exists()


@pytest.mark.parametrize("store", ["default", "redis"])
def test_the_management_command_runs_a_supervised_worker(project, store, request):
    env = {"BULLWORK_URL": request.getfixturevalue("redis_server").url} if store == "redis" else {}
    enqueue = """
from django.core.management import call_command
call_command("migrate", run_syncdb=True, verbosity=0)
from shop import reports, tasks
from bullwork.integrations.django import get_app
get_app().send("shop.script.run", {"args": {}, "kwargs": {}})
results = [tasks.write.enqueue("a"), reports.report.enqueue("q1"), tasks.elsewhere.using(backend="default").enqueue()]
print(json.dumps([result.id for result in [*results, tasks.awrite.enqueue("b"), tasks.sell_out.enqueue()]]))
"""
    ids = shell(project, enqueue, env)
    if store == "redis":
        command = (PYTHON, project / "manage.py", "bullwork_worker", "--max-requeues", "0")
        with Process(*command, cwd=project.parent, env=env) as worker:
            worker.wait_for_output(f"{ids[1]} succeeded")
            assert worker.children()
            worker.signal()
            assert worker.wait() == 0
    else:
        manage(project, "bullwork_worker", "--burst", "--max-requeues=0", "--settings", "site_config.settings")
        assert (project / "bullwork.db").exists()
    read = f"""
from django.tasks import default_task_backend
*good, bad = map(default_task_backend.get_result, {ids})
print(json.dumps([*(result.return_value for result in good), bad.errors[0].exception_class_path]))
"""
    assert shell(project, read, env) == [1, "Q1", "here", ["b", 1], "shop.tasks.OutOfStock"]
    assert not (project / "shop/imported").exists()


def test_the_command_explains_a_wrong_backend(project):
    assert "uses ImmediateBackend" in manage(project, "bullwork_worker", "--backend", "immediate", code=1).stderr
