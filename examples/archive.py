"""Compresses the files of a folder, waits for a person's approval, and then publishes them: one durable job.

- Each file is a step, so a worker that is killed costs only the file that it was working on.
- The wait for approval holds no worker, and may last a week.
- Publishing is a child job, which checks every copy against its original's checksum.
- `on_error` clears the draft away, however the job comes to fail.

`python examples/archive.py [FOLDER [TARGET]]` archives a folder, by default the source of asyncio, and kills its worker
halfway. To play the parts yourself:

    bullwork worker examples.archive:app
    bullwork send examples.archive:app archive '{"source": "docs", "target": "docs-archive"}' --id docs
    bullwork show examples.archive:app docs
    bullwork signal examples.archive:app docs approval true
"""

import asyncio
import hashlib
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from bullwork import App, Failure, Signal, SignalTimeout, current

# A short lease, so that the job of a killed worker is soon taken over.
app = App(visibility_timeout=3)

approval = Signal("approval", bool)


@dataclass
class Copy:
    name: str
    checksum: str
    size: int
    compressed_size: int
    process: int


def draft_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.draft")


@app.step
def list_files(source: Path) -> list[str]:
    """A step, since the folder may have changed by the time that the job resumes."""
    paths = (path.relative_to(source) for path in source.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if "__pycache__" not in path.parts)


@app.step(retries=3, retry_on=OSError)
def compress(source: Path, draft: Path, name: str) -> Copy:
    """The step that a kill interrupts runs again, so it overwrites whatever it had written."""
    content, path = (source / name).read_bytes(), draft / f"{name}.xz"
    path.parent.mkdir(parents=True, exist_ok=True)
    size = path.write_bytes(lzma.compress(content))
    return Copy(name, hashlib.sha256(content).hexdigest(), len(content), size, os.getpid())


@app.step
def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@app.task(name="publish", retries=3, retry_on=OSError)
def publish(target: Path, copies: list[Copy]) -> None:
    # An earlier attempt may have died just after the rename.
    folder = draft_of(target) if draft_of(target).exists() else target
    for copy in copies:
        if hashlib.sha256(lzma.decompress((folder / f"{copy.name}.xz").read_bytes())).hexdigest() != copy.checksum:
            raise ValueError(f"The copy of {copy.name} is damaged.")
    (folder / "SHA256SUMS").write_text("".join(f"{copy.checksum}  {copy.name}\n" for copy in copies), "utf-8")
    folder.rename(target)


@app.task(name="clear_draft")
def clear_draft(failure: Failure) -> None:
    remove(draft_of(Path(failure.data["target"])))


@app.task(name="archive", durable=True, on_error=clear_draft)
def archive(source: Path, target: Path) -> str:
    copies = [
        compress.using(key=number)(source, draft_of(target), name) for number, name in enumerate(list_files(source))
    ]
    if not copies:
        return f"There are no files in {source}."
    try:
        is_approved = current().receive(approval, timeout=timedelta(days=7))
    except SignalTimeout:
        is_approved = False
    if not is_approved:
        remove(draft_of(target))
        return "The archive was not approved."
    current().call(publish.si(target, copies))
    before, after = sum(copy.size for copy in copies), sum(copy.compressed_size for copy in copies)
    return f"Published {len(copies)} files in {target}: {before:,} bytes became {after:,}."


def start_worker() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "bullwork", "worker", __file__, "--log-level", "error"]
    return subprocess.Popen(command, start_new_session=True)


def wait_until(condition: Callable[[], object], worker: subprocess.Popen[bytes]) -> None:
    while not condition():
        if worker.poll() is not None:
            sys.exit("The worker has stopped.")
        time.sleep(0.005)


def main(source: Path, target: Path) -> None:
    job, half = archive.delay(source, target), len(list_files(source)) // 2
    with start_worker() as worker:
        try:
            wait_until(lambda: len(job.history()) > half or job.info().state.is_final, worker)
        finally:
            os.killpg(worker.pid, signal.SIGKILL)
    print("Killed the worker. Another takes over once the lease has run out.", flush=True)
    with start_worker() as worker:
        try:
            wait_until(lambda: (info := job.info()).waiting_for or info.state.is_final, worker)
            copies = [entry.value for entry in job.history() if isinstance(entry.value, Copy)]
            for process, count in Counter(copy.process for copy in copies).items():
                print(f"Process {process} compressed {count} files.")
            if job.info().waiting_for:
                job.signal(approval, True)
            print(job.get())
        finally:
            worker.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(sys.argv[1]) if sys.argv[1:] else Path(asyncio.__file__).parent
        target = Path(sys.argv[2]) if sys.argv[2:] else Path(scratch, "archive")
        if not (source.is_dir() and list_files(source)) or target.exists():
            sys.exit("Give a folder that has files, and a target that does not exist yet.")
        main(source.resolve(), target.resolve())
