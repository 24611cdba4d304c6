"""Loopback ports that stay ours while a server on them is down."""

import fcntl
import os
import random
import socket
import tempfile
import threading

# Below the kernel's ephemeral range, so no outgoing connection takes the port of a restarting server.
_FIRST, _LAST = 12000, 32000
# Locking byte N of this file reserves port N among test processes, until the holder exits.
_ledger = os.open(
    os.path.join(tempfile.gettempdir(), f"bullwork-test-ports-{os.getuid()}"), os.O_RDWR | os.O_CREAT, 0o600
)
_taken = set()
_lock = threading.Lock()
_random = random.SystemRandom()


def free_port(*, and_offset=0):
    """Reserve a port for the life of this process; with `and_offset`, also the one that much higher."""
    with _lock:
        for _ in range(1000):
            port = _random.randrange(_FIRST, _LAST - and_offset)
            if all(_reserve(each) for each in {port, port + and_offset}):
                return port
    raise RuntimeError(f"No free loopback port between {_FIRST} and {_LAST}")


def is_listening(port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _reserve(port):
    if port in _taken:
        return False
    try:
        fcntl.lockf(_ledger, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        return False
    _taken.add(port)
    return True
