"""The commands that inspect and operate."""

import json
import re

import pytest

from tests.cli.terminal import BULLWORK
from tests.support.processes import Process

on_both_stores = pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
HOSTILE = "[bold]x[/]\x1b[2J\x9b\u202e\r\x07"


@on_both_stores
def test_status(cli, shop, drain):
    shop.mail.delay("ann")
    shop.add.delay(1)
    drain()
    shop.add.delay_many([(1,)] * 1200)
    shop.app.queue("emails").pause()
    default, emails = cli("status", "shop:app", "--json").json["queues"]
    assert (default["counts"]["pending"], default["counts"]["success"], default["paused"]) == (1200, 1, False)
    assert 0 <= default["oldest_age"] < 60
    assert (emails["dead_letters"], emails["paused"], emails["oldest_age"]) == (1, True, None)
    table = cli("status", "shop:app").out
    assert re.search(r"default +1,200 +0 +0 +0 +1 +0 +0 +0\n  oldest pending for \d+s\nemails .* 1\n  paused", table)
    assert "default" not in cli("status", "shop:app", "-q", "emails").out


def test_status_shows_workers(cli, worker):
    assert [each["id"] for each in cli("status", "shop:app", "--json").json["workers"]] == ["w1"]
    assert re.search(r"w1 +default,emails +0/4", cli("status", "shop:app").out)


def test_status_finds_a_queue_that_only_node_has_used(cli, redis_server, namespace):
    job = {"name": "resize", "data": "{}", "opts": '{"attempts":1}', "timestamp": 1700000000000, "delay": 0}
    with redis_server.client() as redis:
        redis.incr(f"{namespace}:images:id")
        redis.hset(f"{namespace}:images:1", mapping=job)
        redis.lpush(f"{namespace}:images:wait", 1)
    [queue] = cli("status", "--url", redis_server.url, "--namespace", namespace, "--json").json["queues"]
    assert (queue["name"], queue["counts"]["pending"]) == ("images", 1)


@on_both_stores
def test_jobs(cli, shop):
    sums = [job.id for job in shop.add.delay_many((n,) for n in range(450))]
    later = shop.mail.using(countdown=7000).delay("ann")
    assert [job["id"] for job in cli("jobs", "shop:app", "-n", 0, "--json").json] == [*sums, later.id]
    first = cli("jobs", "shop:app")
    assert (len(first.out.splitlines()), "first 50" in first.err) == (51, True)
    scheduled = cli("jobs", "shop:app", "--state", "Retry, SCHEDULED").out.splitlines()[1:]
    assert [line.split() for line in scheduled] == [
        [later.id, "shop.mail", "emails", "scheduled", "in", "1h", '{"to":"ann"}']
    ]
    misspelt = cli("jobs", "shop:app", "--task", "shop.mial", "--json")
    assert (misspelt.json, "Did you mean 'shop.mail'?" in misspelt.err) == ([], True)
    assert "Did you mean 'pending'?" in cli("jobs", "shop:app", "-s", "pendng").err


@on_both_stores
def test_show(cli, shop, drain):
    good, bad = shop.add.delay(0), shop.mail.delay("ann")
    drain()
    assert re.search(r"Result +0\n.*Log\n  adding 0\n", cli("show", "shop:app", good.id).out, re.DOTALL)
    shown = cli("show", "shop:app", bad.id).out
    assert ("a dead letter" in shown, shown.count("raise ValueError")) == (True, 1)
    assert cli("show", "shop", good.id, "--json").json["log"] == ["adding 0"]
    missing = cli("show", "shop:app", "nothing")
    assert (missing.code, "There is no job 'nothing'" in missing.err) == (1, True)


def test_an_id_in_two_queues_needs_its_queue(cli, shop):
    shop.add.using(numbered=True).delay(1)
    shop.mail.using(numbered=True).delay("ann")
    assert "Say which with --queue" in cli("show", "shop:app", 1).err
    assert cli("show", "shop:app", 1, "-q", "emails", "--json").json["task"] == "shop.mail"


