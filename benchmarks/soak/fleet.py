"""The servers and the workers of one run, and the ways to hurt them."""

import json
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.processes import ROOT, WorkerProcess
from tests.support.proxy import FaultProxy
from tests.support.servers import PostgresServer, RabbitServer, RedisServer

LEASE = 2.0
CONCURRENCY = 100
# A delayed message that falls due while RabbitMQ boots is kept, but forwarded only at the server's next retry.
# By default that is after 180 s, which is longer than the run.
_PROMPT_FORWARDING = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 1000}]}]."


class Site:
    """The broker. RabbitMQ keeps its jobs' states in a Redis."""

    def __init__(self, broker: str, folder: Path, stack: ExitStack) -> None:
        self.broker, self.folder, self.stack = broker, folder, stack
        self.servers = {}
        if broker == "postgres":
            self.servers["url"] = stack.enter_context(PostgresServer(stock=True))
        elif broker != "sqlite":
            redis = stack.enter_context(RedisServer("--appendfsync", "always"))
            self.servers["url" if broker == "redis" else "results"] = redis
        if broker == "rabbitmq":
            self.servers["url"] = stack.enter_context(RabbitServer(advanced=_PROMPT_FORWARDING))
        urls = {role: server.url for role, server in self.servers.items()}
        self.settings = {"url": f"sqlite:///{folder / 'jobs.db'}", **urls, "namespace": "soak"}

    def lock_file(self, seconds: float) -> None:
        """How a worker is cut off from SQLite: another program keeps a write transaction open."""
        with closing(sqlite3.connect(self.folder / "jobs.db", timeout=60)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)


class Seat:
    """A place for one `bullwork worker`, with proxies of its own before the servers."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.proxies, settings = [], site.settings | {"folder": str(site.folder), "visibility_timeout": LEASE}
        for role, server in site.servers.items():
            port = urlsplit(server.url).port
            self.proxies.append(proxy := site.stack.enter_context(FaultProxy(port)))
            settings[role] = server.url.replace(f":{port}", f":{proxy.port}")
        self._env = {"SOAK_SETTINGS": json.dumps(settings)}
        #: When each worker process was killed, by its id.
        self.killed: dict[int, float] = {}
        self._past_output = ""
        self._start()
        site.stack.callback(lambda: self.process.close())

    @property
    def output(self) -> str:
        return self._past_output + self.process.output

    def wait_until_ready(self) -> None:
        self.process.wait_until(lambda: self.process.output.count("is ready") >= self._starts, "a worker", 120)

    def kill_worker(self) -> None:
        """The supervisor lives, and hands the jobs back."""
        for child in self.process.children():
            self.killed[child.pid] = time.time()
            child.kill()
            self._starts += 1

    def kill_all(self) -> None:
        """As when the machine goes: only the leases can tell."""
        self.killed |= {child.pid: time.time() for child in self.process.children()}
        self.process.close()
        self._past_output = self.output
        self._start()

    def freeze(self, seconds: float) -> None:
        family = [psutil.Process(self.process.pid), *self.process.children()]
        try:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGCONT)

    def vitals(self) -> tuple[int, int, int]:
        """The worker's process id; and with its supervisor, resident bytes and open sockets and files."""
        family = [psutil.Process(self.process.pid), *self.process.children()]
        return family[-1].pid, sum(each.memory_info().rss for each in family), sum(each.num_fds() for each in family)

    def _start(self) -> None:
        flags = ("--concurrency", CONCURRENCY)
        self.process = WorkerProcess("benchmarks.soak.tasks:app", *flags, cwd=ROOT, env=self._env)
        self._starts = 1
