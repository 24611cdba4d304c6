"""The event stream, over a real connection."""

import contextlib
import json
import time
from types import SimpleNamespace

import httpx
import pytest

from bullwork.dashboard import stream

pytestmark = pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)


@contextlib.contextmanager
def listen(served, **params):
    def frames(lines):
        name = "message"
        for line in lines:
            field, _, value = line.partition(": ")
            if field == "event":
                name = value
            elif field == "data":
                yield name, json.loads(value)
                name = "message"

    with httpx.stream("GET", f"{served.url}api/events", params=params, timeout=30, trust_env=False) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        received = frames(reply.iter_lines())
        assert next(received) == ("ready", {})
        yield received


def test_events_arrive_without_secrets(app, tasks, serve):
    served, seen = serve(app), {}
    with listen(served, task="login") as frames:
        tasks.add.delay(1, 2)
        job = tasks.login.delay("ada", "correct-horse")
        served.drain()
        while not {"task_failed", "task_progress"} <= seen.keys():
            event = next(frames)[1]
            seen[event["type"]] = event
        served.close()
        # Stopping the server ends the stream cleanly.
        seen["rest"] = list(frames)
    assert "correct-horse" not in json.dumps(seen)
    assert {event["id"] for name, event in seen.items() if name != "rest"} == {job.id}
    assert seen["task_failed"]["data"]["error_type"] == "PermissionError"
    assert seen["task_progress"]["data"] == {"progress": {"done": 1}}


def test_a_flood_is_counted_instead_of_sent(app, tasks, serve, monkeypatch):
    monkeypatch.setattr(stream, "MOST_A_SECOND", 8)
    served, sent, skipped = serve(app), 0, 0
    with listen(served, type="task_succeeded") as frames:
        tasks.add.delay_many([(1, 2)] * 200)
        served.drain()
        while sent + skipped < 200:
            name, data = next(frames)
            sent, skipped = (sent, skipped + data["count"]) if name == "skipped" else (sent + 1, skipped)
    assert sent + skipped == 200
    assert 0 < sent < skipped
    with listen(served, seconds=0.1, queue="quiet") as frames:
        assert list(frames) == []


def test_a_stream_warns_of_its_end(app, serve, monkeypatch):
    monkeypatch.setattr(stream, "_OVERLAP", 60)
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead)
    monkeypatch.setattr(stream, "time", clock)
    ahead = 0
    with listen(serve(app), seconds=600) as frames:
        app.queue().pause()
        assert next(frames)[1]["type"] == "queue_paused"
        ahead = 541
        assert next(frames) == ("ending", {})
        app.queue().resume()
        assert next(frames)[1]["type"] == "queue_resumed"
        ahead = 601
        assert list(frames) == []


async def test_a_misspelt_type_is_refused(api):
    reply = await api.get("events", 400, type="task_succeeded, task_faild")
    assert reply["message"] == "'task_faild' is not a type of event. Did you mean 'task_failed'?"
