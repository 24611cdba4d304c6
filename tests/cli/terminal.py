"""Runs a command in a real terminal of 80 columns."""

import contextlib
import os
import re
import subprocess
import sys
import termios

BULLWORK = (sys.executable, "-m", "bullwork")


def on_screen(*command, stdin=subprocess.DEVNULL):
    """What the command wrote, without colours and cursor movements."""
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    env = {name: value for name, value in os.environ.items() if name != "COLUMNS"} | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=stdin, stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        written = b""
        with contextlib.suppress(OSError):  # Linux reports the end as an error.
            while chunk := os.read(screen, 65536):
                written += chunk
    os.close(screen)
    return re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", written.decode())
