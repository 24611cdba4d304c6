"""What all commands share: finding the store, errors, signals and the terminal."""

import re
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from rich.cells import cell_len

from bullwork.cli import COMMANDS
from tests.cli.terminal import BULLWORK, on_screen
from tests.support.processes import Process
from tests.support.servers import RedisServer


def test_help_and_version(cli):
    assert all(f"\n  {name} " in cli("--help").out for name in COMMANDS)
    assert cli("--version").out == f"bullwork {version('bullwork')}\n"


def test_the_worker_command_loads_no_other():
    code = "import sys; from bullwork.cli import main; main.get_command(None, 'worker'); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "bullwork.cli.worker" in loaded
    assert not loaded & {"rich", "starlette", "bullwork.cli.send"}


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["send", "--url", "memory://", "add"], "would be lost"),
        (["stats"], "Did you mean 'status'?"),
        (["status", "--jsn"], "--json"),
        (["status", "--url", "sqlit:///x.db"], "Did you mean 'sqlite'?"),
        (["status", "--url", "sqlite://x.db"], "three slashes"),
        (["status", "--url", ""], "not a broker URL"),
        (["status", "sqlite:///x.db"], "Put --url before"),
        (["status", "shp:app"], "Did you mean 'shop'?"),
        (["status", "shop:ap"], "Did you mean 'shop:app'?"),
        (["status", "shop:app", "--namespace", "other"], "not both"),
        (["status", "shop:app", "--url", "memory://"], "not both"),
        (["dead", "replay", "invoice:abc"], "--url"),
        (["show", "shop:app", "\udcff"], "not UTF-8"),
        (["show", "shop:app"], "Missing argument 'ID'"),
    ],
)
def test_mistakes_are_named(cli, shop, args, cause):
    result = cli(*args)
    assert (result.code > 0, result.out) == (True, "")
    assert cause in result.err


def test_each_way_to_name_the_store(cli, shop, store, namespace, monkeypatch):
    id = shop.add.using(id="order:abc").delay(1).id
    for before in (["shop:app"], ["shop"], ["shop.py"], ["--url", store, "--namespace", namespace]):
        assert cli("show", "--json", *before, id).json["id"] == id
    assert cli("jobs", "--json").json == []
    assert len(cli("jobs", "--json", "--namespace", namespace).json) == 1
    assert cli("show", id, "--json", "--namespace", namespace).json["id"] == id
    assert cli("send", "email:welcome", "{}").code == 0
    monkeypatch.setenv("BULLWORK_APP", "shop:app")
    assert len(cli("jobs", "--json").json) == 1


@pytest.mark.parametrize("args", ["status", "jobs", "show a", "dead list", "events", "purge a -y", "resume a"])
def test_a_missing_sqlite_file_is_not_created(cli, tmp_path, args):
    result = cli(*args.split())
    assert result.code == 2
    assert f"no SQLite file at {tmp_path}/bullwork.db" in result.err
    assert list(tmp_path.iterdir()) == []


def test_what_an_app_prints_on_import_stays_out_of_the_output(cli, shop, tmp_path):
    (tmp_path / "noisy.py").write_text("from shop import app\nprint('loading')")
    assert cli("send", "noisy:app", "shop.echo", "--id", "a", "--json").json == {"id": "a", "queue": "default"}


def test_a_file_that_is_no_database_is_left_alone(cli, tmp_path):
    (tmp_path / "bullwork.db").write_text("notes " * 100)
    result = cli("status")
    assert (result.code, "bullwork.db" in result.err) == (3, True)
    assert (tmp_path / "bullwork.db").read_text() == "notes " * 100


def test_no_password_is_shown(cli):
    with RedisServer() as server:
        server.command("CONFIG", "SET", "requirepass", "hunter2")
        right, wrong = (cli("status", "--url", server.url.replace("//", f"//:hunter{n}@")) for n in (2, 3))
    assert (right.code, wrong.code) == (0, 3)
    assert "hunter" not in right.out + right.err + wrong.out + wrong.err


def test_ctrl_c_ends_cleanly(shop):
    shop.add.delay(1)
    # A test run in the background would otherwise pass on its ignored SIGINT.
    code = "import signal; signal.signal(2, signal.default_int_handler); from bullwork.cli import main; main()"
    with Process(sys.executable, "-c", code, "events", "shop:app") as events:
        events.wait_for_output("Listening")
        shop.app.queue().pause()
        events.wait_for_output("queue_paused     default")
        events.signal(signal.SIGINT)
        assert events.wait() == 130
    assert events.output.endswith("default\n\nInterrupted.\n")


def test_a_closed_pipe_ends_quietly(shop):
    shop.add.delay(1)
    with subprocess.Popen([*BULLWORK, "jobs", "shop:app"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_tables_fit_80_columns_and_keep_ids_whole(shop, drain):
    failed = shop.mail.delay("安" * 200)
    drain()
    waiting = shop.app.send("a.long.module.path." * 5, {"text": "安" * 200}, countdown=600)
    for args, id in ((["jobs"], waiting.id), (["jobs", "-q", "emails"], failed.id), (["dead", "list"], failed.id)):
        screen = on_screen(*BULLWORK, *args, "shop:app")
        assert (id in screen, "…" in screen) == (True, True)
        assert max(map(cell_len, screen.splitlines())) <= 80


def test_sending_lines_shows_progress_in_a_terminal(shop, tmp_path):
    (tmp_path / "sums.jsonl").write_text('{"x": 1}\n' * 1500)
    with (tmp_path / "sums.jsonl").open() as lines:
        screen = on_screen(*BULLWORK, "send", "shop:app", "shop.add", stdin=lines)
    assert re.search("Sending .* 1,?500/1,?500", screen)
    assert screen.endswith("Sent 1,500 jobs to the queue default.\r\n")
