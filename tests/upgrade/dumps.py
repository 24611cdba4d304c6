"""Copies a server's contents to plain values and back.

A lifetime is saved as the time that was left, and starts again when it is restored. Nothing else is changed.
"""

import contextlib
import gzip
import json
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path

import aio_pika
import psycopg

STORES = Path(__file__).with_name("stores")

_PROPERTIES = ("headers", "content_type", "delivery_mode", "priority", "message_id", "expiration", "type")


def _text(data):
    return data.decode(errors="surrogateescape")


def _bytes(text):
    return text.encode(errors="surrogateescape")


def save(name, content):
    (STORES / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(content, indent=1).encode(), mtime=0))


def load(name):
    return json.loads(gzip.decompress((STORES / f"{name}.json.gz").read_bytes()))


def dump_redis(client):
    """As commands, which every version of Redis reads. An RDB file is refused by older versions and by forks."""
    keys = []
    for key in sorted(client.keys()):
        match client.type(key):
            case b"string":
                command, values = "SET", [client.get(key)]
            case b"hash":
                command, values = "HSET", [part for pair in client.hgetall(key).items() for part in pair]
            case b"list":
                command, values = "RPUSH", client.lrange(key, 0, -1)
            case b"set":
                command, values = "SADD", sorted(client.smembers(key))
            case b"zset":
                members = client.zrange(key, 0, -1, withscores=True)
                command, values = "ZADD", [part for member, score in members for part in (b"%r" % score, member)]
            case other:
                assert other == b"none", other
        if (left := client.pttl(key)) not in (0, -2):
            keys.append({"command": command, "key": _text(key), "values": list(map(_text, values)), "ms_left": left})
    return keys


def restore_redis(client, keys):
    with client.pipeline(transaction=False) as pipeline:
        for each in keys:
            pipeline.execute_command(each["command"], _bytes(each["key"]), *map(_bytes, each["values"]))
            if each["ms_left"] > 0:
                pipeline.pexpire(_bytes(each["key"]), each["ms_left"])
        pipeline.execute()


def dump_sqlite(path, name):
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0
    shutil.copyfile(path, STORES / f"{name}.sqlite3")


def restore_sqlite(name, path, written_at):
    shutil.copyfile(STORES / f"{name}.sqlite3", path)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE bullwork_groups SET expires_at = expires_at + ?", [time.time() - written_at])


def dump_postgres(server):
    """As SQL, which has that release's own tables and functions."""
    options = ("--inserts", "--no-owner", "--no-privileges", "--dbname", server.url)
    script = subprocess.check_output([server.programs / "pg_dump", *options], text=True)
    # These lines are commands of psql.
    return [line for line in script.split("\n") if not line.startswith(("\\restrict", "\\unrestrict"))]


def restore_postgres(url, lines, written_at):
    with psycopg.connect(url) as connection:
        connection.execute("\n".join(lines))
        connection.execute("UPDATE bullwork.ledger_groups SET expires_at = expires_at + %s", [time.time() - written_at])


async def dump_rabbitmq(url, queues):
    """`queues` maps names to arguments. Delay queues are read first, as their messages move on to the others."""
    dumped = []
    async with await aio_pika.connect(url) as connection:
        for name in sorted(queues, key=lambda name: queues[name].get("x-message-ttl", float("inf"))):
            queue, messages = await (await connection.channel()).get_queue(name), []
            while message := await queue.get(fail=False):
                properties = {key: getattr(message.properties, key, None) for key in _PROPERTIES}
                # RabbitMQ adds the x- headers itself, on delivery.
                properties["headers"] = {key: value for key, value in message.headers.items() if key[:2] != "x-"}
                messages.append({"body": _text(message.body), "properties": properties})
            dumped.append({"name": name, "arguments": queues[name], "messages": messages})
    return dumped


async def restore_rabbitmq(url, queues):
    async with await aio_pika.connect(url) as connection:
        channel = await connection.channel()
        for queue in queues:
            await channel.declare_queue(queue["name"], durable=True, arguments=queue["arguments"])
        for queue in reversed(queues):
            for each in queue["messages"]:
                message = aio_pika.Message(_bytes(each["body"]), **each["properties"])
                await channel.default_exchange.publish(message, queue["name"])
