"""What really happened, in files that no broker touches: one for each worker process, appended to unbuffered,
so that a kill loses nothing that was written."""

import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path

#: A handler began; a handler began that will ask for a retry; a worker was told that its outcome counts.
STARTED, RETRYING, RECORDED = range(3)

# Kind, job number, run, time.
_LINE = struct.Struct("<BIQd")


class Pen:
    def __init__(self, folder: Path, suffix: str = "ledger") -> None:
        name = folder / f"{os.getpid()}-{time.time_ns()}.{suffix}"
        self._file = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def write(self, kind: int, number: int, run: int) -> None:
        os.write(self._file, _LINE.pack(kind, number, run, time.time()))


def read(folder: Path, suffix: str = "ledger") -> Iterator[tuple[int, int, int, float]]:
    for path in folder.glob(f"*.{suffix}"):
        content = path.read_bytes()
        yield from _LINE.iter_unpack(content[: len(content) - len(content) % _LINE.size])


def new_run(count: int) -> int:
    """Names one run of a handler, and is its result."""
    return os.getpid() << 28 | count


def pid_of(run: int) -> int:
    return run >> 28
