"""The task that checksum.py hands to its workers."""

import hashlib
from dataclasses import dataclass

from bullwork import App

app = App()


@dataclass
class Measurement:
    sha256: str
    lines: int
    size: int


@app.task
def measure(path: bytes) -> Measurement:
    """The path is bytes because a file's name need not be valid text. Lines are counted as `wc -l` does."""
    digest, lines, size = hashlib.sha256(), 0, 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            lines += chunk.count(b"\n")
            size += len(chunk)
    return Measurement(digest.hexdigest(), lines, size)
