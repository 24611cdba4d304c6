"""Sends each call to the right server, and tries it again for a limited time if that can help."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from typing import Any

import redis
from redis import exceptions

from bullwork.brokers.contracts.clock import StoreClock
from bullwork.brokers.redis.client.address import Address, Node
from bullwork.brokers.redis.client.connections import Connections, is_demotion
from bullwork.brokers.redis.client.link import Command
from bullwork.brokers.redis.client.scripts import script, script_command
from bullwork.brokers.redis.client.topology import topology_of
from bullwork.errors import BrokerRefused, BrokerUnavailable, InvalidOption
from bullwork.support import bridge

#: A call is not tried again after this long. Sentinel and Cluster get time to fail over.
RETRY_WINDOW = {"": 3.0, "sentinel": 15.0, "cluster": 15.0}
# A server that lacks a script says so only after it has received the input. So that a larger input than this is never
# sent twice, the script's source goes with it.
_MOST_SENT_TWICE = 1_000_000

_TRANSIENT = (
    redis.ConnectionError,
    redis.TimeoutError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    OSError,
)
# Outside its cluster client, redis-py 5 leaves a cluster's errors as plain replies that start with their code.
_TRANSIENT_CODES = ("BUSY", "UNBLOCKED", "NOREPLICAS", "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN")
_DENIED = (exceptions.AuthenticationError, exceptions.NoPermissionError)
_DENIED_IN_WORDS = ("AUTH", "unauthenticated", "user executing the script", "ACL failure")


class Client:
    def __init__(self, address: Address, namespace: str) -> None:
        self.address = address
        self.namespace = namespace
        self.connections = Connections(address.settings, tls=address.tls)
        self.topology = topology_of(address, self.connections)
        #: The start of the keys that belong to the namespace rather than to a queue.
        self.shared = self.base("@bullwork")
        self.clock = StoreClock(self._read_time)

    def base(self, queue: str) -> str:
        """The start of a queue's keys. A cluster needs braces in it, to keep them on one node."""
        base = f"{self.namespace}:{queue}:"
        if self.address.mode == "cluster" and not _has_hash_tag(base):
            base = f"{self.namespace}:{{{queue}}}:"
            if not _has_hash_tag(base):
                raise InvalidOption(
                    f"In a cluster, the empty braces in {base!r} would scatter the queue's keys. "
                    "Take the braces out of the namespace or the queue's name."
                )
        return base

    async def run(self, name: str, base: str, *values: Any, keys: Sequence[str | bytes] = ()) -> Any:
        """Runs a script on the server that has `base`. It may run twice, after a lost reply."""
        command: Any = script_command(name, base, values, keys)
        key, packed = command[3], command[-1]
        if len(packed) <= _MOST_SENT_TWICE:
            try:
                return await self.call(key, command)
            except exceptions.NoScriptError:
                pass
        return await self.call(key, ("EVAL", script(name).source, *command[2:]))

    async def call(self, key: str | Node, command: Command, *, check_role: bool = False) -> Any:
        """Sends a command that is safe to repeat, to a node or to the one that has the key.

        `check_role` is for a command that a demoted primary would accept, to no effect.
        """
        began, pause = time.monotonic(), 0.0
        for tries in range(1_000_000):
            try:
                node = await self.topology.node_for(key) if isinstance(key, str) else key
                if check_role:
                    await self.connections.require_primary(node)
                return await self.connections.send(node, command)
            except exceptions.NoScriptError:
                raise
            except (redis.RedisError, OSError) as error:
                failure = self.failure(error)
                late = tries and time.monotonic() > began + RETRY_WINDOW[self.address.mode]
                # A credential provider's token may have expired, and a new connection asks it for another.
                renewable = not tries and "credential_provider" in self.address.settings
                if late or (isinstance(failure, BrokerRefused) and not renewable) or not _is_transient(error):
                    break
            await bridge.sleep(pause)
            pause = min(2 * pause + 0.01, 0.25)
        # redis-py's error can quote a password. Raising outside the `except` keeps it out of the traceback.
        raise failure

    def try_at_once(self, command: Command) -> Any:
        """For a sync caller: one try of a script's command, on a connection that is already open. Returns None if
        there is no such connection, or if the server refuses the command or stays silent for a moment."""
        node = self.topology.known_node(str(command[3]))
        try:
            return node and self.connections.send_at_once(node, command)
        except (redis.RedisError, OSError):
            return None

    def failure(self, error: Exception) -> BrokerUnavailable:
        """Turns redis-py's error into ours. Any error may mean a failover, so the next call looks the server up."""
        self.topology.mark_stale()
        where, text = f"Redis at {self.address.label}", str(error).rstrip(".")
        # A server that does not know a command quotes its arguments, which for AUTH is the password.
        text = text.partition(", with args beginning with")[0]
        if self.address.label.endswith("://***"):
            # The URL is so unclear that what we took for a host or a path may hold the password.
            for host, port in self.address.nodes:
                text = re.sub(f"{re.escape(host)}(:{port})?", "***", text)
        if isinstance(error, _DENIED) or any(sign in text for sign in _DENIED_IN_WORDS):
            return BrokerRefused(f"{where} refused us: {text}. Check the URL's user and password, and the ACL.")
        moved = isinstance(error, exceptions.MovedError | exceptions.ClusterCrossSlotError)
        if (moved or text.startswith(("MOVED", "CROSSSLOT"))) and not self.address.mode:
            return BrokerRefused(f"{where} is part of a cluster. Use the scheme redis+cluster://.")
        if any(
            sign in text
            for sign in ("DB index", "cluster support", "no service", "not a sentinel", "CERTIFICATE_VERIFY")
        ):
            return BrokerRefused(f"{where} cannot be used: {text}. Check the URL.")
        if isinstance(error, exceptions.OutOfMemoryError) or "OOM command" in text:
            return BrokerUnavailable(f"{where} is at its maxmemory. Raise that, or shorten result_ttl.")
        if isinstance(error, exceptions.AskError | exceptions.TryAgainError) or text.startswith(("ASK", "TRYAGAIN")):
            return BrokerUnavailable(f"{where} is still migrating this queue's slot. Let the migration finish.")
        if _is_transient(error):
            # A server that speaks TLS just hangs up on a client that does not.
            hung_up = not self.address.tls and ("reset by peer" in text or "closed by server" in text)
            hint = " If it uses TLS, the scheme is rediss://." if hung_up else ""
            return BrokerUnavailable(f"{where} is unavailable: {text}. Check that it is running and reachable.{hint}")
        return BrokerUnavailable(f"{where} answered with an error: {text}.")

    async def close(self) -> None:
        await self.connections.close()
        await self.topology.close()

    async def _read_time(self) -> float:
        seconds, microseconds = await self.call(self.shared, ("TIME",))
        return int(seconds) + int(microseconds) / 1e6


def _is_transient(error: Exception) -> bool:
    return isinstance(error, _TRANSIENT) or str(error).startswith(_TRANSIENT_CODES) or is_demotion(error)


def _has_hash_tag(key: str) -> bool:
    return key.partition("{")[2].find("}") > 0
