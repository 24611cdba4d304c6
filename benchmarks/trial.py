"""The processes of one trial: its Redis, a library's producer and its worker. All end with the trial."""

import json
import os
import select
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from redis import Redis

from benchmarks.environments import Environment
from tests.support.processes import Process
from tests.support.servers import RedisServer

REQUEST_TIMEOUT = 90


class TrialFailed(Exception):
    pass


class Producer:
    """Sends requests to adapters/driver.py or driver.js."""

    def __init__(self, command, folder, variables):
        self._log = Path(tempfile.mkdtemp(dir=folder)) / "producer.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def request(self, name, **arguments):
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], REQUEST_TIMEOUT)[0]:
            raise TrialFailed(f"no answer to {name} in {REQUEST_TIMEOUT} s")
        if not (reply := self._process.stdout.readline()):
            raise TrialFailed(f"{name} failed:\n{self._log.read_text()[-2000:]}")
        return json.loads(reply)

    def close(self):
        with self._process:
            self._process.kill()


class Trial(ExitStack):
    """Settings reach the adapters as variables: `task="mix"` is BENCH_TASK."""

    def __init__(self, environment: Environment, **settings):
        super().__init__()
        self.environment = environment
        self.peer = environment.peer
        self.settings = settings
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=environment.folder.parent)))

    def start_redis(self) -> Redis:
        self.server = self.enter_context(RedisServer("--appendonly", "no"))
        self.settings.setdefault("url", self.server.url)
        self.settings["results_url"] = self.server.url
        return self.enter_context(self.server.client(socket_timeout=60))

    def start_producer(self, **settings) -> Producer:
        producer = Producer(self.environment.producer_command, self.folder, self._variables(settings))
        self.callback(producer.close)
        return producer

    def start_worker(self, **settings) -> Process:
        worker = Process(*self.environment.worker_command, cwd=self.folder, env=self._variables(settings))
        self.callback(worker.close)
        return worker

    def _variables(self, overrides):
        settings = {**self.settings, **overrides}
        named = {f"BENCH_{name.upper()}": str(value) for name, value in settings.items()}
        return {**self.environment.variables, **named}
