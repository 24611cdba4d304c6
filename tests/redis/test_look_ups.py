"""Finding jobs and queues takes the same work on a large store as on a small one."""

import json

import pytest
from click.testing import CliRunner

from bullwork import JobNotFound
from bullwork.cli import jobs, status
from bullwork.integrations.prometheus import AppCollector, render
from bullwork.support.bridge import run_blocking


@pytest.fixture
def app(make_app, own_server):
    return make_app(own_server.url)


@pytest.fixture
def add_as_node(own_server, namespace):
    def add_as_node(queue):
        base = f"{namespace}:{queue}:"
        own_server.command("SET", base + "id", 1)
        own_server.command("HSET", base + "1", "data", "{}", "opts", "{}", "timestamp", 1)
        own_server.command("LPUSH", base + "wait", 1)

    return add_as_node


@pytest.fixture
def cli(own_server, namespace):
    def cli(module, *arguments):
        where = ["--url", own_server.url, "--namespace", namespace, "--json"]
        return json.loads(CliRunner().invoke(module.command, [*where, *arguments], catch_exceptions=False).stdout)

    return cli


def names(app):
    return [queue.name for queue in app.queues(discover=False)]


def fill(server):
    server.command("EVAL", "for i = 1, 60000 do redis.call('SET', 'filler' .. i, '') end", 0)


def test_no_look_up_scans_a_large_store(app, own_server, calls, cli):
    app.send("work")
    fill(own_server)

    def find_nothing():
        with pytest.raises(JobNotFound):
            app.job("unknown").info()

    for look_up in (
        find_nothing,
        lambda: app.replay_dead_letters("unknown"),
        lambda: cli(status),
        lambda: cli(jobs),
        lambda: render(AppCollector(app)),
    ):
        with calls() as made:
            look_up()
        assert made["scan"] <= 10


def test_on_a_large_store_one_explicit_search_finds_nodes_queues_for_all(app, own_server, add_as_node, cli):
    fill(own_server)
    queues = [f"node{n:02}" for n in range(20)]
    for queue in queues:
        add_as_node(queue)
    assert len(cli(status)["queues"]) < 20
    missed = min(set(queues) - set(names(app)))
    assert [job["id"] for job in cli(jobs, "--queue", missed)] == ["1"]
    assert [each["name"] for each in cli(status, "--discover")["queues"]] == queues
    assert names(app) == queues


def test_on_a_small_store_nodes_queues_are_found_at_once_and_forgotten_once_deleted(app, own_server, add_as_node):
    add_as_node("video")
    assert app.job("1").info().queue == "video"
    assert 'queue="video"' in render(AppCollector(app)).decode()
    own_server.command("DEL", f"{app.namespace}:video:id")
    assert app.queues() == []


def test_a_full_server_is_still_searched(app, own_server, add_as_node):
    add_as_node("video")
    own_server.command("CONFIG", "SET", "maxmemory", 1)
    assert [queue.name for queue in app.queues()] == ["video"]


def test_keys_that_only_look_like_a_queue_are_left_alone(app, own_server, namespace):
    for name in ("order", "user"):
        own_server.command("SET", f"{namespace}:{name}:id", 7)
    own_server.command("ZADD", f"{namespace}:order:completed", 1, "order-1")
    own_server.command("SADD", f"{namespace}:user:active", "ann")
    assert [queue.name for queue in app.queues()] == ["order"]
    run_blocking(app.backend.jobs.sweep("order", 0))
    assert own_server.command("ZCARD", f"{namespace}:order:completed") == 1


def test_a_thousand_queues_are_asked_together(app, own_server, namespace, calls, cli):
    own_server.command("SADD", f"{namespace}:@bullwork:queues", *(f"q{n}" for n in range(1000)))
    job = app.send("work", queue="q777")
    for look_up, expected in (
        (lambda: app.job(job.id).info().queue, "q777"),
        (lambda: app.replay_dead_letters(job.id), 0),
        (lambda: len(cli(status)["queues"]), 1000),
        (lambda: [each["id"] for each in cli(jobs)], [job.id]),
        (lambda: render(AppCollector(app)).count(b"bullwork_queue_paused{"), 1000),
    ):
        with calls() as made:
            assert look_up() == expected
        assert made["scripts"] < 15
