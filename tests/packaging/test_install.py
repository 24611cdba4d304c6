"""Installed outside the checkout, the package is whole and runs a job."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT, Process

TASKS = """
from bullwork import App

app = App(namespace={namespace!r})

@app.task
def add(x: int, y: int) -> int:
    return x + y
"""


def run(*command, cwd):
    with Process(*command, cwd=cwd, env={"PYTHONPATH": None}) as process:
        assert process.wait(170) == 0, process.output
    return process.output


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the package as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source, cwd=folder)
    return next(folder.glob("bullwork-*.whl"))


def install(folder, *arguments):
    """A new environment that has only what pip is asked for."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "env/bin/python")
    run(*pip, "install", "--quiet", "--no-compile", *arguments, cwd=folder)


def assert_runs_a_job(folder, url, namespace):
    (folder / "tasks.py").write_text(TASKS.format(namespace=namespace))
    bullwork = ("env", f"BULLWORK_URL={url}", folder / "env/bin/bullwork")
    location = run(folder / "env/bin/python", "-c", "import bullwork; print(bullwork.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(folder)
    with Process(*bullwork, "worker", "tasks:app", cwd=folder, env={"PYTHONPATH": None}) as worker:
        assert run(*bullwork, "send", "tasks:app", "tasks.add", '{"x":2,"y":3}', "--timeout", 60, cwd=folder) == "5\n"
        worker.signal()
        assert worker.wait() == 0


def test_the_wheel_holds_every_file_of_the_package(source, wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    files = [path.relative_to(source / "src") for path in (source / "src").rglob("*") if path.is_file()]
    assert {".lua", ".sql", ".typed", ".css", ".js"} <= {path.suffix for path in files}
    assert set(map(str, files)) - packed == set()
    assert any(name.endswith("licenses/LICENSE") for name in packed)


def test_from_a_wheel_with_only_its_declared_dependencies(wheel, tmp_path, redis_server, namespace):
    install(tmp_path, wheel)
    assert_runs_a_job(tmp_path, redis_server.url, namespace)
    assert "dashboard" in run("env/bin/bullwork", "--help", cwd=tmp_path)


def test_from_a_git_url(source, tmp_path, namespace):
    install(tmp_path, "--no-deps", f"git+{source.as_uri()}")
    # The wheel's test fetches the dependencies. Here they are borrowed, which is quicker.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert_runs_a_job(tmp_path, "sqlite:///jobs.db", namespace)
