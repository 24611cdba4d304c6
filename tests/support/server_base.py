"""What every private server has in common."""

import os
import shutil
import signal
import tempfile
from pathlib import Path


class Server:
    """Started by `with` or `start()`. Its ports and data last until `close()` or the end of the block."""

    def start(self):
        """Start whatever is not running, wait until it serves, and return self."""
        raise NotImplementedError

    def stop(self):
        """Shut down cleanly."""
        raise NotImplementedError

    def kill(self):
        """Crash, by SIGKILL."""
        raise NotImplementedError

    def close(self):
        """Kill, and delete the data."""
        raise NotImplementedError

    def restart(self):
        self.stop()
        return self.start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


class SingleServer(Server):
    """One process with one data folder."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="bullwork-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    @property
    def is_running(self):
        return self.process is not None and self.process.is_running

    @property
    def output(self):
        """The log since the last start."""
        return self.process.output

    def stop(self):
        try:
            if self.is_running:
                self.process.signal(signal.SIGTERM)
                self.process.signal(signal.SIGCONT)
                self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        if self.process is not None:
            self.process.close()

    def close(self):
        self.kill()
        self._folder.cleanup()


class ServerGroup(Server):
    """Several servers, listed in `members`, that act as one."""

    members = ()

    def stop(self):
        for member in self.members:
            member.stop()

    def kill(self):
        for member in self.members:
            member.kill()

    def close(self):
        for member in self.members:
            member.close()


def find_program(*candidates, setting=None):
    """The first of `candidates` that is installed, unless the variable `setting` names another."""
    if setting and os.environ.get(setting):
        candidates = [os.environ[setting]]
    for candidate in candidates:
        if path := shutil.which(candidate):
            return os.path.abspath(path)
    raise RuntimeError(f"{candidates[-1]} is not installed: run scripts/test, which installs it")
