"""Checksums and counts the lines of every file in a folder, with one job for each file.

It starts real worker processes on a SQLite file in a temporary folder. The task is in checksum_tasks.py.
"""

import hashlib
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress

from bullwork import JobFailed

INSTALLED_OR_CACHED = {b"site-packages", b"dist-packages", b"__pycache__"}


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-p", "--processes", type=click.IntRange(1, 64), default=2, show_default=True, help="Worker processes.")
@click.option("-o", "--output", type=click.File("wb", lazy=False), help="Write checksums, as sha256sum does, here.")
def main(folder, processes, output):
    # Like Ctrl-C, so that the workers and the temporary folder go too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root = os.fsencode(os.path.abspath(folder or sysconfig.get_path("stdlib")))
    names, left_out, problems = find_files(root, skip=set() if folder else INSTALLED_OR_CACHED)
    click.echo(f"Measuring {len(names):,} files in {shown(root)}")

    with tempfile.TemporaryDirectory(prefix="bullwork-demo-") as scratch:
        # App() reads this, here and in the workers.
        os.environ["BULLWORK_URL"] = f"sqlite:///{scratch}/bullwork.db"
        from checksum_tasks import app, measure

        started, measured = time.monotonic(), {}
        with closing(app), workers(processes, Path(scratch, "workers.log")) as check_workers:
            jobs = measure.delay_many((os.path.join(root, name),) for name in names)
            console = Console(stderr=True)
            with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
                for name, job in progress.track(zip(names, jobs, strict=True), len(jobs), description="Jobs"):
                    try:
                        measured[name] = result_of(job, check_workers)
                    except JobFailed as error:
                        problems.append(f"{shown(name)}: {error.type}")
            took = time.monotonic() - started

    manifest = b"".join(manifest_line(name, each.sha256) for name, each in measured.items())
    if output:
        output.write(manifest)
    summary = {
        "Files": f"{len(measured):,}",
        "Lines": f"{sum(each.lines for each in measured.values()):,}",
        "Size": decimal(sum(each.size for each in measured.values())),
        "Checksum": hashlib.sha256(manifest).hexdigest(),
        "Left out": left_out and f"{left_out:,} (symbolic links and special files)",
        "Unreadable": len(problems),
        "Time": f"{took:.1f} s, with the start of {processes} worker process{'es' * (processes > 1)}",
    }
    click.echo("\n".join(f"{label:<12}{value}" for label, value in summary.items() if value))
    for problem in problems:
        click.echo(f"Could not read {problem}", err=True)
    sys.exit(1 if problems else 0)


def find_files(root, skip):
    """The regular files' names in order, the number of other things, and the folders that could not be read."""
    names, left_out, problems, folders = [], 0, [], [b""]
    while folders:
        folder = folders.pop()
        try:
            for entry in list(os.scandir(os.path.join(root, folder))):
                name = os.path.join(folder, entry.name)
                if entry.is_file(follow_symlinks=False):
                    names.append(name)
                elif not entry.is_dir(follow_symlinks=False):
                    left_out += 1
                elif entry.name not in skip:
                    folders.append(name)
        except OSError as error:
            problems.append(f"{shown(folder)}/: {type(error).__name__}")
    return sorted(names), left_out, problems


@contextmanager
def workers(processes, log):
    """Runs `bullwork worker` for the length of the block. Gives a function that raises if it has stopped."""
    command = [sys.executable, "-m", "bullwork", "worker", "checksum_tasks:app", "-p", str(processes), "-c", "4"]
    command += ["--log-level", "warning", "--shutdown-timeout", "1"]
    with log.open("wb") as file:
        process = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=file, stderr=file)

    def check():
        if process.poll() is not None:
            raise click.ClickException(f"The workers stopped:\n{log.read_text(errors='replace')}")

    try:
        yield check
    finally:
        process.terminate()
        process.wait()


def result_of(job, check_workers):
    while True:
        try:
            return job.get(timeout=1)
        except TimeoutError:
            check_workers()


def manifest_line(name, sha256):
    escaped = name.replace(b"\\", b"\\\\").replace(b"\n", b"\\n").replace(b"\r", b"\\r")
    return b"%s%s  %s\n" % (b"\\" * (escaped != name), sha256.encode(), escaped)


def shown(name):
    text = os.fsdecode(name)
    return text if text.isprintable() else ascii(text)


if __name__ == "__main__":
    main()
