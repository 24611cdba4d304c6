"""Private PostgreSQL: one cluster, a standby of it, and PgBouncer in front of it."""

import contextlib
import functools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg

from tests.support.ports import free_port, is_listening
from tests.support.processes import Process
from tests.support.server_base import SingleServer, find_program
from tests.support.tls import make_certificate
from tests.support.waiting import until

HOST = "127.0.0.1"
# Neither PostgreSQL nor PgBouncer runs as root.
_USER = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
_ACCESS = f"""
host all,replication postgres {HOST}/32 trust
host all all {HOST}/32 scram-sha-256
"""
# Commits still survive `kill()`, since the kernel has them.
_QUICK = {
    "fsync": "off",
    "full_page_writes": "off",
    "wal_init_zero": "off",
    "shared_buffers": "32MB",
    "max_connections": 300,
    # Keeps what a killed server leaves behind inside its folder.
    "dynamic_shared_memory_type": "mmap",
}


class PostgresServer(SingleServer):
    """Keyword arguments are postgresql.conf settings: `PostgresServer(max_connections=10)`.

    They are read from `settings` at each start. `stock=True` leaves all others, fsync among them, as shipped.
    `url` is the superuser's, on the database `postgres`.
    """

    def __init__(self, *, stock=False, programs=None, **settings):
        self.programs = Path(programs or _find_programs())
        super().__init__()
        self.port = free_port()
        self.url = self.url_of("postgres")
        self.data = self.folder / "data"
        self.settings = {**({} if stock else _QUICK), **settings}

    def start(self):
        if not self.is_running:
            self.kill()
            if not self.data.exists():
                shutil.copytree(Path(_empty_cluster(self.programs).name, "data"), self.data)
                _hand_over(self.folder)
            settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": "", **self.settings}
            options = [f"--{name}={value}" for name, value in settings.items()]
            self.process = _run(self.programs / "postgres", "-D", self.data, *options, cwd=self.folder)
            self.process.wait_until(lambda: "database system is ready to accept" in self.output, "PostgreSQL", 120)
        return self

    def stop(self):
        """PostgreSQL's fast shutdown. After SIGTERM it would wait for every client to leave."""
        self._end(signal.SIGINT)

    def kill(self):
        processes = self._processes()
        super().kill()
        # A new server refuses to start while a process of the old one is attached to its shared memory.
        until(lambda: not any(map(_is_alive, processes)), 60)

    def close(self):
        # Unlike SIGKILL, this frees the server's System V segment, of which a machine has only so many.
        try:
            self._end(signal.SIGQUIT)
        finally:
            super().close()

    def freeze(self):
        """Every session stays open and answers nothing, until `thaw()`."""
        # The postmaster first, so that it starts no process that the list lacks.
        self.process.signal(signal.SIGSTOP)
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def url_of(self, database, *, user="postgres", port=None):
        return f"postgresql://{user}@{HOST}:{port or self.port}/{database}"

    def new_database(self, options=""):
        """Create an empty database and return its URL. `options` ends the CREATE DATABASE statement."""
        name = f"d{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return self.url_of(name)

    def drop_database(self, url):
        self.sql(f"DROP DATABASE {database_of(url)} WITH (FORCE)")

    def new_role(self, url):
        """Create a role with a password and no privilege. Returns its name, and its URL for the database of `url`."""
        name = f"r{uuid.uuid4().hex[:12]}"
        self.sql(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
        return name, self.url_of(database_of(url), user=f"{name}:secret")

    def sql(self, statement, parameters=None):
        return run_sql(self.url, statement, parameters)

    def serve_tls(self):
        """From the next start on. Returns the path of the authority's certificate."""
        certificate = make_certificate(self.folder / "tls")
        certificate.key.chmod(0o600)
        _hand_over(self.folder / "tls")
        self.settings |= {"ssl": "on", "ssl_cert_file": certificate.cert, "ssl_key_file": certificate.key}
        return certificate.ca

    def standby(self):
        """A server, not started yet, that has a copy of this one's data and follows it."""
        standby = PostgresServer(stock=True, programs=self.programs, **self.settings)
        _hand_over(standby.folder)
        options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", self.url)
        _run_to_end(self.programs / "pg_basebackup", "-D", standby.data, *options, cwd=standby.folder)
        return standby

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def demote(self):
        """Restart as a standby, which takes connections and refuses writes."""
        self.stop()
        (self.data / "standby.signal").touch()
        _hand_over(self.data / "standby.signal")
        self.start()

    def _end(self, number):
        try:
            if self.is_running:
                self.thaw()
                self.process.signal(number)
                self.process.wait(120)
        finally:
            self.kill()

    def _processes(self):
        # Each session is a process group of its own, so a signal to the postmaster's group misses them.
        return [psutil.Process(self.pid), *self.process.children()] if self.is_running else []

    def _signal_all(self, number):
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class PgBouncer(SingleServer):
    """Pools every database of `server` in transaction mode. Keyword arguments are pgbouncer.ini settings."""

    def __init__(self, server, **settings):
        self.binary = find_program("/usr/sbin/pgbouncer", "pgbouncer", setting="BULLWORK_TEST_PGBOUNCER")
        super().__init__()
        self.server = server
        self.port = free_port()
        self.url = self.url_for(server.url)
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            # Otherwise a quiet client gets the same session every time, and state left in it goes unnoticed.
            "server_round_robin": 1,
            "max_client_conn": 500,
            **settings,
        }
        lines = ["[databases]", f"* = host={HOST} port={server.port} user=postgres", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        _hand_over(self.folder)

    def url_for(self, url):
        """The way through the pooler to the database of `url`."""
        return self.server.url_of(database_of(url), port=self.port)

    def start(self):
        if not self.is_running:
            self.kill()
            self.process = _run(self.binary, "pgbouncer.ini", cwd=self.folder)
            self.process.wait_until(lambda: is_listening(self.port), "PgBouncer to listen", 60)
        return self

    def stop(self):
        # It keeps no data, and from version 1.23 SIGTERM makes it wait for every client to leave.
        self.kill()


def run_sql(url, statement, parameters=None):
    """Run a statement on a fresh connection, and return its rows if it has any."""
    with psycopg.connect(url, autocommit=True, connect_timeout=60) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description is not None else None


def database_of(url):
    return psycopg.conninfo.conninfo_to_dict(url)["dbname"]


def _find_programs():
    if folder := os.environ.get("BULLWORK_TEST_POSTGRES_BIN"):
        return Path(find_program(f"{folder}/initdb")).parent
    # Debian keeps the server's programs off PATH, in a folder for each version.
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: -float(path.parts[-3]))
    return Path(find_program(*map(str, debian), "initdb")).resolve().parent


@functools.cache
def _empty_cluster(programs):
    """A temporary folder with a cluster in `data`. Copying it takes a fraction of what initdb takes."""
    folder = tempfile.TemporaryDirectory(prefix="bullwork-")
    _hand_over(Path(folder.name))
    options = ("--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
    _run_to_end(programs / "initdb", "-D", "data", *options, cwd=folder.name)
    Path(folder.name, "data", "pg_hba.conf").write_text(_ACCESS)
    return folder


def _run(*command, cwd):
    # A developer's PGDATA or PGPORT must not reach a private server.
    env = {**{name: None for name in os.environ if name.startswith("PG")}, "LC_ALL": "C", "HOME": cwd}
    return Process(*command, cwd=cwd, env=env, user=_USER)


def _run_to_end(*command, cwd):
    with _run(*command, cwd=cwd) as process:
        if code := process.wait(120):
            raise subprocess.CalledProcessError(code, process.command, process.output)


def _hand_over(path):
    """Give a file or folder to the user that the servers run as."""
    if _USER is not None:
        for each in [path, *path.rglob("*")]:
            os.chown(each, _USER.pw_uid, _USER.pw_gid)


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
