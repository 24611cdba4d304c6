import sys

import pytest

from tests.support.processes import ROOT, Process, WorkerProcess


@pytest.fixture
def env(tmp_path):
    for name, text in {
        "shop/__init__.py": 'def buy():\n    "Buys."\n\ndef sell(): ...\n\ndef _hidden(): ...\n',
        "shop/deep/broken.py": "def (",
        "bank/__init__.py": "async def pay(): ...\n",
    }.items():
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return {
        "PIPELINE_SOURCE": tmp_path / "source",
        "PIPELINE_REPORTS": tmp_path / "reports",
        "BULLWORK_URL": f"sqlite:///{tmp_path}/jobs.db",
    }


def test_one_pass(env):
    with Process(sys.executable, ROOT / "examples/pipeline.py", env=env) as example:
        assert example.wait(60) == 0
        assert example.output.splitlines()[1:] == [
            "bank: 0 of 1 public functions documented, in 1 files",
            "shop: 1 of 2 public functions documented, in 2 files",
        ]
    _, problem, missing = (env["PIPELINE_REPORTS"] / "shop.txt").read_text().splitlines()
    assert problem.startswith("shop/deep/broken.py: not valid Python")
    assert missing == "shop/__init__.py:4: sell"


def test_a_worker_audits_again_only_what_changed(env, make_app):
    def says(package, text):
        report = env["PIPELINE_REPORTS"] / f"{package}.txt"
        return lambda: report.exists() and text in report.read_text()

    with WorkerProcess("examples.pipeline:app", "-c", "4", cwd=ROOT, env=env) as worker:
        worker.wait_until(says("bank", "0 of 1"), "the first report")
        (changed := env["PIPELINE_SOURCE"] / "draft").write_text('async def pay():\n    "Pays."\n')
        changed.replace(env["PIPELINE_SOURCE"] / "bank/__init__.py")
        worker.wait_until(says("bank", "1 of 1"), "the second report")
    queue = make_app(env["BULLWORK_URL"], namespace=None).queue()
    audits = queue.jobs("success", task="examples.pipeline.audit")
    assert [job.data["package"] for job in audits].count("shop") == 1
