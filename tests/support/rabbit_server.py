"""A private RabbitMQ node that shares nothing with one installed on the machine."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from tests.support.ports import free_port, is_listening
from tests.support.processes import Process
from tests.support.server_base import SingleServer, find_program

# One scheduler that does not spin, so an idle node leaves the cores to the tests.
_QUIET = "+S 1:1 +SDcpu 1:1 +sbwt none +sbwtdcpu none +sbwtdio none"
_LOOPBACK = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


def _leaders(queues):
    """An Erlang expression for the leaders of these queues of the default virtual host."""
    names = ", ".join(f'<<"{queue}">>' for queue in queues)
    lookup = 'rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, Name))'
    return f"[amqqueue:get_pid(element(2, {lookup})) || Name <- [{names}]]"


class RabbitServer(SingleServer):
    """`config` and keyword arguments are rabbitmq.conf settings: `RabbitServer(consumer_timeout=1000)`.

    `advanced` is the text of an advanced.config file. `erlang_flags` replaces the low-CPU flags;
    a benchmark passes "" for Erlang's defaults.
    """

    def __init__(self, config=None, *, binary=None, advanced="[].", erlang_flags=_QUIET, **settings):
        # Debian's /usr/sbin wrapper switches to the system's rabbitmq user and folders.
        self.binary = binary or find_program(
            "/usr/lib/rabbitmq/bin/rabbitmq-server",
            "rabbitmq-server",
            setting="BULLWORK_TEST_RABBITMQ_SERVER",
        )
        super().__init__()
        self.port, self._epmd_port = free_port(), free_port()
        self.node = f"bullwork{self.port}@localhost"
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/"
        self._epmd = None
        settings = {
            "listeners.tcp.default": f"127.0.0.1:{self.port}",
            "distribution.listener.interface": "127.0.0.1",
            **(config or {}),
            **settings,
        }
        (self.folder / "rabbitmq.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
        (self.folder / "advanced.config").write_text(advanced + "\n")
        (self.folder / "enabled_plugins").write_text("[].\n")
        (self.folder / "env.conf").touch()
        self._env = {
            **{name: None for name in os.environ if name.startswith("RABBITMQ_")},
            # A build from conda-forge or a tarball keeps its own Erlang beside it.
            "PATH": f"{Path(self.binary).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": self.folder,
            "ERL_AFLAGS": _LOOPBACK,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": self._epmd_port,
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_CONF_ENV_FILE": self.folder / "env.conf",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_CONFIG_FILES": self.folder / "conf.d",
            "RABBITMQ_ADVANCED_CONFIG_FILE": self.folder / "advanced.config",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "enabled_plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "log",
            "RABBITMQ_LOGS": "-",
            # Makes the start script exec the VM, so that `pid` is the broker itself.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-noinput {erlang_flags}",
            "RABBITMQ_CTL_ERL_ARGS": _QUIET,
        }

    def start(self):
        if not self.is_running:
            self.kill()
            epmd = shutil.which("epmd", path=self._env["PATH"]) or find_program("epmd")
            self._epmd = Process(epmd, cwd=self.folder, env=self._env)
            self._epmd.wait_until(lambda: is_listening(self._epmd_port), "epmd to listen")
            self.process = Process(self.binary, cwd=self.folder, env=self._env)
            self.process.wait_for_output("Server startup complete", 150)
        return self

    def kill(self):
        super().kill()
        if self._epmd is not None:
            self._epmd.close()

    def ctl(self, *args, timeout=90):
        """Run rabbitmqctl on this node and return what it printed."""
        port = free_port()
        env = {**self._env, "RABBITMQ_CTL_DIST_PORT_MIN": port, "RABBITMQ_CTL_DIST_PORT_MAX": port}
        command = [Path(self.binary).with_name("rabbitmqctl"), "--node", self.node, "--quiet", *args]
        with Process(*command, cwd=self.folder, env=env) as ctl:
            if code := ctl.wait(timeout):
                raise subprocess.CalledProcessError(code, ctl.command, ctl.output)
        return ctl.output

    def add_vhost(self, name):
        """Create a virtual host that guest may use, and return its URL."""
        self.ctl("add_vhost", name)
        self.ctl("set_permissions", "--vhost", name, "guest", ".*", ".*", ".*")
        return self.url + quote(name, safe="")

    def stop_leaders(self, *queues):
        """Leaves these quorum queues without a leader for good."""
        self.ctl("eval", f"[ok = ra:stop_server(quorum_queues, L) || L <- {_leaders(queues)}].")

    def recover_without_leader(self, queue):
        """Does what RabbitMQ does at its start with a quorum queue that it was creating when it was killed.

        It creates the queue's member again, but holds no election, so the queue exists and never answers.
        """
        self.ctl(
            "eval",
            f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)), '
            "ok = ra:force_delete_server(quorum_queues, amqqueue:get_pid(Q)), "
            'rabbit_quorum_queue:recover(<<"/">>, [Q]).',
        )

    @contextmanager
    def stalled(self, *queues):
        """The leaders of these quorum queues answer nothing meanwhile, as behind a slow disk.

        It yields a function that ends the stall early. The server watches a file for that, since rabbitmqctl is slow.
        """
        flag = self.folder / f"stall-{os.urandom(4).hex()}"
        flag.touch()
        self.ctl(
            "eval",
            f"Leaders = {_leaders(queues)}, [sys:suspend(L) || L <- Leaders], "
            f'spawn(fun Watch() -> case filelib:is_file("{flag}") of true -> timer:sleep(20), Watch(); '
            "false -> [sys:resume(L) || L <- Leaders] end end), ok.",
        )
        try:
            yield lambda: flag.unlink(missing_ok=True)
        finally:
            flag.unlink(missing_ok=True)
