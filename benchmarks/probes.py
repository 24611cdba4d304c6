"""Counting a library's jobs in its store, from outside the library.

`finished` is polled during a drain, so it takes constant time. `stored` is exact and is asked after.
"""

import json
import sqlite3
from dataclasses import dataclass
from typing import Literal, Protocol

from redis import Redis


class Store(Protocol):
    def waiting(self, client: Redis) -> int: ...
    def finished(self, client: Redis, loaded: int) -> int: ...
    def stored(self, client: Redis) -> int: ...


class BullLayout:
    """Bull, BullMQ and bullwork keep a hash for each job, and sets of the finished ones."""

    _COUNT_WITH_FIELD = """
        local count = 0
        for _, id in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do
            count = count + redis.call('HEXISTS', 'bull:default:' .. id, ARGV[1])
        end
        return count"""

    def waiting(self, client):
        return client.llen("bull:default:wait")

    def finished(self, client, loaded):
        return client.zcard("bull:default:completed") + client.zcard("bull:default:failed")

    def stored(self, client):
        return sum(
            client.eval(self._COUNT_WITH_FIELD, 1, f"bull:default:{state}", field)
            for state, field in (("completed", "returnvalue"), ("failed", "failedReason"))
        )


class BullworkResultStore:
    """Beside RabbitMQ, bullwork keeps a queue's jobs in one hash, with sharded counts by state."""

    _KEY = "bull:@bullwork:jobs-1:default:ledger"

    def finished(self, client, loaded):
        shards = client.hmget(self._KEY, [f"n:{shard}" for shard in range(32)])
        return sum(json.loads(shard).get("success", 0) for shard in shards if shard)

    def stored(self, client):
        return sum(field.startswith(b"r:") for field in client.hkeys(self._KEY))


class ResultKeys:
    """One expiring key for each result, whose names match `pattern`.

    Progress is a command's reply, or the number of expiring keys, or how many jobs have left the queue.
    """

    def __init__(
        self,
        pattern: str,
        *,
        waiting: tuple[str, ...],
        finished: tuple[str, ...] | Literal["expiring", "dequeued"] = "expiring",
    ):
        self._pattern, self._waiting, self._finished = pattern, waiting, finished

    def waiting(self, client):
        return client.execute_command(*self._waiting)

    def finished(self, client, loaded):
        if self._finished == "expiring":
            return client.info("keyspace").get("db0", {}).get("expires", 0)
        if self._finished == "dequeued":
            return loaded - self.waiting(client)
        return client.execute_command(*self._finished)

    def stored(self, client):
        return len(client.keys(self._pattern))


@dataclass(frozen=True)
class SqliteRows:
    finished: str
    stored: str

    @staticmethod
    def count(database: sqlite3.Connection, query: str) -> int:
        return database.execute(query).fetchone()[0] or 0


@dataclass(frozen=True)
class PostgresRows:
    """Queries for one number each. Jobs are numbered from 1 and run in order, so `finished` can go by the latest."""

    waiting: str
    finished: str
    stored: str
    has_results: bool = False


def redis_cpu_seconds(client: Redis) -> float:
    cpu = client.info("cpu")
    return cpu["used_cpu_sys"] + cpu["used_cpu_user"]


def redis_data_bytes(client: Redis) -> int:
    memory = client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]
