"""Private Redis: one server, a Sentinel group, a Cluster."""

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.ports import free_port, is_listening
from tests.support.processes import Process
from tests.support.server_base import ServerGroup, SingleServer, find_program
from tests.support.waiting import until

HOST = "127.0.0.1"
SLOTS = 16384


class RedisServer(SingleServer):
    """`extra_args` go last on the command line, so they win: `RedisServer("--appendonly", "no")`.

    The append-only file is on and never synced, which is cheap and survives `kill()`.
    """

    def __init__(self, *extra_args, binary=None, port=None):
        self.binary = binary or find_program("redis-server", setting="BULLWORK_TEST_REDIS_SERVER")
        super().__init__()
        self.extra_args = extra_args
        self.port = port or free_port()
        self.url = f"redis://{HOST}:{self.port}"

    def start(self):
        if not self.is_running:
            self.kill()
            self.process = Process(self.binary, *self._arguments(), cwd=self.folder)
            self.process.wait_until(self._is_ready, "Redis to be ready", 60)
        return self

    def client(self, **options):
        return redis.Redis(**{"host": HOST, "port": self.port, **options})

    def command(self, *args):
        """Run one command on a fresh connection and return the decoded reply."""
        options = {"decode_responses": True, "protocol": 2, "socket_timeout": 30}
        with self.client(retry=Retry(NoBackoff(), 0), **options) as client:
            return client.execute_command(*args)

    def _arguments(self):
        return [
            *("--bind", HOST, "--port", self.port, "--dir", self.folder),
            *("--save", "", "--appendonly", "yes", "--appendfsync", "no"),
            *("--repl-diskless-sync-delay", 0),
            *self.extra_args,
        ]

    def _is_ready(self):
        # The log says so whatever the password, TLS or socket settings, and only once data is loaded.
        return "ready to accept connections" in self.output.lower()


class Sentinel(RedisServer):
    def _arguments(self):
        (self.folder / "sentinel.conf").touch()
        return [self.folder / "sentinel.conf", "--sentinel", "--bind", HOST, "--port", self.port]

    def _is_ready(self):
        return is_listening(self.port)


class SentinelGroup(ServerGroup):
    """A `primary`, a `replica` and three `sentinels`. `port` is the first sentinel's."""

    service = "main"

    def __init__(self, *extra_args, binary=None, down_after=5):
        self._extra_args = extra_args
        self.primary = RedisServer(*extra_args, binary=binary)
        self.replica = RedisServer(*extra_args, binary=binary)
        self.sentinels = [Sentinel(binary=binary) for _ in range(3)]
        self.members = [*self.sentinels, self.replica, self.primary]
        for sentinel in self.sentinels:
            (sentinel.folder / "sentinel.conf").write_text(
                f"sentinel monitor {self.service} {HOST} {self.primary.port} 2\n"
                f"sentinel down-after-milliseconds {self.service} {int(down_after * 1000)}\n"
                f"sentinel failover-timeout {self.service} 10000\n"
            )
        self.port = self.sentinels[0].port
        addresses = ",".join(f"{HOST}:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{addresses}/{self.service}"

    def start(self):
        self.primary.extra_args = self._extra_args
        self.replica.extra_args = (*self._extra_args, "--replicaof", HOST, self.primary.port)
        self.primary.start()
        self.replica.start()
        until(lambda: self.replica.command("INFO").get("master_link_status") == "up")
        for sentinel in self.sentinels:
            sentinel.start()
        until(lambda: all(self._sees_everyone(sentinel) for sentinel in self.sentinels), interval=0.1)
        return self

    def failover(self):
        """Crash the primary, have the sentinels promote the replica, and bring the old one back as replica.

        As in production, writes that had not reached the replica are lost.
        """
        self.primary.kill()
        until(self._force_failover, 60, interval=0.1)
        until(lambda: all(self._primary_port(each) == self.replica.port for each in self.sentinels), 60)
        self.primary, self.replica = self.replica, self.primary
        self.start()

    def hand_over(self):
        """Have the live primary demote itself once the replica has caught up, then tell the sentinels."""
        self.primary.command("FAILOVER")
        until(lambda: self.primary.command("INFO")["master_failover_state"] == "no-failover", 60)
        self.primary, self.replica = self.replica, self.primary
        # By themselves the sentinels would take over 20 s to doubt a primary that calls itself a replica.
        for sentinel in self.sentinels:
            sentinel.command("SENTINEL", "REMOVE", self.service)
            sentinel.command("SENTINEL", "MONITOR", self.service, HOST, self.primary.port, 2)

    def _force_failover(self):
        if self._primary_port(self.sentinels[0]) == self.replica.port:
            return True
        try:
            return self.sentinels[0].command("SENTINEL", "FAILOVER", self.service)
        except redis.ResponseError as error:
            if not str(error).startswith(("NOGOODSLAVE", "INPROG")):
                raise
            return False

    def _primary_port(self, sentinel):
        return int(sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)[1])

    def _sees_everyone(self, sentinel):
        replicas = sentinel.command("SENTINEL", "REPLICAS", self.service)
        peers = sentinel.command("SENTINEL", "SENTINELS", self.service)
        flags = [fields[fields.index("flags") + 1] for fields in replicas]
        return flags == ["slave"] and len(peers) == 2


