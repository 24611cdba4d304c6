import hashlib
import lzma
import random
import sys

import pytest

from bullwork.testing import Sandbox
from examples import archive as example
from tests.support.processes import ROOT, Process, WorkerProcess


@pytest.fixture
def source(tmp_path):
    dice = random.Random(1)
    for number in range(20):
        (path := tmp_path / "source" / f"part-{number % 3}" / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dice.randbytes(20_000).hex().encode())
    return tmp_path / "source"


def assert_is_archive_of(source, target):
    lines = (target / "SHA256SUMS").read_text().splitlines()
    assert len(lines) == 20
    for checksum, name in map(str.split, lines):
        assert lzma.decompress((target / f"{name}.xz").read_bytes()) == (source / name).read_bytes()
        assert checksum == hashlib.sha256((source / name).read_bytes()).hexdigest()


def test_the_script_publishes_an_archive(source, tmp_path):
    command = (sys.executable, ROOT / "examples/archive.py", source, tmp_path / "target")
    with Process(*command, cwd=tmp_path) as script:
        assert script.wait(120) == 0
    assert "Published 20 files" in script.output
    assert_is_archive_of(source, tmp_path / "target")


def test_no_finished_file_is_compressed_again_after_a_kill(source, tmp_path, make_app):
    app, target = make_app(url := f"sqlite:///{tmp_path}/jobs.db", namespace=None), tmp_path / "target"
    job = app.send("archive", {"source": str(source), "target": str(target)})
    with WorkerProcess("examples.archive:app", cwd=ROOT, env={"BULLWORK_URL": url}) as worker:
        worker.wait_until(lambda: len(job.history()) > 3, "three files")
        for child in worker.children():
            child.kill()
        finished = [f"{entry.value['name']}.xz" for entry in job.history()[1:4]]
        written = [(example.draft_of(target) / name).stat().st_mtime_ns for name in finished]
        job.signal("approval", True)
        assert job.get(120).startswith("Published 20 files")
    assert [(target / name).stat().st_mtime_ns for name in finished] == written
    assert_is_archive_of(source, target)


def test_a_draft_goes_if_nobody_approves_it_or_the_job_is_revoked(source, tmp_path):
    small = source / "part-2"
    with Sandbox(example.app) as sandbox:
        ignored, revoked = (example.archive.delay(small, tmp_path / name) for name in ("ignored", "revoked"))
        sandbox.drain(replay_steps=True)
        assert len(list(tmp_path.glob("*.draft"))) == 2
        revoked.revoke()
        sandbox.drain(advance=7 * 86_400)
        assert ignored.get(0) == "The archive was not approved."
    assert not list(tmp_path.glob("*.draft"))
