"""Standard output and error that are full, closed or slow."""

import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.support.processes import Process
from tests.support.waiting import until

SHOUT = """
logging.getLogger("own").addHandler(logging.StreamHandler(sys.stdout))

@app.task
async def shout(megabytes):
    for _ in range(megabytes * 25):
        print("p" * 9_999)
        os.write(2, b"w" * 9_999 + b"\\n")
        logging.getLogger("own").warning("o" * 9_999)
        log.warning("d" * 9_999)
    subprocess.run(["echo", "from a program"], check=True)
    return os.getpid()
"""


@pytest.fixture
def start(site):
    """Starts a worker under a shell's redirection, which can name the pipe `fifo`. Returns it and the pipe's end."""
    with (site.folder / "tasks.py").open("a") as source:
        source.write(SHOUT)
    os.mkfifo(site.folder / "fifo")

    def start(redirection, *flags):
        fifo = stack.enter_context(os.fdopen(os.open(site.folder / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb", 0))
        command = ("/bin/sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "bullwork", "worker")
        worker = stack.enter_context(Process(*command, "tasks:app", *flags, cwd=site.folder, env=site.env))
        worker.wait_until(site.app.workers, "its start")
        return worker, fifo

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("redirection", [">fifo 2>fifo", ">fifo 2>&-", "<&- >&- 2>&-", ">/dev/full 2>/dev/full"])
def test_output_that_nobody_takes_stops_nothing_and_is_not_hoarded(site, start, redirection):
    worker, _ = start(redirection)
    before = psutil.Process(worker.pid).memory_info().rss
    pid = site.send("shout", megabytes=40).get(30)
    assert psutil.Process(worker.pid).memory_info().rss - before < 15 << 20
    assert site.send("pid").get(30) == pid
    worker.signal()
    assert worker.wait(10) == 0


def test_a_reader_that_leaves_stops_nothing(site, start):
    worker, fifo = start(">fifo 2>&1")
    fifo.close()
    assert site.send("shout", megabytes=1).get(30)
    worker.signal()
    assert worker.wait(10) == 0


def test_a_reader_that_comes_back_is_told_what_it_missed(site, start):
    _, fifo = start(">fifo 2>&1")
    site.send("shout", megabytes=5).get(30)
    seen = bytearray()

    def has_read(text):
        seen.extend(fifo.read() or b"")
        return text in seen

    until(lambda: has_read(b"bytes of output, because nothing was reading it"), interval=0.001)
    site.send("say", text="back again")
    until(lambda: has_read(b"back again"))


def test_a_working_reader_misses_nothing(site, start):
    site.send("shout", megabytes=10)
    command = [sys.executable, "-m", "bullwork", "worker", "tasks:app", "--burst"]
    done = subprocess.run(command, cwd=site.folder, env=os.environ | site.env, capture_output=True, timeout=60)
    assert done.stdout == (b"p" * 9_999 + b"\n" + b"o" * 9_999 + b"\n") * 250 + b"from a program\n"
    assert done.stderr.count(b"w" * 9_999) == done.stderr.count(b"d" * 9_999) == 250
    assert done.stderr.endswith(b"Stopped.\n")


def test_a_program_that_a_handler_left_running_keeps_its_output_after_the_stop(site, start):
    with (site.folder / "tasks.py").open("a") as source:
        source.write(
            "\n@app.task\ndef detach():\n"
            "    script = 'until [ -e gate ]; do sleep 0.02; done; echo still here'\n"
            "    subprocess.Popen(['sh', '-c', script], start_new_session=True)\n"
        )
    worker, fifo = start(">fifo")
    try:
        site.send("detach").get(30)
        worker.signal()
        assert worker.wait(10) == 0
    finally:
        site.open_gate()
    assert until(fifo.read) == b"still here\n"
