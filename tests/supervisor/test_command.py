"""Start-up, options, logs and exit codes."""

import json
import signal
import sys

import psutil
import pytest

from bullwork import JobFailed
from bullwork.cli.worker import command, limiter, process_count, size
from bullwork.worker.settings import WorkerKeywords
from tests.support.servers import RedisServer


def test_burst_prints_a_banner_runs_everything_and_exits(any_site):
    jobs = any_site.app.send_many("tasks.pid", [{}] * 30, queue="emails")
    worker = any_site.start("--burst", "-q", "default, emails", "-p", "2", "--id", "box", ready=0)
    assert worker.wait() == 0
    assert {job.info().state for job in jobs} == {"success"}
    assert worker.output.count(any_site.app.backend.label) == 1
    for text in ("default, emails", "tasks.gated", "Worker box-1 is ready", "Worker box-2 is ready"):
        assert text in worker.output
    assert len(any_site.runs("closed")) == 2


def test_every_worker_option_has_a_flag():
    assert set(WorkerKeywords.__annotations__) <= {parameter.name for parameter in command.params}


def test_values_are_read_as_people_type_them():
    assert {size(text) for text in ("512", "512MB", " 512 mb", "512Mi", "0.5GiB")} == {512 << 20}
    assert process_count(" Auto ") >= 1
    assert limiter("100 / 5s") == {"max": 100, "duration": 5000}
    assert limiter("10/min") == {"max": 10, "duration": 60_000}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-q", "dead_letter"], "reserved for dead letters"),
        (["-p", "0"], "'auto' or a whole number"),
        (["--max-memory", "lots"], "not a size"),
        (["--shutdown-timeout", "-1"], "not a duration"),
        (["--burst", "--reload"], "cannot go with"),
    ],
)
def test_a_bad_option_exits_with_2(site, flags, expected):
    worker = site.start(*flags, ready=0)
    assert worker.wait() == 2
    assert expected in worker.output
    assert "Traceback" not in worker.output


def test_a_broken_app_ends_the_command_with_the_users_line(site):
    (site.folder / "tasks.py").write_text("\n\nraise ValueError('no \\x1b[31m settings')\n")
    worker = site.start("-p", "2", ready=0)
    assert worker.wait() == 1
    assert worker.output.count('tasks.py", line 3') == 1
    assert "ValueError: no \\x1b[31m settings" in worker.output
    assert "loading.py" not in worker.output


def test_a_wrong_password_ends_the_command_and_is_not_shown(site):
    with RedisServer() as server:
        server.command("CONFIG", "SET", "requirepass", "right")
        worker = site.start(ready=0, BULLWORK_URL=server.url.replace("://", "://:hunter2@"))
        assert worker.wait() == 3
    assert "password" in worker.output
    assert "hunter2" not in worker.output
    assert "Traceback" not in worker.output


def test_a_lifespan_that_fails_at_the_first_start_ends_the_command(site):
    (site.folder / "database-down").touch()
    worker = site.start("--log-format", "json", ready=0)
    assert worker.wait() == 1
    last = json.loads(worker.output.splitlines()[-1])
    assert last["level"] == "critical"
    assert "the database is down" in last["message"]


def test_text_logs_keep_users_text_inert(site):
    job = site.send("say", text="\x1b[2Jwiped\r\u202e\n2030-01-01 00:00:00 ERROR forged")
    worker = site.start("--burst", ready=0)
    assert worker.wait() == 0
    assert f"shop (tasks.say {job.id}): \\x1b[2Jwiped\\r\\u202e\n    2030-01-01" in worker.output


def test_json_logs_are_all_json_and_name_the_job(site):
    job = site.send("say", text="two\nlines \x9b")
    worker = site.start("--burst", "--log-format", "JSON", ready=0)
    assert worker.wait() == 0
    records = [json.loads(line) for line in worker.output.splitlines()]
    assert records[0]["queues"] == ["default"]
    [said] = [record for record in records if record["logger"] == "shop"]
    expected = {"message": "two\nlines \x9b", "job_id": job.id, "job_task": "tasks.say", "job_queue": "default"}
    assert said.items() >= {**expected, "order": 7, "level": "warning"}.items()


def test_an_apps_own_logging_is_neither_doubled_nor_silencing(site):
    with (site.folder / "tasks.py").open("a") as source:
        source.write("import logging.config\nlogging.config.dictConfig({'version': 1})\n")
        source.write("logging.root.addHandler(logging.StreamHandler())\n")
    worker = site.start("--burst", ready=0)
    assert worker.wait() == 0
    assert worker.output.count("is ready") == 1


def test_nothing_that_a_handler_spawns_stops_the_worker(site):
    worker = site.start("-c", "3")
    neighbour, pid = site.begin(worker, "gated")
    for kind, error in (("exit", "SystemExit"), ("interrupt", "KeyboardInterrupt")):
        with pytest.raises(JobFailed, match=error):
            site.send("spawn_exit", kind=kind).get(30)
    assert site.send("fork_and_terminate").get(30) == -signal.SIGTERM
    assert site.send("pid").get(30) == pid
    site.open_gate()
    assert neighbour.get(30) == pid


def test_the_processes_are_lean(make_site, redis_server):
    site = make_site(redis_server.url)
    worker = site.start()
    assert site.send("imported", names=["click", "rich", "watchfiles", "prometheus_client"]).get(30) == []
    [child] = worker.children()
    assert not any("redis://" in argument for argument in child.cmdline())
    if sys.platform == "linux":
        assert child.memory_info().rss < 50 << 20
        assert psutil.Process(worker.pid).memory_info().rss < 35 << 20


def test_tasks_on_unserved_queues_are_named_once_with_the_flag_that_serves_them(site):
    with (site.folder / "tasks.py").open("a") as source:
        source.write("@app.task(queue='emails', aliases=['old'])\ndef mail(): ...\n")
    worker = site.start("--burst", "-p", "2", ready=0)
    assert worker.wait() == 0
    [line] = [line for line in worker.output.splitlines() if "does not serve" in line]
    assert line.endswith("'emails' (tasks.mail). If no other worker does, use --queues default,emails")
    worker = site.start("--burst", *line.split()[-2:], ready=0)
    assert worker.wait() == 0
    assert "does not serve" not in worker.output


async def test_a_worker_in_the_users_process_names_them_too(make_app, caplog):
    app = make_app("memory://", routes={"report.*": "slow"})
    for number in range(7):
        app.task(name=f"report.{number}")(lambda: None)
    await app.worker(burst=True).run()
    assert "report.4 and 2 more). If no other worker does, use queues=['default', 'slow']" in caplog.text
