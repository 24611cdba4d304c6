"""Child processes that cannot outlive the process that started them."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from signal import SIGKILL, SIGTERM

import psutil

from tests.support.waiting import until

ROOT = Path(__file__).resolve().parents[2]


class Process:
    """A command, started at once in its own process group, with stdout and stderr in one file.

    `env` is laid over this process's environment; a value of None removes a variable.
    `user` is an entry of the password database, for root to run the command as.
    """

    def __init__(self, *command, cwd=None, env=None, user=None):
        self.command = [str(part) for part in command]
        self._final_output = None
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
        with contextlib.ExitStack() as on_error:
            self._log = on_error.enter_context(tempfile.TemporaryFile("a+b"))
            self._process = subprocess.Popen(
                self.command,
                cwd=cwd,
                env=_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **identity,
            )
            on_error.pop_all()
        self.pid = self._process.pid
        # The guard's input ends when we die, even by SIGKILL. Unlike a parent-death signal, this
        # covers the whole group and does not depend on the thread that started it.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def output(self):
        if self._final_output is not None:
            return self._final_output
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")

    @property
    def returncode(self):
        return self._process.poll()

    @property
    def is_running(self):
        return self.returncode is None

    def signal(self, number=SIGTERM):
        self._process.send_signal(number)

    def signal_group(self, number=SIGTERM):
        os.killpg(self.pid, number)

    def children(self, recursive=False):
        """The live children, as `psutil.Process` objects."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.pid).children(recursive) if self.is_running else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if child.status() != psutil.STATUS_ZOMBIE:
                        found.append(child)
        return found

    def wait(self, timeout=30):
        """Wait for the exit and return its code."""
        until(lambda: not self.is_running, timeout, message=lambda: self._report("its exit"))
        return self.returncode

    def wait_until(self, condition, what, timeout=30):
        """Like `until`, but fails as soon as the process ends, and shows its output."""

        def check():
            was_running = self.is_running
            value = condition()
            if not value and not was_running:
                raise AssertionError(f"Exit code {self.returncode} before {self._report(what)}")
            return value

        return until(check, timeout, message=lambda: self._report(what))

    def wait_for_output(self, text, timeout=30, *, count=1):
        """Wait until `text` has been printed `count` times, and return all the output."""
        self.wait_until(lambda: self.output.count(text) >= count, repr(text), timeout)
        return self.output

    def close(self):
        """Kill the group and any descendant that left it. `output` stays readable."""
        if self._final_output is not None:
            return
        descendants = self.children(recursive=True)
        # macOS answers EPERM for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self.signal_group(SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self._guard.kill()
        self._guard.wait()
        self._guard.stdin.close()
        self._process.wait()
        self._final_output = self.output
        self._log.close()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.close()
        if error_type is not None:
            print(self._report("output"), file=sys.stderr)

    def _report(self, what):
        return f"{what} (pid {self.pid}: {' '.join(self.command)})\n{self.output[-8000:]}"


class WorkerProcess(Process):
    """`bullwork worker TARGET FLAGS...`, started at once."""

    def __init__(self, target, *flags, cwd=None, env=None):
        env = {"PYTHONUNBUFFERED": "1", **(env or {})}
        super().__init__(sys.executable, "-m", "bullwork", "worker", target, *flags, cwd=cwd, env=env)


def run_cli(*args, input=None, cwd=None, env=None, timeout=60):
    """Run `bullwork ARGS...` to its end. `input` is text or bytes; stdout and stderr are text."""
    result = subprocess.run(
        [sys.executable, "-m", "bullwork", *map(str, args)],
        input=input.encode() if isinstance(input, str) else input or b"",
        cwd=cwd,
        env=_environment(env),
        capture_output=True,
        timeout=timeout,
    )
    result.stdout = result.stdout.decode(errors="replace")
    result.stderr = result.stderr.decode(errors="replace")
    return result


def _environment(overrides):
    merged = {**os.environ, **(overrides or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}
