"""What a store still holds, read without bullwork."""

import sqlite3
from contextlib import closing

import psycopg
import redis

_JOB_TABLES = ("jobs", "payloads", "logs", "histories", "follow_ups", "dedupe", "line_keys")


def everything_stored(url, namespace):
    """One line of text for each key, member and row."""
    if url.startswith("redis"):
        return _in_redis(url, namespace)
    if url.startswith("postgres"):
        return _in_postgres(url)
    return _in_sqlite(url.removeprefix("sqlite:///"), namespace) if url.startswith("sqlite") else []


def _in_sqlite(path, namespace):
    with closing(sqlite3.connect(path)) as db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'bullwork_jobs'").fetchall():
            return []
        rows = [(table, row) for table in _JOB_TABLES for row in db.execute(f"SELECT * FROM bullwork_{table}")]
        rows += db.execute(
            "SELECT name, entry.key, value FROM bullwork_groups AS owner "
            "LEFT JOIN bullwork_entries AS entry ON grp = owner.key WHERE namespace = ?",
            (namespace,),
        )
    return [repr(row) for row in rows]


def _in_postgres(url):
    """Of all namespaces."""
    with psycopg.connect(url) as db:
        return [repr((table, row)) for table in _tables(db) for row in db.execute(f"SELECT * FROM {table}")]


def emptied(postgres_url):
    """Deletes what is stored in that database, which is far quicker than making another."""
    with psycopg.connect(postgres_url) as db:
        for table in _tables(db):
            db.execute(f"DELETE FROM {table}")
    return postgres_url


def _tables(db):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = 'bullwork' AND tablename <> 'schema_version'"
    return [f"bullwork.{name}" for (name,) in db.execute(query)]


def _in_redis(url, namespace):
    lines = []
    with redis.Redis.from_url(url) as client:
        readers = {
            b"string": lambda key: [client.get(key)],
            b"hash": lambda key: client.hgetall(key).items(),
            b"list": lambda key: client.lrange(key, 0, -1),
            b"set": client.smembers,
            b"zset": lambda key: client.zrange(key, 0, -1),
        }
        for key in client.scan_iter(f"{namespace}:*", count=10_000):
            # What expires by itself is no leak.
            if client.pttl(key) == -1:
                lines += [f"{key} {member}" for member in readers[client.type(key)](key)]
    return lines