@on_both_stores
def test_revoke(cli, shop):
    job = shop.add.delay(1)
    assert cli("revoke", "shop:app", job.id, "nothing").code == 1
    assert job.info().state == "pending"
    assert cli("revoke", "shop:app", job.id).out == f"Revoked {job.id}.\n"
    assert job.info().state == "revoked"
    assert cli("revoke", "shop:app", job.id, "--json").json == [{"id": job.id, "queue": "default", "revoked": False}]


@on_both_stores
def test_pause_and_resume(cli, shop):
    shop.add.delay(1)
    assert "Did you mean 'emails'?" in cli("pause", "shop:app", "Emails").err
    assert cli("pause", "shop:app", "emails").code == cli("pause", "shop:app", "new", "--force").code == 0
    assert shop.app.queue("emails").status().paused
    assert cli("resume", "shop:app", "emails").out == "Resumed emails.\n"
    assert not shop.app.queue("emails").status().paused
    assert cli("resume", "shop:app", "emails").out == "emails was not paused.\n"
    assert cli("resume", "shop:app", "new").out == "Resumed new.\n"


@on_both_stores
def test_purge_asks_first(cli, shop):
    shop.add.delay_many([(1,), (2,)])
    for answer in (None, "\n", "n\n"):
        refused = cli("purge", "shop:app", "default", input=answer)
        assert (refused.code, "(2 now)" in refused.err, "--yes" in refused.err) == (1, True, True)
    assert cli("purge", "shop:app", "default", "--json", input="Y\n").json == {"queue": "default", "purged": 2}
    shop.add.delay(1)
    assert cli("purge", "shop:app", "default", "--yes").out == "Deleted 1 waiting job from default.\n"


@on_both_stores
def test_dead_letters(cli, shop, drain):
    ann, bob, eve = shop.mail.delay_many([("ann",), ("bob",), ("eve",)])
    drain()
    assert "(error) ValueError: no mailbox bob" in cli("dead", "list", "shop:app").out
    assert cli("dead", "replay", "shop:app").code == cli("dead", "delete", "shop:app", "--yes").code == 2
    assert cli("dead", "delete", "shop:app", "--all").code == 1
    assert cli("dead", "replay", "shop:app", "--task", "shop.add").out == "Replayed 0 dead letters.\n"
    assert len(cli("dead", "list", "shop:app", "--json").json) == 3
    partly = cli("dead", "replay", "shop:app", ann.id, "nothing")
    assert (partly.code, partly.out, ann.info().state) == (1, "Replayed 1 dead letter.\n", "pending")
    assert cli("dead", "delete", "shop:app", bob.id, "-y", "--json").json == {"deleted": 1}
    assert cli("dead", "replay", "shop:app", "--all", "--json").json == {"replayed": 1}
    assert eve.info().state == "pending"


@on_both_stores
def test_events(shop, drain):
    good, bad = shop.add.delay(1), shop.mail.delay("ann")
    with Process(*BULLWORK, "events", "shop:app", "--type", "task_succeeded,*failed", "-n", 2, "--json") as events:
        events.wait_for_output("Listening")
        drain()
        assert events.wait() == 0
    seen = [json.loads(line) for line in events.output.splitlines()[1:]]
    assert [(each["type"], each["id"]) for each in seen] == [("task_succeeded", good.id), ("task_failed", bad.id)]


def test_a_misspelt_event_type(cli, shop):
    shop.add.delay(1)
    assert "Did you mean 'task_failed'?" in cli("events", "shop:app", "--type", "task_faild").err


def test_users_text_stays_text(cli, shop, drain):
    job = shop.mail.using(id="[red]id\u202e").delay(HOSTILE)
    drain()
    for args in (["jobs"], ["dead", "list"], ["show", job.id]):
        for flags in ([], ["--json"]):
            out = cli(*args, "--namespace", shop.app.namespace, *flags).out
            assert "[bold]x[/]" in out
            assert out.replace("\n", "").isprintable()
    assert cli("show", "shop:app", job.id, "--json").json["data"] == {"to": HOSTILE}