class RedisCluster(ServerGroup):
    """Three primaries, in `nodes`, with a third of the slots each. `port` is the first node's."""

    def __init__(self, *extra_args, binary=None):
        # Before Redis 7 the cluster bus is always 10000 above the client port.
        self.nodes = self.members = [
            RedisServer("--cluster-enabled", "yes", *extra_args, binary=binary, port=free_port(and_offset=10000))
            for _ in range(3)
        ]
        self.port = self.nodes[0].port
        self.url = "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self.nodes)
        self._formed = False

    def start(self):
        for node in self.nodes:
            node.start()
        if not self._formed:
            for index, node in enumerate(self.nodes):
                node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                node.command("CLUSTER", "ADDSLOTS", *range(SLOTS * index // 3, SLOTS * (index + 1) // 3))
            for index, node in enumerate(self.nodes):
                node.command("CLUSTER", "MEET", HOST, self.nodes[index - 1].port)
            self._formed = True
        until(
            lambda: all("cluster_state:ok" in node.command("CLUSTER", "INFO") for node in self.nodes),
            60,
            interval=0.1,
        )
        return self

    def client(self, **options):
        return redis.RedisCluster(host=HOST, port=self.port, **options)

    @staticmethod
    def slot_of(key):
        return key_slot(key.encode() if isinstance(key, str) else key)

    def owner_of(self, slot):
        ranges = self.nodes[0].command("CLUSTER", "SLOTS")
        port = next(owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def migrate_slot(self, slot, target=None):
        """Begin to move a slot, by default to the next node. Drive the result with `move` and `finish`."""
        source = self.owner_of(slot)
        return SlotMigration(self, slot, source, target or self.nodes[(self.nodes.index(source) + 1) % 3])


class SlotMigration:
    """A slot on its way from `source` to `target`. As a context manager, it finishes on exit."""

    def __init__(self, cluster, slot, source, target):
        self.cluster, self.slot, self.source, self.target = cluster, slot, source, target
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.command("CLUSTER", "MYID"))
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.command("CLUSTER", "MYID"))

    def move(self, count=1):
        """Move up to `count` keys and return their names."""
        keys = self.source.command("CLUSTER", "GETKEYSINSLOT", self.slot, count)
        if keys:
            self.source.command("MIGRATE", HOST, self.target.port, "", 0, 20000, "KEYS", *keys)
        return keys

    def finish(self):
        while self.move(100):
            pass
        owner = self.target.command("CLUSTER", "MYID")
        others = [node for node in self.cluster.nodes if node not in (self.target, self.source)]
        for node in (self.target, self.source, *others):
            node.command("CLUSTER", "SETSLOT", self.slot, "NODE", owner)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()
