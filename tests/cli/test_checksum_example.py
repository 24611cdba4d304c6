"""The example that scripts/demo runs, against counts made another way."""

import email
import hashlib
import os
import shutil
import subprocess
import sys

from tests.support.processes import ROOT, Process

EXAMPLE = (sys.executable, ROOT / "examples" / "checksum.py")


def summary(process):
    return {line[:12].strip(): line[12:] for line in process.output.splitlines()}


def test_it_agrees_with_wc_and_sha256sum(tmp_path):
    folder = tmp_path / "files"
    shutil.copytree(os.path.dirname(email.__file__), folder)
    odd = {"empty": b"", "no end": b"a\nb", "[red]new\nline\\": b"\r\n\n", "-é": b"\xff\n" * 2**20}
    if sys.platform == "linux":
        odd[os.fsdecode(b"latin-\xe9")] = b"\n"
    for name, content in odd.items():
        (folder / name).write_bytes(content)
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")

    def shell(command):
        return subprocess.check_output(command, shell=True, cwd=folder)

    with Process(*EXAMPLE, "files", "--output", "sums", cwd=tmp_path) as demo:
        demo.wait_until(demo.children, "its workers")
        workers = demo.children(recursive=True)
        assert demo.wait(90) == 0, demo.output
        assert not any(worker.is_running() for worker in workers)
    files = shell("find . -type f -print0").count(b"\0")
    found, sums = summary(demo), (tmp_path / "sums").read_bytes()
    assert found["Files"] == f"{files:,}"
    assert found["Lines"] == f"{int(shell('find . -type f -exec cat {} + | wc -l')):,}"
    assert found["Left out"].startswith("3 ")
    assert found["Checksum"] == hashlib.sha256(sums).hexdigest()
    assert shell("sha256sum -c ../sums").count(b": OK\n") == files


def test_an_unreadable_file_is_reported_and_the_rest_counted(tmp_path):
    (tmp_path / "fine").write_text("a\nb\n")
    # Permissions do not stop root, but a path past the system's limit stops everyone.
    limit, folder = os.pathconf(tmp_path, "PC_PATH_MAX"), tmp_path
    while len(str(folder)) < limit - 200:
        (folder := folder / ("d" * 100)).mkdir()
    subprocess.run(["touch", "f" * 250], cwd=folder, check=True)
    with Process(*EXAMPLE, tmp_path, "-p", 1) as demo:
        assert demo.wait(90) == 1, demo.output
    assert [summary(demo)[label] for label in ("Files", "Lines", "Unreadable")] == ["1", "2", "1"]
    assert f"{'f' * 250}: OSError" in demo.output


def test_stopping_it_leaves_no_worker_and_no_file(tmp_path):
    with Process(*EXAMPLE, env={"TMPDIR": tmp_path}) as demo:
        demo.wait_until(lambda: len(demo.children(recursive=True)) > 2, "its workers")
        workers = demo.children(recursive=True)
        demo.signal()
        assert demo.wait() == 1, demo.output
        assert not any(worker.is_running() for worker in workers)
    assert list(tmp_path.iterdir()) == []
