"""Adds a field to the jobs and limits of a frozen store, as a newer release might."""

import contextlib
import json
import re
import sqlite3

# In Redis's job hashes, and in the ledger: a limit's gate, and a job's call and failed attempts.
_KEYS = re.compile(r"opts|bw|bw:end|gate|m:.*|h:.*")
_NESTED = {"options", "backoff", "history", "error", "dead"}


def _grown(value):
    if isinstance(value, list):
        return list(map(_grown, value))
    if isinstance(value, dict):
        return {key: _grown(each) if key in _NESTED else each for key, each in value.items()} | {"added": [1, "new"]}
    return value


def _grown_text(text, key=""):
    """Where a job's data follows on a second line, it stays as it is."""
    line, newline, data = text.partition("\n")
    value = _grown(json.loads(line))
    return json.dumps([*value, "added"] if key.startswith("m:") else value, separators=(",", ":")) + newline + data


def grow_servers(frozen):
    for each in frozen.get("redis", ()):
        values = each["values"]
        for at in range(0, len(values), 2) if each["command"] == "HSET" else ():
            if _KEYS.fullmatch(values[at]):
                values[at + 1] = _grown_text(values[at + 1], values[at])
    for queue in frozen.get("rabbitmq", ()):
        for message in queue["messages"]:
            if message["body"].startswith("{"):
                message["body"] = _grown_text(message["body"])


def grow_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.create_function("grown", 1, lambda value: value and _grown_text(value.decode()).encode())
        database.execute(
            "UPDATE bullwork_jobs SET options = grown(options), history = grown(history), ending = grown(ending)"
        )
        database.execute("UPDATE bullwork_entries SET value = grown(value) WHERE key = 'gate'")
